//! The types that a JSON Schema declares for arguments. All its other keywords are the upstream's to check.

mod check;
mod compile;

use std::sync::Arc;

use serde_json::Value;

use self::check::{Checker, Mistyped};
pub(super) use self::compile::{Compiler, follow};
pub use self::compile::{check_references, resolve};
use crate::base::json::Json;
use crate::base::names::excerpt;
use crate::base::{Map, Set};

#[derive(Clone)]
pub struct Schema {
    shapes: Arc<[Shape]>,
    root: usize,
    view: View,
}

/// One schema serves both MCP, whose arguments are flat, and REST, which has `query` and `body`.
#[derive(Clone, Copy)]
enum View {
    Plain,
    Flattened,
    QueryAndBody,
}

impl Schema {
    pub fn standalone(document: &Value) -> Result<Self, String> {
        let mut compiler = Compiler::new(document);
        let root = compiler.add(document)?;
        Ok(compiler.finish().schema(root))
    }

    pub(super) fn flattened(&self) -> Self {
        Self { view: View::Flattened, ..self.clone() }
    }

    pub(super) fn as_query_and_body(&self) -> Self {
        Self { view: View::QueryAndBody, ..self.clone() }
    }

    /// Names the first argument that has another type than the declared one.
    pub fn check(&self, arguments: &Json<'_>) -> Result<(), String> {
        let mut checker = Checker::new(&self.shapes, arguments);
        let result = match self.view {
            View::Plain => checker.value(self.root, arguments),
            View::Flattened => ["params", "query", "body"].iter().try_for_each(|part| {
                let shape =
                    self.property(self.root, part).filter(|&shape| self.types(shape) & OBJECT != 0);
                shape.map_or(Ok(()), |shape| checker.value(shape, arguments))
            }),
            View::QueryAndBody => ["query", "body"].iter().try_for_each(|part| {
                // A schema of anything but an object can only mean the body.
                let applies = *part == "body" || self.types(self.root) & OBJECT != 0;
                arguments.get(part).filter(|_| applies).map_or(Ok(()), |value| {
                    checker.value(self.root, value).map_err(|path| path.under(part))
                })
            }),
        };
        result.map_err(|Mistyped(path, types)| {
            let path = excerpt(path.trim_start_matches('.'));
            if types == UNCHECKED {
                return format!(
                    "the schema of `{path}` is too involved to check, or admits nothing"
                );
            }
            let names =
                TYPES.iter().filter(|(_, bits)| types & bits == *bits).map(|(name, _)| *name);
            let names: Vec<_> =
                names.filter(|&name| name != "integer" || types & FRACTION == 0).collect();
            format!("`{path}` must be of type {}", names.join(" or "))
        })
    }

    /// Refuses all but the plainest spelling of a number or boolean, since upstreams read `007` as 7.
    pub fn check_path_parameter(&self, name: &str, text: &str) -> Result<(), String> {
        let Some(parameter) = self.declared("params", name) else { return Ok(()) };
        let mut items = text.split(|c| parameter.is_list && c == ',');
        (parameter.is_object || items.all(|item| parameter.is_plain(item))).ok_or_else(|| {
            format!(
                "`{}` in the path must have its declared type, with no `+`, exponent or spare zero",
                excerpt(name)
            )
        })
    }

    /// How a query parameter is declared, if it is.
    pub(super) fn parameter(&self, name: &str) -> Option<Parameter> {
        self.declared("query", name)
    }

    fn declared(&self, place: &str, name: &str) -> Option<Parameter> {
        let place = match self.view {
            View::QueryAndBody => self.root,
            View::Plain | View::Flattened => self.property(self.root, place)?,
        };
        let shape = self.property(place, name)?;
        let items = self.find(shape, |shape| shape.items);
        let types = self.types(shape);
        let is_list = types != ANY && types & ARRAY != 0;
        Some(Parameter {
            is_list,
            is_body_field: matches!(self.view, View::QueryAndBody),
            is_object: types != ANY && types & OBJECT != 0,
            delimiter: self.shapes.get(shape)?.delimiter,
            types: if is_list { items.map_or(ANY, |items| self.types(items)) } else { types },
        })
    }

    pub fn is_for_query_alone(&self, name: &str) -> bool {
        self.parameter(name).is_some_and(|own| !own.is_body_field) && !self.has_body_field(name)
    }

    /// A contract declares one schema for both parts, which means the body if the method takes one.
    pub fn declares_body_field(&self, name: &str, takes_body: bool) -> bool {
        self.has_body_field(name)
            || (takes_body && self.parameter(name).is_some_and(|own| own.is_body_field))
    }

    pub(super) fn has_body_field(&self, name: &str) -> bool {
        let body = self.property(self.root, "body").filter(|_| matches!(self.view, View::Plain));
        body.is_some_and(|body| self.property(body, name).is_some())
    }

    fn property(&self, shape: usize, name: &str) -> Option<usize> {
        self.find(shape, |shape| shape.properties.get(name).copied())
    }

    /// Searches a shape and its parts, each once, since parts can lead back to it.
    fn find(&self, shape: usize, pick: impl Fn(&Shape) -> Option<usize>) -> Option<usize> {
        let (mut pending, mut seen) = (vec![shape], Set::default());
        while let Some(index) = pending.pop() {
            let shape = self.shapes.get(index)?;
            if let Some(found) = pick(shape) {
                return Some(found);
            }
            pending.extend(shape.all.iter().chain(&shape.any).filter(|&&part| seen.insert(part)));
        }
        None
    }

    fn types(&self, shape: usize) -> u8 {
        self.shapes.get(shape).map_or(ANY, |shape| shape.types & ANY)
    }
}

pub(super) struct Parameter {
    pub is_list: bool,
    pub is_object: bool,
    /// The same declaration serves the body.
    pub is_body_field: bool,
    pub delimiter: Option<char>,
    types: u8,
}

impl Parameter {
    /// A query's text as the number or boolean that it is declared to be, if it is one.
    pub fn typed(&self, text: &str) -> Json<'static> {
        let scalar = Json::parse(text.as_bytes()).ok().filter(|value| match value {
            _ if self.types & STRING != 0 || text.trim() != text => false,
            // Many upstreams stop at the exponent, and so read `900e-2` as 900.
            Json::Number(_) => !text.contains(['e', 'E']),
            _ => matches!(value, Json::Bool(_)),
        });
        scalar.unwrap_or(Json::text(text)).owned()
    }

    fn is_plain(&self, text: &str) -> bool {
        self.types & STRING != 0
            || match self.typed(text) {
                Json::Bool(_) => self.types & BOOLEAN != 0,
                Json::Number(_) if text.contains('.') => {
                    self.types & FRACTION != 0 && !text.ends_with('0')
                }
                Json::Number(_) => self.types & INTEGER != 0 && text != "-0",
                _ => false,
            }
    }
}

#[derive(Default)]
struct Shape {
    types: u8,
    properties: Map<Box<str>, usize>,
    other_properties: Option<usize>,
    items: Option<usize>,
    all: Vec<usize>,
    any: Vec<usize>,
    delimiter: Option<char>,
}

const NULL: u8 = 1;
const BOOLEAN: u8 = 2;
const INTEGER: u8 = 4;
const FRACTION: u8 = 8;
const STRING: u8 = 16;
const ARRAY: u8 = 32;
const OBJECT: u8 = 64;
const ANY: u8 = 127;
/// OpenAPI 3.0's `nullable`, which holds whatever the schema's parts say.
const NULLABLE: u8 = 128;
/// In place of the types, where a limit stopped the check.
const UNCHECKED: u8 = 0;
const TYPES: [(&str, u8); 7] = [
    ("string", STRING),
    ("number", INTEGER | FRACTION),
    ("integer", INTEGER),
    ("boolean", BOOLEAN),
    ("array", ARRAY),
    ("object", OBJECT),
    ("null", NULL),
];
/// How many `$ref`, `allOf` or `anyOf` steps are followed for one value.
const MAX_HOPS: usize = 64;

//! Turns JSON Schemas into shapes.

use std::sync::Arc;

use serde_json::Value;

use super::{
    ANY, ARRAY, BOOLEAN, FRACTION, INTEGER, MAX_HOPS, NULL, NULLABLE, OBJECT, STRING, Schema,
    Shape, TYPES, View,
};
use crate::base::Map;
use crate::call::uri;

/// Compiles the schemas of one document, each `$ref` once.
pub(in crate::catalog) struct Compiler<'d> {
    document: &'d Value,
    shapes: Vec<Shape>,
    by_reference: Map<String, usize>,
    pending: Vec<(usize, &'d Value)>,
}

impl<'d> Compiler<'d> {
    pub fn new(document: &'d Value) -> Self {
        Self { document, shapes: Vec::new(), by_reference: Map::default(), pending: Vec::new() }
    }

    pub fn add(&mut self, schema: &Value) -> Result<usize, String> {
        // What an earlier, faulty schema left over must not be blamed on this one.
        self.pending.clear();
        let root = self.compile(schema)?;
        // References are compiled from a list, since a chain of them can outgrow the stack.
        while let Some((index, target)) = self.pending.pop() {
            let shape = self.shape(target)?;
            if let Some(slot) = self.shapes.get_mut(index) {
                *slot = shape;
            }
        }
        Ok(root)
    }

    pub fn finish(mut self) -> Shapes {
        // A shape admits only the types that its parts leave.
        for _ in 0..MAX_HOPS {
            let types: Vec<_> = self.shapes.iter().map(|shape| shape.types).collect();
            let of = |&part: &usize| types.get(part).copied().unwrap_or(ANY);
            for shape in &mut self.shapes {
                let all = shape.all.iter().map(of).fold(ANY, |left, right| left & right);
                let any =
                    shape.any.iter().map(of).reduce(|left, right| left | right).unwrap_or(ANY);
                let nullable = if shape.types & NULLABLE == 0 { 0 } else { NULL | NULLABLE };
                shape.types &= (all & any) | nullable;
            }
            if self.shapes.iter().map(|shape| shape.types).eq(types) {
                break;
            }
        }
        Shapes(self.shapes.into())
    }

    fn compile(&mut self, schema: &Value) -> Result<usize, String> {
        let shape = self.shape(schema)?;
        self.shapes.push(shape);
        Ok(self.shapes.len() - 1)
    }

    fn shape(&mut self, schema: &Value) -> Result<Shape, String> {
        let mut shape = Shape { types: declared_types(schema)?, ..Shape::default() };
        check_references(schema)?;
        if let Some(reference) = schema.get("$ref").and_then(Value::as_str) {
            shape.all.push(self.reference(reference)?);
        }
        for (name, property) in
            schema.get("properties").and_then(Value::as_object).into_iter().flatten()
        {
            shape.properties.insert(name.as_str().into(), self.compile(property)?);
        }
        let single = |key| schema.get(key).filter(|part: &&Value| part.is_object());
        let by_pattern = schema.get("patternProperties").is_some();
        shape.other_properties = single("additionalProperties")
            .filter(|_| !by_pattern)
            .map(|part| self.compile(part))
            .transpose()?;
        let by_position = schema.get("prefixItems").is_some();
        shape.items =
            single("items").filter(|_| !by_position).map(|part| self.compile(part)).transpose()?;
        for key in ["allOf", "anyOf", "oneOf"] {
            for part in schema.get(key).and_then(Value::as_array).into_iter().flatten() {
                let part = self.compile(part)?;
                if key == "allOf" { shape.all.push(part) } else { shape.any.push(part) }
            }
        }
        shape.delimiter =
            schema.get("x-delimiter").and_then(Value::as_str).and_then(|text| text.chars().next());
        Ok(shape)
    }

    fn reference(&mut self, reference: &str) -> Result<usize, String> {
        if let Some(&index) = self.by_reference.get(reference) {
            return Ok(index);
        }
        let index = self.shapes.len();
        self.pending.push((index, resolve(self.document, reference)?));
        self.shapes.push(Shape { types: ANY, ..Shape::default() });
        self.by_reference.insert(reference.to_owned(), index);
        Ok(index)
    }
}

pub(in crate::catalog) struct Shapes(Arc<[Shape]>);

impl Shapes {
    pub fn schema(&self, root: usize) -> Schema {
        Schema { shapes: Arc::clone(&self.0), root, view: View::Plain }
    }
}

/// Rejects the references that would not be followed, and so would leave a value untyped.
pub fn check_references(schema: &Value) -> Result<(), String> {
    // In YAML, an unquoted `#/...` is a comment.
    if schema.get("$ref").is_some_and(|reference| !reference.is_string()) {
        return Err("`$ref` must be a quoted string".into());
    }
    if let Some(keyword) =
        ["$dynamicRef", "$recursiveRef"].iter().find(|key| schema.get(key).is_some())
    {
        return Err(format!("`{keyword}` is not supported; use `$ref`"));
    }
    let is_reference =
        |key| schema.get(key).and_then(|value| value.get("$ref")).is_some_and(Value::is_string);
    match ["properties", "allOf", "anyOf", "oneOf"].into_iter().find(|&key| is_reference(key)) {
        Some(key) => Err(format!("`{key}` cannot be a `$ref`; refer to a whole schema")),
        None => Ok(()),
    }
}

fn declared_types(schema: &Value) -> Result<u8, String> {
    let named = |name: &Value| match TYPES.iter().find(|(known, _)| name == known) {
        Some((_, bits)) => Ok(*bits),
        // YAML reads an unquoted `null` as the value.
        None if name.is_null() => Ok(NULL),
        None => Err(format!("{name} is not a JSON Schema type")),
    };
    let of_value = |value: &Value| match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Number(_) => INTEGER | FRACTION,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    };
    let types = match (schema.get("type"), schema.get("enum").and_then(Value::as_array)) {
        (Some(Value::Array(names)), _) => {
            names.iter().try_fold(0, |all, name| named(name).map(|bits| all | bits))?
        }
        (Some(name), _) => named(name)?,
        (None, Some(values)) => values.iter().map(of_value).fold(0, |all, bits| all | bits),
        (None, None) => schema.get("const").map_or(ANY, of_value),
    };
    Ok(if schema.get("nullable") == Some(&Value::Bool(true)) {
        types | NULL | NULLABLE
    } else {
        types
    })
}

/// What a `$ref` points to, within the same document.
pub fn resolve<'d>(document: &'d Value, reference: &str) -> Result<&'d Value, String> {
    let pointer = reference.strip_prefix('#').and_then(uri::decode).ok_or_else(|| {
        format!("`$ref: {reference}` leaves the file; bundle the document into one file")
    })?;
    document.pointer(&pointer).ok_or_else(|| format!("`$ref: {reference}` points to nothing"))
}

/// Follows an object that is only a `$ref`.
pub(in crate::catalog) fn follow<'d>(
    document: &'d Value,
    mut value: &'d Value,
) -> Result<&'d Value, String> {
    for _ in 0..MAX_HOPS {
        let Some(reference) = value.get("$ref") else { return Ok(value) };
        value = resolve(document, reference.as_str().ok_or("`$ref` must be a quoted string")?)?;
    }
    Err("its `$ref`s go round in a circle".into())
}

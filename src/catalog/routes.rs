//! Finds the operation that a method and path name, unless routers could disagree on it.

use std::borrow::Cow;
use std::sync::Arc;

use super::query_selector::QuerySelector;
use super::{Schema, Tool};
use crate::base::Map;
use crate::base::json::Json;
use crate::base::names::{Pattern, fold_case, glob, suggestion};
use crate::call::rest::{MERGE_ADVICE, RestCall};
use crate::call::uri;
use crate::denial::{Denial, Reason};

#[derive(Default)]
pub(super) struct Routes {
    root: Node,
}

pub(super) struct Route {
    method: String,
    /// The template's segments, as written.
    segments: Vec<String>,
    selector: QuerySelector,
    pub tool: Arc<Tool>,
    pub schema: Option<Schema>,
}

/// Keys are case-folded, so that a walk also finds what a lenient router would.
#[derive(Default)]
struct Node {
    literals: Map<String, Self>,
    /// No longer stem can name one, so a path of many dots costs no more than one of few.
    longest_literal: usize,
    /// By their form with `*` for each parameter.
    templates: Map<String, Self>,
    /// Of a template: its form, followed by any ending.
    with_ending: String,
    routes: Vec<Route>,
}

impl Routes {
    pub fn is_empty(&self) -> bool {
        self.root.literals.is_empty() && self.root.templates.is_empty()
    }

    pub fn add(
        &mut self,
        method: &str,
        path: &str,
        tool: &Arc<Tool>,
        schema: Option<Schema>,
    ) -> Result<(), String> {
        check(method, path)?;
        let (path, selector) = QuerySelector::split_template(path, schema.as_ref());
        let segments: Vec<String> = path
            .split('/')
            .skip(1)
            .map(|segment| uri::decode(segment).unwrap_or(segment.into()).into())
            .collect();
        let mut node = &mut self.root;
        for segment in &segments {
            node = node.child(segment);
        }
        node.routes.push(Route {
            method: method.to_owned(),
            segments,
            selector,
            tool: Arc::clone(tool),
            schema,
        });
        Ok(())
    }

    /// The routes that cannot work as they are written.
    pub fn faults(&self) -> Vec<String> {
        let (mut found, mut nodes) = (Vec::new(), vec![&self.root]);
        while let Some(node) = nodes.pop() {
            let mut first = Map::default();
            for route in &node.routes {
                let name = &route.tool.name;
                let other = *first.entry((&route.method, &route.selector)).or_insert(name);
                found.extend((other != name).then(|| {
                    format!(
                        "`{other}` and `{name}` have the same route, so calls to it are refused"
                    )
                }));
                let odd = route.segments.iter().any(|segment| segment.contains('*'));
                found.extend(odd.then(|| {
                    format!("the route of `{name}` has `*`; write `{{name}}` for a wildcard")
                }));
                found.extend(route.selector.is_opaque.then(|| {
                    format!("the route of `{name}` has a `#` that names no declared query parameter, so calls to its path are refused")
                }));
            }
            nodes.extend(node.literals.values().chain(node.templates.values()));
        }
        found.sort();
        found
    }

    /// Whether `_method` in a form could turn this request into another that changes something.
    fn has_override_target(&self, method: &str, segments: &[Cow<'_, str>]) -> bool {
        let mut targets = Vec::new();
        for target_method in ["PUT", "PATCH", "DELETE"] {
            self.root.collect(target_method, segments, &mut targets);
        }
        method == "POST" && !targets.is_empty()
    }

    pub fn find(&self, call: &RestCall<'_>) -> Result<&Route, Denial> {
        let path = call.path;
        let decode = |segment| uri::decode(segment).unwrap_or(Cow::Borrowed(segment));
        let segments: Vec<_> = path.split('/').skip(1).map(decode).collect();
        let mut candidates = Vec::new();
        self.root.collect(call.method, &segments, &mut candidates);
        let has_selectors = candidates.iter().any(|route| !route.selector.is_empty());
        if call.has_unread_parameters
            && !candidates.is_empty()
            && (has_selectors || self.has_override_target(call.method, &segments))
        {
            let cause =
                format!("this body could select another operation on its path; {MERGE_ADVICE}");
            return Err(Reason::BodyUnjudged.because(cause));
        }
        if has_selectors {
            candidates.retain(|route| route.may_be_selected(call));
        }
        Reason::ToolUnknown.unless(!candidates.is_empty())?;

        // OpenAPI puts the concrete before the templated, and leaves every other tie to the router.
        let beats = |winner: &Route, other: &Route| {
            if Arc::ptr_eq(&winner.tool, &other.tool) || winner.selector.excludes(&other.selector) {
                return true;
            }
            let mut ranks = winner.ranks(&segments).zip(other.ranks(&segments));
            ranks.all(|(own, theirs)| own >= theirs)
                && winner.selector.implies(&other.selector)
                && (winner.ranks(&segments).ne(other.ranks(&segments))
                    || (winner.selector != other.selector && other.matches_exactly(&segments))
                    || (winner.adds_ending_to(other) && !other.matches_exactly(&segments)))
        };
        let mut exact = candidates.iter().filter(|route| {
            route.matches_exactly(&segments) && route.selector.matches_exactly(&call.query)
        });
        let winner = exact.find(|route| candidates.iter().all(|other| beats(route, other)));
        let winner = winner.ok_or_else(|| {
            if has_selectors {
                return Reason::QueryAmbiguous
                    .because("its parameters could select another operation");
            }
            Reason::PathAmbiguous
                .because("it could name another operation, by its case, an ending or a tie")
        })?;
        // Some routers match fixed text before they decode it.
        let escapes_a_literal =
            winner.segments.iter().zip(path.split('/').skip(1)).any(|(template, raw)| {
                !fits(template, raw) && template.bytes().all(|byte| byte.is_ascii_graphic())
            });
        (!escapes_a_literal)
            .ok_or_else(|| Reason::PathAmbiguous.because("an escape in a fixed segment"))?;
        Ok(winner)
    }
}

impl Node {
    fn child(&mut self, segment: &str) -> &mut Self {
        let folded = fold_case(segment);
        if !segment.contains('{') {
            self.longest_literal = self.longest_literal.max(folded.len());
            return self.literals.entry(folded.into_owned()).or_default();
        }
        let form = Pattern::from_template(&folded).as_str().to_owned();
        let new = |form: &String| Self { with_ending: format!("{form}.*"), ..Self::default() };
        self.templates.entry(form).or_insert_with_key(new)
    }

    fn collect<'r>(&'r self, method: &str, segments: &[Cow<'_, str>], found: &mut Vec<&'r Route>) {
        let Some((segment, rest)) = segments.split_first() else {
            return found.extend(self.routes.iter().filter(|route| route.method == method));
        };
        let folded = fold_case(segment);
        // Rails and older Spring read `admin.csv` as `admin`, and IIS drops trailing spaces and dots.
        let trimmed = folded.trim_end_matches([' ', '.']).trim_start();
        let spellings = [Some(&*folded), Some(trimmed).filter(|trimmed| *trimmed != folded)];
        let spellings = spellings.into_iter().flatten();
        let has_ending = rest.is_empty() && trimmed.contains('.');
        let dots = trimmed.match_indices('.').map(|(at, _)| at);
        let stems = dots.take_while(|&at| has_ending && at <= self.longest_literal);
        let stems = stems.filter_map(|at| trimmed.get(..at).filter(|stem| !stem.is_empty()));
        let literals = spellings.clone().chain(stems).filter_map(|own| self.literals.get(own));
        let templates = self.templates.iter().filter(|(pattern, node)| {
            spellings.clone().any(|own| !own.is_empty() && glob(pattern, own))
                || (has_ending && glob(&node.with_ending, trimmed))
        });
        for node in literals.chain(templates.map(|(_, node)| node)) {
            node.collect(method, rest, found);
        }
    }
}

impl Route {
    /// Rails and PHP take a parameter from the body too.
    fn may_be_selected(&self, call: &RestCall<'_>) -> bool {
        let body_names = call.body.iter().flat_map(Json::members).map(|(name, _)| &**name);
        let query_names = call.query.iter().map(|(name, _)| name.as_str());
        self.selector.may_match(query_names.chain(body_names))
    }

    /// How specific each segment is: a bare parameter, a mix, a near literal, the very literal.
    fn ranks<'r>(&'r self, segments: &'r [Cow<'_, str>]) -> impl Iterator<Item = u8> {
        self.segments.iter().zip(segments).map(|(template, segment)| {
            match parameter_name(template) {
                Some(_) => 0,
                None if template.contains('{') => 1,
                None if template != segment => 2,
                None => 3,
            }
        })
    }

    /// As `{name}.tar.gz` does to `{name}.tar`.
    fn adds_ending_to(&self, other: &Self) -> bool {
        let last = |route: &Self| route.segments.last().map(|last| Pattern::from_template(last));
        last(self).zip(last(other)).is_some_and(|(own, theirs)| {
            own.as_str().strip_prefix(theirs.as_str()).is_some_and(|added| added.starts_with('.'))
        })
    }

    fn matches_exactly(&self, segments: &[Cow<'_, str>]) -> bool {
        self.segments.iter().zip(segments).all(|(template, segment)| fits(template, segment))
    }

    /// Each parameter, decoded. It has no value where its segment could be split in several ways.
    pub fn parameters(&self, path: &str) -> Vec<(&str, Option<String>)> {
        let mut found = Vec::new();
        for (template, segment) in self.segments.iter().zip(path.split('/').skip(1)) {
            let Some((before, parts)) = template.split_once('{') else { continue };
            let segment = uri::decode(segment);
            let mut rest = segment.as_deref().and_then(|segment| segment.strip_prefix(before));
            let mut parts = parts.split('{').filter_map(|part| part.split_once('}')).peekable();
            while let Some((name, after)) = parts.next() {
                let split = rest.and_then(|rest| match parts.peek() {
                    None => Some((rest.strip_suffix(after)?, "")),
                    Some(_) => {
                        rest.split_once(after).filter(|_| rest.find(after) == rest.rfind(after))
                    }
                });
                found.push((name, split.map(|(value, _)| value.to_owned())));
                rest = split.map(|(_, rest)| rest);
            }
        }
        found
    }
}

/// Reads a route from the config, such as `GET /invoices/{id}`.
pub(super) fn parse(route: &str) -> Result<(String, String), String> {
    let (method, path) = route.trim().split_once(char::is_whitespace).ok_or_else(|| {
        format!("`{route}` is not a method and a path, such as `GET /invoices/{{id}}`")
    })?;
    let (method, path) = (method.to_ascii_uppercase(), path.trim_start());
    check(&method, path).map(|()| (method, path.to_owned()))
}

/// A slip in a method would turn a destructive operation into a mere write.
pub(super) fn check(method: &str, path: &str) -> Result<(), String> {
    METHODS.contains(&method).ok_or_else(|| {
        format!("`{method}` is not an HTTP method{}", suggestion(method, METHODS))
    })?;
    // Each is a level of a tree, and so of the stack.
    (path.matches('/').count() <= 128).ok_or("the path has more than 128 segments")?;
    path.starts_with('/').ok_or_else(|| format!("the path `{path}` does not start with `/`"))
}

fn fits(template: &str, segment: &str) -> bool {
    template == segment
        || parameter_name(template).is_some()
        || (template.contains('{') && glob(Pattern::from_template(template).as_str(), segment))
}

fn parameter_name(template: &str) -> Option<&str> {
    template.strip_circumfix("{", "}").filter(|name| !name.contains('{'))
}

pub(super) const METHODS: [&str; 9] =
    ["GET", "PUT", "POST", "DELETE", "OPTIONS", "HEAD", "PATCH", "TRACE", "QUERY"];

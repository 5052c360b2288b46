//! A bundle's `.manifest`, and the roots that confine its packages and data.

use serde::Deserialize;
use serde_json::Value;

use super::{BundleError, parse_document};
use crate::base::names::excerpt;
use crate::policy::source::DataFile;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Manifest {
    pub revision: String,
    roots: Option<Vec<String>>,
}

/// Paths below `data`, none of which contains another. An empty path contains everything.
pub(super) struct Roots<'a>(Vec<Vec<&'a str>>);

impl Manifest {
    pub fn parse_roots(&self) -> Result<Roots<'_>, BundleError> {
        let Some(roots) = &self.roots else { return Ok(Roots(vec![Vec::new()])) };
        let split_root =
            |root| str::split(root, '/').filter(|key| !key.is_empty()).collect::<Vec<_>>();
        let mut roots: Vec<_> = roots.iter().map(String::as_str).map(split_root).collect();
        roots.sort();
        match roots.array_windows().find(|[first, second]| second.starts_with(first)) {
            Some([first, second]) => {
                Err(BundleError::RootsOverlap(first.join("/"), second.join("/")))
            }
            None => Ok(Roots(roots)),
        }
    }
}

impl Roots<'_> {
    pub fn check_module(&self, name: &str, text: &str) -> Result<(), BundleError> {
        if self.contains(&[]) {
            return Ok(());
        }
        let package = parse_package(text).ok_or_else(|| BundleError::Syntax {
            name: name.to_owned(),
            cause: "expected a `package` declaration".into(),
        })?;
        self.contains(&package).ok_or_else(|| build_error(name, &package))
    }

    pub fn check_data(&self, name: &str, file: &DataFile) -> Result<(), BundleError> {
        let mount: Vec<_> = file.mount.iter().map(String::as_str).collect();
        if self.contains(&mount) {
            return Ok(());
        }
        self.check_value(name, &mount, &parse_document(name, &file.text)?)
    }

    fn check_value(&self, name: &str, path: &[&str], value: &Value) -> Result<(), BundleError> {
        if self.contains(path) {
            return Ok(());
        }
        let leads_to_root =
            path.is_empty() || self.find_next(path).is_some_and(|root| root.starts_with(path));
        let members =
            value.as_object().filter(|_| leads_to_root).ok_or_else(|| build_error(name, path))?;
        members
            .iter()
            .try_for_each(|(key, member)| self.check_value(name, &[path, &[key]].concat(), member))
    }

    fn contains(&self, path: &[&str]) -> bool {
        let end = self.0.partition_point(|root| root.as_slice() <= path);
        self.0.split_at(end).0.last().is_some_and(|root| path.starts_with(root))
    }

    /// Returns the first root that sorts at or after `path`.
    fn find_next(&self, path: &[&str]) -> Option<&[&str]> {
        self.0.get(self.0.partition_point(|root| root.as_slice() < path)).map(Vec::as_slice)
    }
}

fn build_error(name: &str, path: &[&str]) -> BundleError {
    BundleError::OutsideRoots { name: name.to_owned(), path: excerpt(&path.join(".")) }
}

/// Returns the keys of the module's package, such as `a` and `b-c` for `package a["b-c"]`.
fn parse_package(text: &str) -> Option<Vec<&str>> {
    let code = text.lines().map(|line| line.split_once('#').map_or(line, |(code, _)| code));
    let mut tokens = code.flat_map(str::split_whitespace);
    let path = tokens.next().filter(|keyword| *keyword == "package").and(tokens.next())?;
    // Every second part lies between quotes.
    let parts = path.split('"').enumerate().flat_map(|(index, part)| {
        let is_quoted = index % 2 == 1;
        part.split(move |character| !is_quoted && matches!(character, '.' | '[' | ']'))
    });
    Some(parts.filter(|key| !key.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn package_is_parsed_after_comments_and_with_quoted_keys() {
        let text =
            "# METADATA\n# title: package x\n\npackage a.b[\"c.d\"].e # comment\nallow := true";
        assert_eq!(parse_package(text), Some(vec!["a", "b", "c.d", "e"]));
        assert_eq!(parse_package("allow := true"), None);
    }
}

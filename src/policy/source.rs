//! The text of a policy, whether it comes from files or from a bundle.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::bundle::{self, Requirements};
use crate::base::crypto::Digest;
use crate::base::files::Files;
use crate::base::problems::{Located, Problems};

#[derive(Clone, Default)]
pub struct PolicySource {
    pub modules: Vec<SourceFile>,
    pub data: Vec<DataFile>,
    /// The `*_test.rego` files of a bundle. They take no part in decisions.
    pub test_modules: Vec<SourceFile>,
    pub bundle_revision: Option<Arc<str>>,
}

#[derive(Clone)]
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
}

/// A JSON or YAML document, by the extension of `path`.
#[derive(Clone)]
pub struct DataFile {
    pub path: PathBuf,
    pub text: String,
    /// The keys below `data` at which the document is merged. Empty for the root.
    pub mount: Vec<String>,
}

impl SourceFile {
    /// Normalizes line endings, so that a raw string has the same value with CRLF, CR and LF.
    pub fn new(path: PathBuf, text: &str) -> Self {
        Self { path, text: text.replace("\r\n", "\n").replace('\r', "\n") }
    }

    pub(super) fn is_test(&self) -> bool {
        self.path.to_string_lossy().to_lowercase().ends_with(TEST_SUFFIX)
    }
}

impl PolicySource {
    /// Returns a digest of the modules and the data, which does not depend on their directories.
    pub(super) fn compute_digest(&self) -> Digest {
        let hash = |text: &str| Digest::of(text.as_bytes()).to_string();
        let modules = self.modules.iter().map(|module| hash(&module.text));
        let data =
            self.data.iter().map(|file| format!("{}/{}", file.mount.join("/"), hash(&file.text)));
        let parts: Vec<_> = modules.chain(data).collect();
        Digest::of_parts(parts.iter().map(String::as_str))
    }
}

/// Where a policy's text is on disk. Paths are relative to the config.
pub(super) enum LocalSource {
    Files { rego_paths: Vec<Located<PathBuf>>, data_paths: Vec<Located<PathBuf>> },
    Bundle { location: Located<String>, requirements: Requirements },
}

impl LocalSource {
    /// Returns `None` if any file could not be read.
    pub fn read(&self, files: &mut Files, problems: &mut Problems) -> Option<PolicySource> {
        match self {
            Self::Files { rego_paths, data_paths } => {
                read_files(rego_paths, data_paths, files, problems)
            }
            Self::Bundle { location, requirements } => {
                let source = bundle::read_local(location, requirements, files, problems);
                let format_error =
                    |error| format!("the bundle `{}` is invalid: {error}", **location);
                problems.check(location, source.map_err(format_error))
            }
        }
    }

    /// Also reads the tests in the directories of `policy.rego`, which `serve` does not watch.
    pub fn read_with_tests(
        &self,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Option<PolicySource> {
        let mut source = self.read(files, problems)?;
        if let Self::Files { rego_paths, .. } = self {
            for path in rego_paths {
                let modules = read_modules(path, |name| name.ends_with(TEST_SUFFIX), files);
                let modules = problems.check(path, modules)?.into_iter();
                // A path that is a file is returned whatever its name.
                source.test_modules.extend(modules.filter(SourceFile::is_test));
            }
        }
        Some(source)
    }
}

fn read_files(
    rego_paths: &[Located<PathBuf>],
    data_paths: &[Located<PathBuf>],
    files: &mut Files,
    problems: &mut Problems,
) -> Option<PolicySource> {
    let mut source = PolicySource::default();
    let mut is_complete = true;
    let is_policy = |name: &str| name.ends_with(".rego") && !name.ends_with(TEST_SUFFIX);
    for path in rego_paths {
        let modules = read_modules(path, is_policy, files).and_then(|modules| {
            (!modules.is_empty()).ok_or("this folder holds no `.rego` file")?;
            Ok(modules)
        });
        let modules = problems.check(path, modules);
        is_complete &= modules.is_some();
        source.modules.extend(modules.into_iter().flatten());
    }
    for path in data_paths {
        let file = files.resolve(path);
        match problems.check(path, files.text(&file)) {
            Some(text) => source.data.push(DataFile { path: file, text, mount: Vec::new() }),
            None => is_complete = false,
        }
    }
    is_complete.then_some(source)
}

fn read_modules(
    path: &Path,
    is_included: fn(&str) -> bool,
    files: &mut Files,
) -> Result<Vec<SourceFile>, String> {
    let paths = files.expand(path, is_included)?.into_iter();
    paths.map(|path| files.text(&path).map(|text| SourceFile::new(path, &text))).collect()
}

const TEST_SUFFIX: &str = "_test.rego";

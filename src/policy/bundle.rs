//! OPA bundles, as `opa build` and `opa sign` write them.

mod archive;
mod manifest;
mod poller;
mod signature;
mod stored;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::manifest::Manifest;
pub(super) use self::poller::{Endpoint, Poller};
use self::signature::SignatureError;
pub(super) use self::signature::{BundleKey, Verifier};
pub use self::stored::STORED_BUNDLE_FILE;
use super::source::{DataFile, PolicySource, SourceFile};
use crate::base::files::{Files, decode_text};
use crate::base::memory_budget::MemoryLimit;
use crate::base::names::cut;
use crate::base::problems::{Located, Problems};

#[derive(Debug, thiserror::Error)]
pub(super) enum BundleError {
    #[error("{0}")]
    Read(String),
    #[error("expected a gzip-compressed tar archive, as `opa build` writes")]
    NotGzip,
    #[error("the archive is truncated or corrupt: {0}")]
    Corrupt(#[from] std::io::Error),
    #[error("the unpacked size exceeds {} MiB", .max_bytes >> 20)]
    TooLarge { max_bytes: usize },
    #[error("the path `{0}` is outside the bundle's root; run `opa build` on a path without `..`")]
    PathOutsideRoot(String),
    #[error("`{0}` is not a regular file or a directory")]
    NotRegularFile(String),
    #[error("`{0}` occurs more than once")]
    Duplicate(String),
    #[error("`{0}` is not UTF-8 text")]
    NotText(String),
    #[error("`{name}` cannot be parsed: {cause}")]
    Syntax { name: String, cause: String },
    #[error("`{0}` is not supported; build a snapshot bundle with a JSON manifest")]
    Unsupported(String),
    #[error("no `.rego` file was found")]
    NoModules,
    #[error("the manifest's roots `{0}` and `{1}` overlap")]
    RootsOverlap(String, String),
    #[error("`{name}` defines `data.{path}`, which is outside the manifest's roots")]
    OutsideRoots { name: String, path: String },
    #[error(transparent)]
    Signature(#[from] SignatureError),
}

/// What a bundle must satisfy.
pub(super) struct Requirements {
    pub verifier: Option<Verifier>,
    /// The limit on its size, both packed and unpacked.
    pub max_bytes: usize,
}

impl Requirements {
    pub fn new(verifier: Option<Verifier>, memory_limit: MemoryLimit) -> Self {
        Self { verifier, max_bytes: MAX_BYTES.min(memory_limit.bytes() / MEMORY_LIMIT_DIVISOR) }
    }
}

/// The files of a bundle, by their path below its root.
#[derive(Default)]
struct BundleFiles {
    contents: BTreeMap<String, Vec<u8>>,
    /// Set if the bundle is a directory, to that directory's own name.
    directory_name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FileKind {
    Module,
    Data,
    Manifest,
    Signatures,
    Unsupported,
    Ignored,
}

impl FileKind {
    fn from_name(name: &str) -> Self {
        match name.rsplit('/').next().unwrap_or(name) {
            "data.json" | "data.yaml" | "data.yml" => Self::Data,
            MANIFEST_FILE => Self::Manifest,
            SIGNATURES_FILE => Self::Signatures,
            "patch.json" | ".manifest.pb" => Self::Unsupported,
            // macOS's `tar` adds a `._` file of metadata for each file.
            base if base.ends_with(".rego") && !base.starts_with("._") => Self::Module,
            _ => Self::Ignored,
        }
    }
}

/// Reads the archive or directory at `location`, which is relative to the config.
pub(super) fn read_local(
    location: &Located<String>,
    requirements: &Requirements,
    files: &mut Files,
    problems: &mut Problems,
) -> Result<PolicySource, BundleError> {
    let verifier = requirements.verifier.as_ref();
    let root = files.resolve(Path::new(&**location));
    let bundle = if root.is_dir() {
        read_directory(Path::new(&**location), requirements, files)?
    } else {
        archive::unpack(&files.bytes(&root).map_err(BundleError::Read)?, requirements.max_bytes)?
    };
    if verifier.is_none() && bundle.find_names(FileKind::Signatures).next().is_some() {
        problems.warn(location, "the bundle's signature is not verified; set `bundle_key_file`");
    }
    bundle.into_source(&root, verifier)
}

/// Hidden files are skipped, except for the manifest and the signatures at the top level.
fn read_directory(
    location: &Path,
    requirements: &Requirements,
    files: &mut Files,
) -> Result<BundleFiles, BundleError> {
    let (is_signed, max_bytes) = (requirements.verifier.is_some(), requirements.max_bytes);
    let root = files.resolve(location);
    let is_included: fn(&str) -> bool =
        if is_signed { |_| true } else { |name| FileKind::from_name(name) != FileKind::Ignored };
    let mut paths = files.expand(location, is_included).map_err(BundleError::Read)?;
    let hidden_paths = [MANIFEST_FILE, SIGNATURES_FILE].map(|name| root.join(name));
    paths.extend(hidden_paths.into_iter().filter(|path| path.symlink_metadata().is_ok()));

    let (mut contents, mut total_bytes) = (BTreeMap::new(), 0);
    for path in paths {
        let bytes = files.bytes(&path).map_err(BundleError::Read)?;
        total_bytes += bytes.len();
        (total_bytes <= max_bytes).ok_or(BundleError::TooLarge { max_bytes })?;
        contents.insert(path.strip_prefix(&root).unwrap_or(&path).display().to_string(), bytes);
    }
    let absolute_root = std::path::absolute(&root).unwrap_or(root);
    let directory_name = absolute_root.file_name().unwrap_or_default().display().to_string();
    Ok(BundleFiles { contents, directory_name: Some(directory_name) })
}

impl BundleFiles {
    /// Verifies the bundle. `origin` becomes the directory of each file in messages.
    fn into_source(
        mut self,
        origin: &Path,
        verifier: Option<&Verifier>,
    ) -> Result<PolicySource, BundleError> {
        if let Some(verifier) = verifier {
            verifier.verify(&mut self)?;
        }
        if let Some(name) = self.find_names(FileKind::Unsupported).next() {
            return Err(BundleError::Unsupported(name.to_owned()));
        }
        let manifest: Manifest = self.parse_single(FileKind::Manifest)?.unwrap_or_default();
        let roots = manifest.parse_roots()?;

        let mut source = PolicySource::default();
        for (name, bytes) in self.contents {
            let kind = FileKind::from_name(&name);
            if !matches!(kind, FileKind::Module | FileKind::Data) {
                continue;
            }
            let (path, text): (PathBuf, _) = (origin.join(&name), decode_file(&name, &bytes)?);
            if kind == FileKind::Data {
                let mount = name.rsplit_once('/').map(|(directory, _)| directory.split('/'));
                let mount = mount.into_iter().flatten().map(str::to_owned).collect();
                let file = DataFile { path, text, mount };
                roots.check_data(&name, &file)?;
                source.data.push(file);
                continue;
            }
            let module = SourceFile::new(path, &text);
            roots.check_module(&name, &module.text)?;
            if module.is_test() {
                source.test_modules.push(module);
            } else {
                source.modules.push(module);
            }
        }
        (!source.modules.is_empty()).ok_or(BundleError::NoModules)?;
        source.bundle_revision = Some(match manifest.revision.as_str() {
            "" => source.compute_digest().short().into(),
            revision => cut(revision).into(),
        });
        Ok(source)
    }

    fn find_names(&self, kind: FileKind) -> impl Iterator<Item = &str> {
        self.contents
            .keys()
            .map(String::as_str)
            .filter(move |name| FileKind::from_name(name) == kind)
    }

    /// Parses the JSON file of `kind`, of which a bundle has at most one.
    fn parse_single<T: serde::de::DeserializeOwned>(
        &self,
        kind: FileKind,
    ) -> Result<Option<T>, BundleError> {
        let mut files = self.contents.iter().filter(|(name, _)| FileKind::from_name(name) == kind);
        let Some((name, bytes)) = files.next() else { return Ok(None) };
        if let Some((second_name, _)) = files.next() {
            let base_name = second_name.rsplit('/').next().unwrap_or(second_name);
            return Err(BundleError::Duplicate(base_name.to_owned()));
        }
        serde_json::from_str(&decode_file(name, bytes)?)
            .map_err(|error| BundleError::Syntax { name: name.clone(), cause: error.to_string() })
    }
}

fn decode_file(name: &str, bytes: &[u8]) -> Result<String, BundleError> {
    decode_text(bytes).ok_or_else(|| BundleError::NotText(name.to_owned()))
}

/// Parses a JSON or YAML file, by the extension of `name`.
fn parse_document(name: &str, text: &str) -> Result<serde_json::Value, BundleError> {
    let mut problems = Problems::default();
    crate::base::yaml::parse_either(text, Path::new(name), &mut problems)
        .ok_or_else(|| BundleError::Syntax { name: name.to_owned(), cause: problems.to_string() })
}

const MANIFEST_FILE: &str = ".manifest";
const SIGNATURES_FILE: &str = ".signatures.json";
const MAX_BYTES: usize = 128 << 20;
/// Parsed data takes several times the memory of its text.
const MEMORY_LIMIT_DIVISOR: usize = 8;

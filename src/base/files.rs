//! Reads an operator's files, and remembers them so that a change can be noticed.

mod write_detector;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};

pub use self::write_detector::{PendingWrite, WriteDetector};
use super::crypto::Digest;
use super::problems::{Located, Problems};

/// Everything that one load of the config read.
pub struct Files {
    base: PathBuf,
    seen: Vec<(PathBuf, Option<Stamp>)>,
    contents: Context,
    has_read_error: bool,
}

impl Files {
    /// Relative paths start at the folder of `config`.
    pub fn beside(config: &Path) -> Self {
        let base = config.parent().unwrap_or(Path::new("")).to_owned();
        Self { base, seen: Vec::new(), contents: Context::new(&SHA256), has_read_error: false }
    }

    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.base.join(path)
    }

    /// Reads a path that [`Files::resolve`] or [`Files::expand`] gave.
    pub fn text(&mut self, path: &Path) -> Result<String, String> {
        let text = self.secret(path)?;
        self.count_in_revision(&text);
        Ok(text)
    }

    /// Like [`Files::text`], for a binary file.
    pub fn bytes(&mut self, path: &Path) -> Result<Vec<u8>, String> {
        self.seen.push((path.to_owned(), Stamp::of(path)));
        let bytes = read_bytes(path).inspect_err(|_| self.has_read_error = true)?;
        self.count_in_revision(&bytes);
        Ok(bytes)
    }

    pub fn count_in_revision(&mut self, contents: impl AsRef<[u8]>) {
        self.contents.update(&contents.as_ref().len().to_le_bytes());
        self.contents.update(contents.as_ref());
    }

    /// Like [`Files::text`], but the contents stay out of the revision.
    pub fn secret(&mut self, path: &Path) -> Result<String, String> {
        self.seen.push((path.to_owned(), Stamp::of(path)));
        read_text(path).inspect_err(|_| self.has_read_error = true)
    }

    /// A secret that the config gives in place, or in a file.
    pub fn given_secret(
        &mut self,
        given: Option<&str>,
        file: Option<&Located<PathBuf>>,
        problems: &mut Problems,
    ) -> Option<String> {
        let Some(file) = file else { return given.map(str::to_owned) };
        let read = match given {
            Some(_) => Err("give the secret in place or in a file, not both".into()),
            None => self.secret(&self.resolve(file)),
        };
        problems.check(file, read.and_then(|text| one_secret(&text)))
    }

    /// The file itself, or each file below a folder that `wanted` accepts by name, in order.
    pub fn expand(
        &mut self,
        path: &Path,
        wanted: fn(&str) -> bool,
    ) -> Result<Vec<PathBuf>, String> {
        let path = self.resolve(path);
        if !path.is_dir() {
            return Ok(vec![path]);
        }
        self.list_files(path, wanted).inspect_err(|_| self.has_read_error = true)
    }

    fn list_files(
        &mut self,
        directory: PathBuf,
        is_included: fn(&str) -> bool,
    ) -> Result<Vec<PathBuf>, String> {
        let (mut found, mut folders) = (Vec::new(), vec![(directory, 0)]);
        while let Some((folder, depth)) = folders.pop() {
            self.seen.push((folder.clone(), Stamp::of(&folder)));
            let unreadable = |error| format!("cannot list `{}`: {error}", folder.display());
            if depth > MAX_FOLDER_DEPTH {
                return Err(unreadable(io::Error::other(
                    "folders nest too deeply; is a link circular?",
                )));
            }
            for entry in fs::read_dir(&folder).map_err(unreadable)? {
                let entry = entry.map_err(unreadable)?;
                let name = entry.file_name().to_string_lossy().to_lowercase();
                // Hidden names include editors' drafts and a ConfigMap's `..data` copy.
                if name.starts_with('.') {
                    continue;
                }
                let path = entry.path();
                match fs::metadata(&path) {
                    Ok(metadata) if metadata.is_dir() => folders.push((path, depth + 1)),
                    // It may be a directory, whose files must not be skipped silently.
                    Err(error) if error.kind() != io::ErrorKind::NotFound => {
                        return Err(format!("cannot read `{}`: {error}", path.display()));
                    }
                    _ => found.extend(is_included(&name).then_some(path)),
                }
            }
        }
        found.sort();
        Ok(found)
    }

    /// A digest of all that was read, the same on every replica with the same files.
    pub fn revision(&self) -> String {
        Digest::from_output(self.contents.clone().finish().as_ref()).short()
    }

    /// Every file and directory that was read.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.seen.iter().map(|(path, _)| path.as_path())
    }

    /// Whether a read failed, so that another attempt may succeed with the same files.
    pub fn has_read_error(&self) -> bool {
        self.has_read_error
    }

    /// Whether any file or folder differs from when it was read, following links.
    pub fn changed(&self) -> bool {
        self.seen.iter().any(|(path, stamp)| Stamp::of(path) != *stamp)
    }
}

#[derive(PartialEq)]
struct Stamp {
    inode: (u64, u64),
    length: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        let changed = (file.ctime(), file.ctime_nsec());
        Some(Self { inode: (file.dev(), file.ino()), length: file.len(), changed })
    }
}

/// Reads a text file: UTF-8, or whatever its byte order mark says.
pub fn read_text(path: &Path) -> Result<String, String> {
    decode_text(&read_bytes(path)?).ok_or_else(|| {
        format!("`{}` is not UTF-8 text; save it as UTF-8, with no NUL", path.display())
    })
}

/// Decodes UTF-8, or whatever the byte order mark says. Returns `None` for binary data.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (!has_errors && !text.contains('\0')).then(|| text.into_owned())
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| match path.to_string_lossy().contains('\\') {
            true => format!("cannot read `{name}`: {error}; write paths with `/`"),
            false => format!("cannot read `{name}`: {error}"),
        })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("`{name}` is larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    Ok(bytes)
}

/// The secret in a file's text, without the white space that editors put around it.
pub fn one_secret(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("the file is empty".into()),
        secret if secret.contains(['\r', '\n']) => {
            Err("the file has several lines; it must hold the secret alone, on one".into())
        }
        secret => Ok(secret.to_owned()),
    }
}

/// Replaces a file so that a crash leaves the old contents or the new. Only its owner may read it.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    write_private_with(path, |mut file| file.write_all(contents)).map(drop)
}

/// Like [`write_private`], but `write` produces the contents. Returns the file, open for writing.
pub fn write_private_with(
    path: &Path,
    write: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<File> {
    let directory = path.parent().filter(|parent| !parent.is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(directory)?;
    let temporary_file = tempfile::NamedTempFile::new_in(directory)?;
    write(temporary_file.as_file())?;
    temporary_file.as_file().sync_all()?;
    let file = temporary_file.persist(path)?;
    File::open(directory)?.sync_all()?;
    Ok(file)
}

/// Options that create a missing file, closed to other users.
pub fn creating() -> fs::OpenOptions {
    let mut options = File::options();
    options.create(true).mode(0o640);
    options
}

const MAX_FILE_BYTES: u64 = 128 << 20;
const MAX_FOLDER_DEPTH: usize = 16;

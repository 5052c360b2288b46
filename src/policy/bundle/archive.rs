//! Unpacks a `.tar.gz` bundle in memory. Nothing is written to disk.

use std::io::{self, Read};

use flate2::bufread::MultiGzDecoder;
use tar::{Archive, EntryType};

use super::{BundleError, BundleFiles};
use crate::base::names::excerpt;

pub(super) fn unpack(compressed: &[u8], max_bytes: usize) -> Result<BundleFiles, BundleError> {
    compressed.starts_with(&GZIP_MAGIC).ok_or(BundleError::NotGzip)?;
    // The limit is on the whole stream, so it covers headers and padding too.
    let mut stream = MultiGzDecoder::new(compressed).take(max_bytes as u64 + 1);
    let result = read_entries(&mut stream, max_bytes).and_then(|files| {
        // The gzip checksum follows the end of the tar archive.
        io::copy(&mut stream, &mut io::sink())?;
        Ok(files)
    });
    if stream.limit() == 0 { Err(BundleError::TooLarge { max_bytes }) } else { result }
}

fn read_entries(stream: impl Read, max_bytes: usize) -> Result<BundleFiles, BundleError> {
    let mut files = BundleFiles::default();
    for entry in Archive::new(stream).entries()? {
        let mut entry = entry?;
        let name = normalize_name(&entry.path_bytes())?;
        match entry.header().entry_type() {
            EntryType::Regular => {}
            EntryType::Directory | EntryType::XGlobalHeader => continue,
            _ => return Err(BundleError::NotRegularFile(excerpt(&name))),
        }
        (entry.size() <= max_bytes as u64).ok_or(BundleError::TooLarge { max_bytes })?;
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes)?;
        if files.contents.contains_key(&name) {
            return Err(BundleError::Duplicate(excerpt(&name)));
        }
        files.contents.insert(name, bytes);
    }
    Ok(files)
}

/// Removes the leading `/` that `opa build` writes, and the `./` that `tar` writes.
pub(super) fn normalize_name(raw_name: &[u8]) -> Result<String, BundleError> {
    let name = String::from_utf8_lossy(raw_name);
    let segments: Vec<_> =
        name.split('/').filter(|segment| !matches!(*segment, "" | ".")).collect();
    if name.split(['/', '\\']).any(|segment| segment == "..") {
        return Err(BundleError::PathOutsideRoot(excerpt(&name)));
    }
    Ok(segments.join("/"))
}

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

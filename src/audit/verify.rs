//! Checks a chain, and names its first bad line.

use std::io::{self, BufRead, Read};
use std::path::Path;

use serde::Serialize;

use super::ChainKey;
use super::chain::{Hasher, Head, Sealed, Start};
use super::head_record::HeadRecord;
use super::record::{FORMAT_VERSION, is_stop_line, parse_lost_lines};

/// Takes the files of one log, oldest first.
#[derive(Serialize)]
pub struct Verifier {
    pub lines: u64,
    /// More than one means restarts of a gate that wrote to a stream.
    pub chains: u64,
    /// The last `seq` of each earlier chain that has no `stop` line, and so may have been cut.
    pub unclosed: Vec<u64>,
    /// How many lines the `torn` lines record as lost.
    pub lost_lines: u64,
    /// The `seq` in the head record, which the log must reach.
    pub recorded_seq: Option<u64>,
    /// The first line goes on from a file that was not given.
    pub continues: bool,
    pub last_seq: Option<u64>,
    /// Kept elsewhere, this shows later that no line was cut from the end.
    pub last_hash: Option<String>,
    #[serde(skip)]
    head: Option<Head>,
    #[serde(skip)]
    recorded_head: Option<Head>,
    #[serde(skip)]
    has_stopped: bool,
    #[serde(skip)]
    hasher: Hasher,
}

#[derive(Debug, Serialize)]
pub struct Broken {
    pub line: u64,
    pub cause: String,
}

/// Evidence that lines are missing from a log whose remaining lines are all valid.
#[derive(Debug, thiserror::Error)]
pub enum Loss {
    #[error("the log has no lines")]
    Empty,
    #[error(
        "the log ends at seq {last_seq}, but its head record has seq {recorded_seq}: lines were cut from the end"
    )]
    Truncated { last_seq: u64, recorded_seq: u64 },
    #[error(
        "an earlier chain ends at seq {last_seq} without a `stop` line: its process was killed, or lines were cut; `--allow-crashes` accepts this"
    )]
    Unclosed { last_seq: u64 },
    #[error(
        "{line_count} lines are missing before a `torn` line: the host lost power, or they were overwritten; `--allow-crashes` accepts this"
    )]
    Torn { line_count: u64 },
}

impl Verifier {
    pub fn new(key: Option<&ChainKey>) -> Self {
        Self {
            lines: 0,
            chains: 0,
            unclosed: Vec::new(),
            lost_lines: 0,
            recorded_seq: None,
            recorded_head: None,
            continues: false,
            has_stopped: false,
            last_seq: None,
            last_hash: None,
            head: None,
            hasher: Hasher::new(key),
        }
    }

    /// Requires the log to reach the line that `head_file` records. Call it before `read`.
    pub fn expect_head(&mut self, head_file: &Path) -> io::Result<()> {
        self.recorded_head = HeadRecord::open(head_file)?.read_head();
        self.recorded_seq = self.recorded_head.map(|head| head.seq);
        Ok(())
    }

    /// Call it after the last `read`. The log is intact if the result is empty.
    pub fn list_losses(&self, allow_crashes: bool) -> Vec<Loss> {
        let Some(last_seq) = self.last_seq else { return vec![Loss::Empty] };
        let mut losses = Vec::new();
        if let Some(recorded_seq) = self.recorded_seq.filter(|&seq| seq > last_seq) {
            losses.push(Loss::Truncated { last_seq, recorded_seq });
        }
        if allow_crashes {
            return losses;
        }
        losses.extend(self.unclosed.iter().map(|&last_seq| Loss::Unclosed { last_seq }));
        if self.lost_lines > 0 {
            losses.push(Loss::Torn { line_count: self.lost_lines });
        }
        losses
    }

    pub fn read(&mut self, mut file: impl BufRead) -> Result<(), Broken> {
        let mut bytes = Vec::new();
        for line in 1.. {
            bytes.clear();
            let read = (&mut file).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes);
            match read
                .map_err(|error| Broken { line, cause: format!("cannot be read: {error}") })?
            {
                0 => break,
                _ => self.check(&bytes).map_err(|cause| Broken { line, cause })?,
            }
        }
        self.last_seq = self.head.map(|head| head.seq);
        self.last_hash = self.head.map(|head| head.hash.to_string());
        Ok(())
    }

    fn check(&mut self, bytes: &[u8]) -> Result<(), String> {
        // A copy that went through an editor or Windows has the same lines.
        let line = str::from_utf8(bytes)
            .map_err(|_| "is not UTF-8")?
            .trim_start_matches('\u{feff}')
            .trim_end();
        if line.is_empty() {
            return Ok(());
        }
        let version = line
            .strip_prefix(r#"{"v":"#)
            .and_then(|rest| rest.split_once(',')?.0.parse::<u64>().ok());
        if let Some(version) = version.filter(|&version| version > FORMAT_VERSION) {
            return Err(format!("has format {version}, which needs a newer toolgate"));
        }
        let sealed =
            version.and_then(|_| Sealed::read(line)).ok_or(match bytes.ends_with(b"\n") {
                true => "is not an audit line as toolgate writes it",
                false => "is cut short; if toolgate was killed, its next start mends this",
            })?;
        if self.hasher.hash(sealed.hashed.as_bytes()) != sealed.head.hash {
            return Err(match (self.lines, self.hasher.is_keyed()) {
                (0, false) => "does not match its hash: it was changed, or the chain is keyed and needs `--key-file`",
                (0, true) => "does not match its hash: it was changed, or this is not its key",
                _ => "does not match its hash: it was changed",
            }.into());
        }
        match (self.head, sealed.start) {
            (_, Some(Start::Chain)) if sealed.prev.is_none() => {
                self.unclosed.extend(self.head.filter(|_| !self.has_stopped).map(|head| head.seq));
                self.chains += 1;
            }
            (None, Some(Start::File)) => (self.chains, self.continues) = (1, true),
            (None, _) => {
                return Err(format!(
                    "has seq {} and does not start a file: lines before it are missing",
                    sealed.head.seq
                ));
            }
            (Some(head), _) if sealed.head.seq != head.seq + 1 => {
                let gap = sealed.head.seq.checked_sub(head.seq + 1);
                let Some(gap) = gap.filter(|&gap| parse_lost_lines(line) == Some(gap)) else {
                    return Err(format!(
                        "has seq {} after {}: lines are missing or out of order",
                        sealed.head.seq, head.seq
                    ));
                };
                self.lost_lines = self.lost_lines.saturating_add(gap);
            }
            (Some(head), _) => (sealed.prev == Some(head.hash))
                .ok_or("does not follow the line before it: one of them was replaced")?,
        }
        if self.recorded_head.is_some_and(|head| head.seq == sealed.head.seq && head != sealed.head)
        {
            return Err("does not match the head record: the chain was replaced".into());
        }
        (self.head, self.has_stopped) = (Some(sealed.head), is_stop_line(line));
        self.lines += 1;
        Ok(())
    }
}

/// Above the longest line that the largest body can make.
const MAX_LINE_BYTES: u64 = 256 << 20;

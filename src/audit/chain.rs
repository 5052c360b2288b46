//! How one line is tied to the one before it.
//!
//! A line ends with `,"seq":N,"prev":"P","hash":"H"}`. `H` is the SHA-256, or HMAC-SHA-256, of
//! all its bytes before `,"hash"`.

use core::fmt::NumBuffer;

use aws_lc_rs::hmac;

use crate::base::crypto::Digest;

/// The secret of a keyed chain.
#[derive(Clone, PartialEq)]
pub struct ChainKey(Vec<u8>);

impl ChainKey {
    /// What editors change is left out: outer white space, and the form of line ends.
    pub fn new(text: &str) -> Result<Self, String> {
        let lines = text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty());
        let secret = lines.collect::<Vec<_>>().join("\n");
        (secret.len() >= 32).ok_or(
            "the audit key is shorter than 32 bytes; make one with `openssl rand -hex 32`",
        )?;
        Ok(Self(secret.into()))
    }
}

pub(super) struct Hasher(Option<hmac::Key>);

impl Hasher {
    pub fn new(key: Option<&ChainKey>) -> Self {
        Self(key.map(|key| hmac::Key::new(hmac::HMAC_SHA256, &key.0)))
    }

    pub fn is_keyed(&self) -> bool {
        self.0.is_some()
    }

    pub fn hash(&self, bytes: &[u8]) -> Digest {
        match &self.0 {
            Some(key) => Digest::from_output(hmac::sign(key, bytes).as_ref()),
            None => Digest::of(bytes),
        }
    }

    /// Closes the open line that starts at `start` in `out`, as the one after `head`.
    pub fn seal(&self, out: &mut String, start: usize, head: Option<Head>) -> Head {
        let seq = head.map_or(1, |head| head.seq + 1);
        out.extend([SEQ, seq.format_into(&mut NumBuffer::new()), PREV]);
        head.inspect(|head| head.hash.push_to(out));
        out.push('"');
        let hash = self.hash(out.as_bytes().get(start..).unwrap_or_default());
        out.push_str(HASH);
        hash.push_to(out);
        out.push_str("\"}\n");
        Head { seq, hash }
    }
}

/// The last line of a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Head {
    pub seq: u64,
    pub hash: Digest,
}

/// The chain's members of a written line.
pub(super) struct Sealed<'a> {
    pub head: Head,
    pub prev: Option<Digest>,
    pub start: Option<Start>,
    /// The bytes that the hash covers.
    pub hashed: &'a str,
}

impl<'a> Sealed<'a> {
    pub fn read(line: &'a str) -> Option<Self> {
        let (hashed, hash) = line.strip_suffix("\"}")?.rsplit_once(HASH)?;
        let (rest, prev) = hashed.strip_suffix('"')?.rsplit_once(PREV)?;
        let (rest, seq) = rest.rsplit_once(SEQ)?;
        // No real chain is this long, and counting on from here could overflow.
        let seq = seq.parse().ok().filter(|&seq| seq < u64::MAX / 2)?;
        Some(Self {
            head: Head { seq, hash: Digest::from_base64url(hash)? },
            prev: if prev.is_empty() { None } else { Some(Digest::from_base64url(prev)?) },
            start: [Start::Chain, Start::File]
                .into_iter()
                .find(|start| rest.ends_with(start.member())),
            hashed,
        })
    }
}

/// Marks the first line of a file, so that removing lines from the top shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    Chain,
    /// The chain goes on from an earlier file.
    File,
}

impl Start {
    pub const fn member(self) -> &'static str {
        match self {
            Self::Chain => r#","start":"chain""#,
            Self::File => r#","start":"file""#,
        }
    }
}

const SEQ: &str = r#","seq":"#;
const PREV: &str = r#","prev":""#;
const HASH: &str = r#","hash":""#;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_number_that_cannot_go_on_is_not_ours() {
        let read_after = |seq| {
            let mut line = String::from(r#"{"v":1"#);
            Hasher::new(None).seal(&mut line, 0, Some(Head { seq, hash: Digest([1; 32]) }));
            Sealed::read(line.trim_end()).map(|sealed| sealed.head.seq)
        };
        assert_eq!(read_after(7), Some(8));
        assert_eq!(read_after(u64::MAX - 1), None);
    }
}

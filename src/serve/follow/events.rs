//! Cuts a stream of server-sent events into whole events, however its bytes arrive.

use std::borrow::Cow;

#[derive(Default)]
pub(super) struct Events {
    /// From the first `data` line of the event under way, or else from the start of the line.
    held: Vec<u8>,
    /// Where the line under way starts in `held`.
    line_start: usize,
    has_data: bool,
    /// Part of the line under way was let go.
    line_begun: bool,
    /// The event under way was too large, and passes as it comes.
    passing: bool,
    /// A line feed now would belong to the line that just ended.
    after_return: bool,
}

/// The pieces of a stream, joined, are the stream, less any byte order mark before `data`.
#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    /// An event from its first `data` line on.
    Event(Vec<u8>),
    /// The start of an event that is too large to hold.
    TooLarge(Vec<u8>),
    Other(Vec<u8>),
}

impl Events {
    pub fn push(&mut self, mut chunk: &[u8], is_last: bool, limit: usize) -> Vec<Piece> {
        let mut pieces = Vec::new();
        while !chunk.is_empty() {
            let end = memchr::memchr2(b'\r', b'\n', chunk);
            let (text, rest) = chunk.split_at(end.unwrap_or(chunk.len()));
            let (ending, rest) = rest.split_at(match rest {
                [] => 0,
                [b'\r', b'\n', ..] => 2,
                _ => 1,
            });
            chunk = rest;
            let is_tail = self.after_return && text.is_empty() && ending == b"\n";
            self.after_return = ending == b"\r";
            self.held.extend_from_slice(text);
            let line = self.held.get(self.line_start..).unwrap_or_default();
            let is_blank = line.is_empty() && !self.line_begun;
            let is_data = !ending.is_empty() && value(line).is_some();
            self.held.extend_from_slice(ending);

            if self.held.len() > limit && !self.passing {
                (self.passing, self.has_data) = (true, false);
                pieces.push(Piece::TooLarge(self.take()));
            }
            self.line_begun = self.passing && ending.is_empty();
            if !ending.is_empty() {
                self.line_start = self.held.len();
                self.has_data |= is_data && !self.passing;
            }
            if is_blank && !is_tail {
                self.passing = false;
                if std::mem::take(&mut self.has_data) {
                    pieces.push(Piece::Event(with_plain_data(self.take())));
                }
            }
            if !self.held.is_empty() && !self.has_data && (self.passing || !ending.is_empty()) {
                pieces.push(Piece::Other(self.take()));
            }
        }
        // Some clients act on an event that the stream's end cut short.
        if is_last && !self.held.is_empty() {
            pieces.push(Piece::Event(with_plain_data(self.take())));
        }
        pieces
    }

    pub fn held(&self) -> &[u8] {
        &self.held
    }

    /// Whether part of an event has been let go.
    pub fn is_passing(&self) -> bool {
        self.passing
    }

    fn take(&mut self) -> Vec<u8> {
        self.line_start = 0;
        std::mem::take(&mut self.held)
    }
}

/// An event's data, as a client joins it.
pub(super) fn data(event: &[u8]) -> Cow<'_, [u8]> {
    match &lines(event).filter_map(value).collect::<Vec<_>>()[..] {
        [only] => Cow::Borrowed(only),
        several => Cow::Owned(several.join(&b'\n')),
    }
}

/// Writes the event with other data. Its other fields and comments stay. Without data it is not
/// dispatched.
pub(super) fn rewrite(event: &[u8], data: &str, out: &mut Vec<u8>) {
    out.reserve(data.len() + event.len().min(1024));
    for line in lines(event).filter(|line| value(line).is_none()) {
        out.extend([line, b"\n"].concat());
    }
    for line in data.split('\n').filter(|_| !data.is_empty()) {
        for part in [b"data: ", line.as_bytes(), b"\n"] {
            out.extend_from_slice(part);
        }
    }
    // The same last byte, since a line feed that follows may be the rest of a CRLF.
    out.extend_from_slice(if event.ends_with(b"\r") { b"\r" } else { b"\n" });
}

/// Whether `chunk` sets an event id, from which a client can resume the stream.
pub(super) fn has_id(chunk: &[u8]) -> bool {
    lines(chunk).any(|line| unmarked(line).starts_with(b"id:"))
}

fn lines(event: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr2_iter(b'\r', b'\n', event).chain([event.len()]);
    ends.filter_map(move |end| event.get(std::mem::replace(&mut start, end + 1)..end))
        .filter(|line| !line.is_empty())
}

/// Clients differ on whether a line that opens with a byte order mark is data, so none gets one.
fn with_plain_data(event: Vec<u8>) -> Vec<u8> {
    if memchr::memmem::find(&event, MARK).is_none() {
        return event;
    }
    let plain = |line| match lines(line).next().and_then(value) {
        Some(_) => unmarked(line),
        None => line,
    };
    event.split_inclusive(|byte| matches!(byte, b'\r' | b'\n')).flat_map(plain).copied().collect()
}

/// The value of a `data` line.
fn value(line: &[u8]) -> Option<&[u8]> {
    match unmarked(line).strip_prefix(b"data")? {
        [b':', b' ', value @ ..] | [b':', value @ ..] | value @ [] => Some(value),
        _ => None,
    }
}

fn unmarked(mut line: &[u8]) -> &[u8] {
    while let Some(rest) = line.strip_prefix(MARK) {
        line = rest;
    }
    line
}

const MARK: &[u8] = "\u{feff}".as_bytes();

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The data of each event, by the HTML standard's rules, on the whole text at once.
    fn reference(stream: &str) -> Vec<String> {
        let (mut events, mut data) = (Vec::new(), Vec::new());
        for line in stream.replace("\r\n", "\n").replace('\r', "\n").split('\n').chain([""]) {
            let (field, value) = line.split_once(':').unwrap_or((line, ""));
            if field == "data" {
                data.push(value.strip_prefix(' ').unwrap_or(value).to_owned());
            } else if line.is_empty() {
                events.push(std::mem::take(&mut data).join("\n"));
            }
        }
        events.retain(|data| !data.is_empty());
        events
    }

    fn pieces(stream: &str, size: usize, limit: usize) -> Vec<Piece> {
        let mut events = Events::default();
        let chunks = stream.as_bytes().chunks(size).map(|chunk| (chunk, false));
        let chunks = chunks.chain([(&b""[..], true)]);
        chunks.flat_map(|(chunk, is_last)| events.push(chunk, is_last, limit)).collect()
    }

    fn stream() -> impl Strategy<Value = String> {
        "(data:|data|id: 1|:| |x|\r|\n|\r\n|\n\n){0,30}"
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000,
            rng_seed: proptest::test_runner::RngSeed::Fixed(2027),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_client_sees_each_event_as_it_was_rewritten(stream in stream(), size in 1..9usize) {
            let mut rewritten = Vec::new();
            for piece in pieces(&stream, size, 1000) {
                match piece {
                    Piece::Event(event) if !data(&event).is_empty() => {
                        let data = String::from_utf8(data(&event).into()).unwrap();
                        rewrite(&event, &format!("<{data}>"), &mut rewritten);
                    }
                    Piece::Event(bytes) | Piece::Other(bytes) => rewritten.extend(bytes),
                    Piece::TooLarge(_) => prop_assert!(false),
                }
            }
            let expected: Vec<_> = reference(&stream).iter().map(|data| format!("<{data}>")).collect();
            prop_assert_eq!(reference(str::from_utf8(&rewritten).unwrap()), expected);
        }

        #[test]
        fn no_byte_is_lost_and_few_are_held(stream in stream(), size in 1..9usize, limit in 1..30usize) {
            let mut joined = Vec::new();
            for piece in pieces(&stream, size, limit) {
                let (Piece::Event(bytes) | Piece::Other(bytes) | Piece::TooLarge(bytes)) = piece;
                prop_assert!(bytes.len() <= limit + size);
                joined.extend(bytes);
            }
            prop_assert_eq!(joined, stream.as_bytes());
        }
    }

    #[test]
    fn a_comment_passes_before_its_event_ends() {
        let pieces = Events::default().push(b": ping\ndata: 1\n", false, 100);
        assert_eq!(pieces, [Piece::Other(b": ping\n".into())]);
    }
}

//! Reads Envoy's `x-forwarded-client-cert`, in its text and JSON forms.

use crate::base::crypto::Digest;
use crate::base::json::Json;

/// The `Hash` of each element in order, or None if the header is malformed.
pub fn hashes(header: &str) -> Option<Vec<Option<Digest>>> {
    if !header.starts_with('[') {
        return text_hashes(header);
    }
    let hash = |element: &Json<'_>| match element.get("hash") {
        Some(hash) => Digest::from_hex(hash.as_str()?).map(Some),
        None => element.is_object().then_some(None),
    };
    Json::parse(header.as_bytes()).ok()?.items().iter().map(hash).collect()
}

fn text_hashes(mut rest: &str) -> Option<Vec<Option<Digest>>> {
    let (mut elements, mut hash) = (Vec::new(), None);
    loop {
        let (key, after) = rest.trim_start().split_once('=')?;
        let (value, after) =
            split_value(after).filter(|_| key.bytes().all(|byte| byte.is_ascii_alphabetic()))?;
        if key.eq_ignore_ascii_case("hash") && hash.replace(Digest::from_hex(value)?).is_some() {
            return None;
        }
        let mut after = after.chars();
        match after.next() {
            Some(';') => {}
            Some(',') => elements.push(hash.take()),
            Some(_) => return None,
            None => break,
        }
        rest = after.as_str();
    }
    elements.push(hash);
    Some(elements)
}

/// A quoted value may hold commas, semicolons and escaped quotes, as a subject does.
fn split_value(text: &str) -> Option<(&str, &str)> {
    let Some(quoted) = text.strip_prefix('"') else {
        return text.split_at_checked(text.find([';', ',', '"']).unwrap_or(text.len()));
    };
    let mut characters = quoted.char_indices();
    loop {
        match characters.next()? {
            (end, '"') => return Some((quoted.get(..end)?, characters.as_str())),
            (_, '\\') => drop(characters.next()?),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(header: &str) -> Option<Vec<Option<u8>>> {
        let header = header.replace("#1", &"01".repeat(32)).replace("#2", &"02".repeat(32));
        Some(hashes(&header)?.into_iter().map(|hash| hash.map(|hash| hash.0[0])).collect())
    }

    #[test]
    fn only_a_real_hash_counts() {
        assert_eq!(
            read(r#"By=spiffe://a;Hash=#1;Subject="CN=x,O=A\, \"B\"\;Hash=#2";URI="#),
            Some(vec![Some(1)])
        );
        assert_eq!(read(r#"hash=#1,By=b;HASH=#2;Subject="""#), Some(vec![Some(1), Some(2)]));
        assert_eq!(read("By=a;URI=spiffe://b"), Some(vec![None]));
        assert_eq!(read(r##"[{"hash":"#1","uri":["a"]},{"by":[]}]"##), Some(vec![Some(1), None]));
    }

    #[test]
    fn a_malformed_header_gives_nothing() {
        for header in [
            "",
            "Hash=#1;Hash=#1",
            "Hash=0102",
            "Hash=#1,",
            r#"Hash=#1;Subject="open,Hash=#2"#,
            r#"Hash=#1;Subject="open,Hash=#2;Subject="CN=x""#,
            r#"Hash=#1;Subject="open,Hash=#2;Subject="";URI=a"#,
            r#"Hash=#1;URI=a"b"#,
            r##"[{"hash":"#1","hash":"#2"}]"##,
            "[1]",
        ] {
            assert_eq!(read(header), None, "{header}");
        }
    }
}

//! Refuses paths, queries and URIs that the gate and an upstream could read differently.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use crate::base::names::{excerpt, fold_case};
use crate::denial::{Denial, Reason};

pub fn check_path(path: &str) -> Result<(), Denial> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'/' | b'-' | b'_');
    let fault = if !path.starts_with('/') {
        Err("it does not start with `/`")
    } else if path.as_bytes().array_windows().any(|pair| pair == b"//") {
        Err("an empty segment")
    } else if path.bytes().all(plain) {
        Ok(())
    } else if !path.bytes().all(|byte| byte.is_ascii_graphic() && !matches!(byte, b';' | b'#')) {
        Err("`;`, `#`, a space or a character that is not ASCII")
    } else {
        check_segments(path)
    };
    fault.map_err(|cause| Reason::PathAmbiguous.because(cause))
}

/// Reads a route from the config, such as `GET /healthz`.
pub fn parse_route(route: &str) -> Result<(String, String), String> {
    match route.split_whitespace().collect::<Vec<_>>()[..] {
        [method, path]
            if method.bytes().all(|byte| byte.is_ascii_alphabetic())
                && !path.contains(['?', '*']) =>
        {
            check_path(path).map_err(|denial| format!("`{route}`: {denial}"))?;
            Ok((method.to_ascii_uppercase(), path.to_owned()))
        }
        _ => Err(format!("`{route}` is not a method and an exact path, such as `GET /healthz`")),
    }
}

pub fn check_resource(uri: &str) -> Result<(), Denial> {
    let is_untidy = |text: &str| text.contains(char::is_control) || text.trim() != text;
    let fault = if uri.len() > MAX_URI_BYTES {
        Err("longer than 8 KiB")
    } else if is_untidy(uri) {
        Err("a control character or outer space")
    } else {
        check_segments(uri).and_then(|()| {
            (!decode(uri).is_some_and(|plain| is_untidy(&plain)))
                .ok_or("an encoded control character or outer space")
        })
    };
    fault.map_err(|cause| Reason::UriAmbiguous.because(cause))
}

fn check_segments(text: &str) -> Result<(), &'static str> {
    (!text.contains('\\')).ok_or("a backslash")?;
    for escape in text.split('%').skip(1) {
        match escaped_byte(escape).ok_or("a `%` that starts no escape")? {
            b'/' | b'\\' => return Err("an encoded slash"),
            b'%' if escape.get(2..).and_then(escaped_byte).is_some() => {
                return Err("double encoding");
            }
            byte if byte.is_ascii_control() => return Err("an encoded control character"),
            byte if byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_') => {
                return Err("an escape for a character that needs none");
            }
            _ => {}
        }
    }
    let decoded = decode(text).ok_or("escapes that are not UTF-8")?;
    // Servlet containers drop `;...` from a segment, and Windows drops its trailing spaces.
    let dots = |segment: &str| matches!(segment.trim(), "." | "..");
    (!decoded.split(['/', ';', '?', '#']).any(dots)).ok_or("a dot segment")
}

/// The pairs of a query, decoded as forms are.
pub fn query_pairs(query: &str) -> Result<Vec<(String, String)>, Denial> {
    let refuse = |cause| Reason::QueryAmbiguous.because(cause);
    let mut pairs = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        if pair.contains([';', '#']) || pair.split('%').skip(1).any(|e| escaped_byte(e).is_none()) {
            return Err(refuse("`;`, `#`, or a `%` that starts no escape"));
        }
        if pairs.len() == MAX_QUERY_PAIRS {
            return Err(refuse("more than 1000 parameters"));
        }
        let form_decode = |text: &str| decode(&text.replace('+', " ")).map(Cow::into_owned);
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let (key, value) = form_decode(key)
            .zip(form_decode(value))
            .ok_or_else(|| refuse("escapes that are not UTF-8"))?;
        if key.trim() != key || key.contains(char::is_control) {
            return Err(refuse("a name with a control character or outer space"));
        }
        match &*fold_case(&key) {
            "access_token" => {
                return Err(Reason::CredentialsAmbiguous.because("a token in the query"));
            }
            "_method"
            | ".method"
            | "_httpmethod"
            | "$httpmethod"
            | "x-http-method"
            | "x-http-method-override"
            | "x-method-override" => {
                return Err(Reason::MethodOverride.because(excerpt(&key)));
            }
            _ => pairs.push((key, value)),
        }
    }
    Ok(pairs)
}

pub fn decode(text: &str) -> Option<Cow<'_, str>> {
    percent_decode_str(text).decode_utf8().ok()
}

fn escaped_byte(after_percent: &str) -> Option<u8> {
    let digits = after_percent.get(..2).filter(|digits| !digits.starts_with('+'))?;
    u8::from_str_radix(digits, 16).ok()
}

const MAX_URI_BYTES: usize = 8192;
/// PHP and Express silently drop the parameters past this many.
const MAX_QUERY_PAIRS: usize = 1000;

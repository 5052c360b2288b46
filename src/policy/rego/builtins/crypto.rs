//! Digests and HMAC, as lowercase hex.

use aws_lc_rs::{constant_time, digest, hmac};
use regorus::Value;

use super::{Builtin, as_strings, builtin};
use crate::base::crypto::hex;

pub const BUILTINS: &[Builtin] = &[
    builtin("crypto.sha1", 1, |arguments| hash(arguments, &digest::SHA1_FOR_LEGACY_USE_ONLY)),
    builtin("crypto.sha256", 1, |arguments| hash(arguments, &digest::SHA256)),
    builtin("crypto.hmac.sha1", 2, |arguments| {
        sign(arguments, hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY)
    }),
    builtin("crypto.hmac.sha256", 2, |arguments| sign(arguments, hmac::HMAC_SHA256)),
    builtin("crypto.hmac.sha512", 2, |arguments| sign(arguments, hmac::HMAC_SHA512)),
    builtin("crypto.hmac.equal", 2, |arguments| {
        let [left, right] = as_strings(arguments)?.map(str::as_bytes);
        Some(constant_time::verify_slices_are_equal(left, right).is_ok().into())
    }),
];

fn hash(arguments: &[Value], algorithm: &'static digest::Algorithm) -> Option<Value> {
    let [message] = as_strings(arguments)?;
    Some(hex(digest::digest(algorithm, message.as_bytes()).as_ref().iter().copied()).into())
}

fn sign(arguments: &[Value], algorithm: hmac::Algorithm) -> Option<Value> {
    let [message, key] = as_strings(arguments)?.map(str::as_bytes);
    Some(hex(hmac::sign(&hmac::Key::new(algorithm, key), message).as_ref().iter().copied()).into())
}

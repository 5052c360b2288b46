//! Sealed cookies. They are the only state of a sign-in, so any replica can take its next step.

use cookie::time::Duration;
use cookie::{Cookie, SameSite};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::crypto::{SingleUseKey, base64url, from_base64url, random};
use crate::call::Request;
use crate::config::Portal;
use crate::denial::{Denial, Reason};
use crate::gate::Gate;

pub struct Jar<'a> {
    gate: &'a Gate,
    portal: &'a Portal,
    /// The portal's own, by their names without the prefix.
    received: Vec<(String, String)>,
    /// Values of `Set-Cookie`.
    pub changes: Vec<String>,
}

impl<'a> Jar<'a> {
    pub fn new(gate: &'a Gate, portal: &'a Portal, request: &Request<'_>) -> Self {
        let lines = request.headers.all().iter().filter(|(name, _)| *name == "cookie");
        let cookies =
            lines.flat_map(|(_, line)| Cookie::split_parse(String::from_utf8_lossy(line)));
        let own = cookies.flatten().filter_map(|cookie| {
            let name = cookie.name().strip_prefix(name_prefix(portal))?;
            Some((name.to_owned(), cookie.value().to_owned()))
        });
        Self { gate, portal, received: own.collect(), changes: Vec::new() }
    }

    /// None if it is missing, altered or too old.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let piece = |index: usize| {
            let wanted = format!("{name}.{index}");
            self.received.iter().find(|(own, _)| *own == wanted).map(|(_, value)| value.as_str())
        };
        let (count, first) = piece(0)?.split_once('.')?;
        let rest: Option<String> =
            (1..count.parse::<usize>().ok()?.min(MAX_PIECES)).map(piece).collect();
        let sealed = [first, &rest?].concat();
        let (salt, ciphertext) = sealed.split_at_checked(ENCODED_SALT_BYTES)?;
        let plain = self.key(name, &from_base64url(salt)?).decrypt(ciphertext, &self.portal.url)?;
        let (until, value): (i64, T) = serde_json::from_slice(&plain).ok()?;
        (self.gate.now().unix() < until).then_some(value)
    }

    /// A browser keeps 4 KiB in a cookie, so a larger value is cut into several.
    pub fn put(&mut self, name: &str, value: &impl Serialize, seconds: i64) -> Result<(), Denial> {
        let sealed = self.seal(name, value, seconds).ok_or(Reason::InternalError)?;
        let pieces: Vec<_> =
            sealed.as_bytes().chunks(PIECE_BYTES).map(String::from_utf8_lossy).collect();
        (pieces.len() <= MAX_PIECES).ok_or_else(|| {
            Reason::SignInFailed.because("the token is too large for cookies; about 21 KiB fit")
        })?;
        self.remove_pieces(name, pieces.len());
        for (index, piece) in pieces.iter().enumerate() {
            let count = if index == 0 { format!("{}.", pieces.len()) } else { String::new() };
            self.set(&format!("{name}.{index}"), count + piece, seconds);
        }
        Ok(())
    }

    pub fn remove(&mut self, name: &str) {
        self.remove_pieces(name, 0);
    }

    /// The names that start so, the oldest first.
    pub fn names(&self, start: &str) -> Vec<String> {
        let names = self.received.iter().filter_map(|(name, _)| name.strip_suffix(".0"));
        names.filter(|name| name.starts_with(start)).map(str::to_owned).collect()
    }

    fn remove_pieces(&mut self, name: &str, from: usize) {
        for piece in (from..MAX_PIECES).map(|index| format!("{name}.{index}")) {
            if self.received.iter().any(|(own, _)| *own == piece) {
                self.set(&piece, String::new(), 0);
            }
        }
    }

    fn set(&mut self, name: &str, value: String, seconds: i64) {
        let cookie = Cookie::build(([name_prefix(self.portal), name].concat(), value))
            .path(if self.portal.prefix.is_empty() { "/" } else { &self.portal.prefix })
            .secure(self.portal.url.starts_with("https:"))
            .http_only(true)
            // The link comes from a chat or a mail, and the issuer leads back, from other sites.
            .same_site(SameSite::Lax)
            .max_age(Duration::seconds(seconds));
        self.changes.push(cookie.build().to_string());
    }

    fn seal(&self, name: &str, value: &impl Serialize, seconds: i64) -> Option<String> {
        let bytes = serde_json::to_vec(&(self.gate.now().unix() + seconds, value)).ok()?;
        let salt = random::<SALT_BYTES>();
        Some(base64url(salt) + &self.key(name, &salt).encrypt(&bytes, &self.portal.url)?)
    }

    /// Strangers can have cookies sealed without end, so each gets a key of its own.
    fn key(&self, name: &str, salt: &[u8]) -> SingleUseKey {
        SingleUseKey(self.gate.store().mac("portal-cookie", &[salt, name.as_bytes()].concat()))
    }
}

/// No other host can set a `__Host-` cookie, but every path of this host would be sent it.
fn name_prefix(portal: &Portal) -> &'static str {
    match (portal.url.starts_with("https:"), portal.prefix.is_empty()) {
        (true, true) => "__Host-toolgate-",
        (true, false) => "__Secure-toolgate-",
        (false, _) => "toolgate-",
    }
}

const SALT_BYTES: usize = 24;
const ENCODED_SALT_BYTES: usize = SALT_BYTES / 3 * 4;
const PIECE_BYTES: usize = 3800;
const MAX_PIECES: usize = 8;

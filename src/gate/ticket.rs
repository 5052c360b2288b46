//! Encodes an [`Exchange`] as text that Envoy carries from ext_authz to ext_proc, on any replica.
//!
//! The format is `MAC.HEADER`, a line feed, and the token's claims. Claims without the token's
//! signature are no credential. An opaque token is one, so it is encrypted.

use std::borrow::Cow;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use serde::{Deserialize, Serialize};

use super::reauthorize::SavedRequest;
use super::{Exchange, Gate};
use crate::audit::{DecisionId, Ending};
use crate::base::clock::Time;
use crate::base::crypto::SingleUseKey;
use crate::denial::{Denial, Reason};
use crate::identity::{KeyMark, Unverified};

const MAC_PURPOSE: &str = "ticket";
const ENCRYPTION_PURPOSE: &str = "ticket-token";
/// A base64url digest and a dot.
const MAC_PREFIX_BYTES: usize = 44;

#[derive(Serialize, Deserialize)]
struct Header<'a> {
    id: Cow<'a, str>,
    server: Cow<'a, str>,
    began: Time,
    may_list: bool,
    #[serde(default)]
    http_method: Cow<'a, str>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_subscription: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    rpc_id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    consent: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<KeyMark>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encrypted_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<Arc<SavedRequest>>,
}

impl Gate {
    pub fn ticket(&self, exchange: &Exchange) -> String {
        let token = &exchange.token;
        let encrypt =
            |text: &str| self.derive_token_key(exchange.id.as_str()).encrypt(text.as_bytes(), "");
        let header = Header {
            id: exchange.id.as_str().into(),
            server: exchange.server.url.as_str().into(),
            began: exchange.began,
            may_list: exchange.may_list,
            http_method: exchange.http_method.as_str().into(),
            is_subscription: exchange.is_subscription,
            rpc_id: exchange.rpc_id.as_deref().map(Cow::from),
            session: exchange.session.as_deref().map(Cow::from),
            consent: exchange.consent.as_deref().map(Cow::from),
            key: token.verified_by(),
            encrypted_token: token.opaque_text().and_then(encrypt),
            request: exchange.saved_request.clone(),
        };
        let mut ticket = Vec::with_capacity(512 + token.payload().len());
        ticket.resize(MAC_PREFIX_BYTES, b'.');
        serde_json::to_writer(&mut ticket, &header).unwrap_or_default();
        ticket.push(b'\n');
        ticket.extend_from_slice(token.payload());
        if let Some(([mac @ .., _], text)) = ticket.split_first_chunk_mut::<MAC_PREFIX_BYTES>() {
            self.store.persistent_mac(MAC_PURPOSE, text).encode(mac);
        }
        String::from_utf8(ticket).unwrap_or_default()
    }

    /// Like [`Gate::decode_ticket`], and records the outcome of a call whose caller is now denied.
    pub fn redeem(&self, ticket: &str) -> Result<Exchange, Denial> {
        let (header, claims) = self.verify_ticket(ticket)?;
        let (id, began) = (DecisionId::read(&header.id), header.began);
        self.build_exchange(header, claims).inspect_err(|denial| {
            let ending = Ending { failure: Some(denial.reason.code()), ..Ending::default() };
            let now = self.now();
            id.inspect(|&id| self.audit.record_outcome(now, id, ending, now.since(began)));
        })
    }

    /// Accepts only what [`Gate::ticket`] made, so that nobody else can write outcomes or claim ids.
    pub(super) fn decode_ticket(&self, ticket: &str) -> Result<Exchange, Denial> {
        let (header, claims) = self.verify_ticket(ticket)?;
        self.build_exchange(header, claims)
    }

    fn verify_ticket<'a>(&self, ticket: &'a str) -> Result<(Header<'a>, &'a str), Denial> {
        let parse = || {
            let (mac, text) = ticket.split_once('.')?;
            let expected = self.store.persistent_mac(MAC_PURPOSE, text.as_bytes()).to_string();
            verify_slices_are_equal(mac.as_bytes(), expected.as_bytes()).ok()?;
            let (header, claims) = text.split_once('\n')?;
            Some((serde_json::from_str(header).ok()?, claims))
        };
        parse().ok_or_else(build_foreign_ticket_denial)
    }

    /// Fails if the caller was revoked, or the config changed, since the call was allowed.
    fn build_exchange(&self, header: Header<'_>, claims: &str) -> Result<Exchange, Denial> {
        let snapshot = self.snapshot();
        let server = snapshot.servers.named(&header.server).map_err(|_| Reason::ServerUnknown)?;
        let opaque_text = header.encrypted_token.and_then(|encrypted| {
            String::from_utf8(self.derive_token_key(&header.id).decrypt(&encrypted, "")?).ok()
        });
        let token = Unverified::Recalled {
            claims: claims.as_bytes(),
            key: header.key,
            opaque_text: opaque_text.as_deref(),
        };
        let caller = snapshot.identity.suppose(token, server, header.began)?;
        Ok(Exchange {
            id: DecisionId::read(&header.id).ok_or_else(build_foreign_ticket_denial)?,
            server: Arc::clone(server),
            token: Arc::clone(caller.token()),
            began: header.began,
            http_method: header.http_method.parse().unwrap_or_default(),
            is_subscription: header.is_subscription,
            rpc_id: header.rpc_id.map(Cow::into_owned),
            session: header.session.map(Cow::into_owned),
            may_list: header.may_list,
            consent: header.consent.map(Cow::into_owned),
            saved_request: header.request,
        })
    }

    /// Each decision has one token, so the key encrypts one plaintext.
    fn derive_token_key(&self, decision_id: &str) -> SingleUseKey {
        SingleUseKey(self.store.persistent_mac(ENCRYPTION_PURPOSE, decision_id.as_bytes()))
    }
}

fn build_foreign_ticket_denial() -> Denial {
    Reason::AnswerWithheld.because("the call was checked by an instance with another store")
}

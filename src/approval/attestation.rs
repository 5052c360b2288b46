//! Attestations: a yes for one call, signed by a system that the operator trusts.

use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Approval, Exact, Given, Need};
use crate::base::clock::{SKEW, Time};
use crate::base::crypto::Digest;
use crate::base::files::Files;
use crate::base::json::Json;
use crate::base::names::{Pattern, excerpt, plain_uri};
use crate::base::problems::{Located, Problems};
use crate::catalog::{ApprovalKind, Tool};
use crate::denial::{Denial, Reason};
use crate::identity::jws::{self, Algorithm, Jws};
use crate::identity::{Issuers, KeyPlace, KeySource, claims};
use crate::store::{AttestationUse, Store};

/// A system, such as one for change management, whose signed yes is believed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AttesterConfig {
    /// The exact `iss` of its attestations.
    issuer: Located<String>,
    /// A file with its key set. With neither this nor `jwks_uri`, keys are found by discovery.
    jwks_file: Option<Located<PathBuf>>,
    jwks_uri: Option<Located<String>>,
    /// The roots to trust when fetching keys, in place of the system's.
    ca_file: Option<Located<PathBuf>>,
    /// Lets keys come over plain HTTP from another host, for a mesh that adds mTLS.
    #[serde(default)]
    allow_http: bool,
    /// What it may approve. `*` matches within one segment.
    tools: Vec<Located<String>>,
}

pub struct Attesters {
    all: Vec<Attester>,
    /// With several issuers, a subject means nothing without its own.
    needs_subject_issuer: bool,
}

struct Attester {
    name: String,
    keys: Arc<KeySource>,
    tools: Vec<Pattern>,
}

impl Attesters {
    /// `previous` lends the keys that it has already fetched.
    pub fn build(
        configs: &[AttesterConfig],
        issuers: &Issuers,
        previous: Option<&Self>,
        files: &mut Files,
        problems: &mut Problems,
    ) -> Self {
        let mut attesters = Self { all: Vec::new(), needs_subject_issuer: issuers.all().len() > 1 };
        for AttesterConfig { issuer, jwks_file, jwks_uri, ca_file, allow_http, tools } in configs {
            if attesters.named(issuer).is_some() {
                problems.error(issuer, format!("`{issuer}` is listed twice; merge the entries"));
            }
            for entry in tools.iter().filter(|entry| entry.value == "*") {
                problems.warn(entry, "`*` stays within one segment, so it covers only core tools; `*:*:*` covers the rest");
            }
            let place = KeyPlace {
                issuer,
                file: jwks_file.as_ref(),
                uri: jwks_uri.as_ref(),
                ca_file: ca_file.as_ref(),
                allow_http: *allow_http,
                refresh: None,
                max_stale: None,
            };
            let earlier = previous.and_then(|previous| Some(&previous.named(issuer)?.keys));
            attesters.all.push(Attester {
                name: issuer.value.clone(),
                keys: place.source(earlier, files, problems),
                tools: tools.iter().map(|entry| Pattern::new(entry)).collect(),
            });
        }
        attesters
    }

    pub fn keys(&self) -> impl Iterator<Item = &Arc<KeySource>> {
        self.all.iter().map(|attester| &attester.keys)
    }

    pub fn cover(&self, uses: &[(&Tool, Option<&str>)]) -> bool {
        self.all.iter().any(|attester| attester.covers(uses))
    }

    /// Spends the attestation, but only once all else about it holds.
    pub async fn redeem(
        &self,
        text: &str,
        (need, call): (&Need, &Exact<'_>),
        store: &Store,
        now: Time,
    ) -> Result<Approval, Denial> {
        let jws = Jws::split(text).map_err(invalid)?;
        let header = jws.read_header().map_err(invalid)?;
        let is_typed = header.str_at("typ").is_some_and(|typ| jws::is_type(typ, ATTESTATION_TYPE));
        is_typed.ok_or(invalid("its `typ` must be `attestation+jwt`"))?;
        let algorithm = header.str_at("alg").and_then(Algorithm::named);
        let algorithm = algorithm.ok_or(invalid("its `alg` is not accepted"))?;
        let claims = jws::object(&jws.payload)
            .ok_or(invalid("its claims are not a JSON object with distinct keys"))?;
        let name = claims.str_at("iss").unwrap_or_default();
        let attester = self.named(name).ok_or_else(|| {
            Reason::AttesterUntrusted.because(format!("`{}` is not an attester", excerpt(name)))
        })?;
        attester.keys.verify(&jws, header.str_at("kid"), algorithm, now).await.map_err(
            |denial| match denial.reason {
                Reason::KeysUnavailable => denial,
                _ => invalid("it is not signed by a key of its attester"),
            },
        )?;

        Reason::AttesterUntrusted.unless(attester.covers(&call.uses))?;
        need.takes_attestation
            .ok_or(Reason::AttesterUntrusted.because("this tool takes a person's consent only"))?;
        let (issued_at, expires) = lifetime(&claims, now)?;
        self.check_call(&claims, call)?;
        let approver = claims.str_at("approver").filter(|name| !name.trim().is_empty());
        let is_caller =
            |name: &str| name == call.token.subject || Some(name) == call.token.client.as_deref();
        Reason::AttestationUnapproved
            .unless(!need.names_approver || approver.is_some_and(|name| !is_caller(name)))?;

        let id = claims.str_at("jti").filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
        let id = id.ok_or(invalid("its `jti` must be a string of up to 256 bytes"))?;
        let used = AttestationUse { id: Digest::of_parts([name, id]), issued_at, expires };
        Reason::AttestationSpent.unless(store.spend_attestation(used, now).await?)?;
        Ok(Approval(Some(Given {
            kind: ApprovalKind::Attestation,
            id: format!("{name} {id}"),
            approver: approver.map(str::to_owned),
            is_spent: true,
        })))
    }

    fn check_call(&self, claims: &Json<'_>, call: &Exact<'_>) -> Result<(), Denial> {
        let Exact { token, server, .. } = *call;
        let mismatch =
            |claim| Reason::AttestationMismatch.because(format!("its `{claim}` differs"));
        let audiences = claims::Claim::at(&["/aud"]).all(claims).unwrap_or_default();
        audiences
            .iter()
            .any(|audience| server.is_named(audience))
            .ok_or_else(|| mismatch("aud"))?;
        let names_issuer = self.needs_subject_issuer || claims.get("sub_iss").is_some();
        let responses = call.input_responses.as_ref().map(|text| Digest::of(text.as_bytes()));
        let expected = [
            ("sub", Some(token.subject.clone())),
            ("sub_iss", names_issuer.then(|| token.issuer.name.clone())),
            ("client_id", token.client.clone()),
            ("tenant", token.tenant.clone()),
            ("tool", Some(call.name())),
            ("arguments_sha256", Some(call.arguments_digest.to_string())),
            ("input_responses_sha256", responses.map(|digest| digest.to_string())),
        ];
        expected.into_iter().try_for_each(|(claim, value)| {
            let given = claims.get(claim).filter(|given| **given != Json::Null);
            let spelled = |text| if claim == "tool" { plain_uri(text) } else { text };
            let given = given.map(|given| given.as_str().map(|text| spelled(text.into()).into()));
            (given == value.map(Some)).ok_or_else(|| mismatch(claim))
        })
    }

    fn named(&self, name: &str) -> Option<&Attester> {
        self.all.iter().find(|attester| attester.name == name)
    }
}

impl Attester {
    fn covers(&self, uses: &[(&Tool, Option<&str>)]) -> bool {
        uses.iter().all(|&(tool, uri)| self.tools.iter().any(|own| tool.is_covered_by(own, uri)))
    }
}

/// When it was issued and when it expires, if it holds now.
fn lifetime(claims: &Json<'_>, now: Time) -> Result<(i64, i64), Denial> {
    let time = |name| claims::time(claims, name).map_err(invalid);
    let (issued_at, expires) =
        time("iat")?.zip(time("exp")?).ok_or(invalid("it needs `iat` and `exp`"))?;
    (time("nbf")?.unwrap_or(issued_at).max(issued_at) <= now.unix() + SKEW)
        .ok_or(invalid("its `iat` or `nbf` is in the future"))?;
    (expires - issued_at <= MAX_ATTESTATION_LIFE)
        .ok_or(invalid("it lives for more than 5 minutes"))?;
    Reason::AttestationExpired.unless(now.unix() < expires)?;
    Ok((issued_at, expires))
}

fn invalid(cause: impl Into<std::borrow::Cow<'static, str>>) -> Denial {
    Reason::AttestationInvalid.because(cause)
}

pub const ATTESTATION_TYPE: &str = "attestation+jwt";
/// In seconds.
pub const MAX_ATTESTATION_LIFE: i64 = 300;
const MAX_ID_BYTES: usize = 256;

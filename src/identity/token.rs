//! A verified access token, with everything that depends on it alone worked out once.

mod type_check;

use std::iter::once;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use quick_cache::Weighter;

use super::attribution::{Attribution, NamedClient, get_actor};
use super::certificate::KnownCertificate;
use super::claims::{self, distinct};
use super::jws::{self, Algorithm, Jws};
use super::keys::KeyMark;
use super::proof::Signer;
use super::revocation::{Revoked, find_revoked};
use super::{
    AGENT_PERSONA, Agent, Agents, Audience, Binding, BindingRule, Issuer, Issuers, Standing,
    VERIFICATIONS,
};
use crate::base::clock::{SKEW, Time};
use crate::base::crypto::Digest;
use crate::base::http::is_same_url;
use crate::base::json::Json;
use crate::base::names::excerpt;
use crate::denial::{Denial, Reason};
use crate::store::Registry;

pub struct Token {
    pub digest: Digest,
    /// Changes with the claims, which for an opaque token can change while `digest` does not.
    pub claims_digest: Digest,
    /// Stands for issuer, subject, client and tenant: the same for all of one caller's tokens.
    pub holder: Digest,
    pub issuer: Arc<Issuer>,
    pub subject: String,
    /// The agent that it names as client or actor, otherwise its client.
    pub client: Option<String>,
    other_clients: Vec<NamedClient>,
    /// It names no client, and its issuer requires one.
    lacks_required_client: bool,
    /// A registered agent's own, else the token's, else the issuer's default.
    pub tenant: Option<String>,
    pub teams: Vec<String>,
    pub roles: Vec<String>,
    /// Includes the agents' persona for every agent.
    pub personas: Vec<String>,
    pub scopes: Vec<String>,
    pub subscriptions: Vec<String>,
    pub standing: Standing,
    /// The right to act comes from the registration alone, not from a person.
    pub acts_alone: bool,
    pub(super) proof_key: Option<Digest>,
    pub(super) certificate: Option<Digest>,
    /// Of the registry, when `standing` and `revoked` were worked out.
    pub registry_generation: u64,
    revoked: Option<Revoked>,
    registry: Arc<Registry>,
    id: Option<Box<str>>,
    vouched: Vouched,
    /// The text of an opaque token, which an open stream needs to introspect it again.
    opaque_text: Option<Box<str>>,
    pub(super) known_signer: OnceLock<Signer>,
    pub(super) known_certificate: KnownCertificate,
    tenant_contradicted: bool,
    audiences: Vec<String>,
    expires: i64,
    issued: Option<i64>,
    not_before: Option<i64>,
    payload: Box<[u8]>,
    claims: OnceLock<Json<'static>>,
}

impl Token {
    /// `verified_by` is the key that has verified this very text before.
    pub(super) async fn verify(
        jws: &Jws<'_>,
        (digest, verified_by): (Digest, Option<KeyMark>),
        issuers: &Issuers,
        agents: &Agents,
        now: Time,
    ) -> Result<Self, Denial> {
        let header = Header::read(jws)?;
        let claims = parse(&jws.payload)?;
        let issuer = issuer_of(&claims, issuers)?;
        let key = match verified_by {
            Some(key) if issuer.keys.still_vouches(key, now) => key,
            _ => {
                VERIFICATIONS.inc();
                issuer.keys.verify(jws, header.key_id.as_deref(), header.algorithm, now).await?
            }
        };
        let token = Self::from_claims(&claims, &jws.payload, digest, issuer, agents)?;
        token.check_type(&claims, header.declares_access, agents)?;
        Ok(Self { vouched: Vouched::ByKey(key), ..token })
    }

    pub(super) async fn introspect(
        (text, digest): (&str, Digest),
        (issuer, was_active): (&Arc<Issuer>, bool),
        agents: &Agents,
        now: Time,
    ) -> Result<Self, Denial> {
        let (Some(introspection), Ok(link)) = (&issuer.introspection, &issuer.link) else {
            return Err(Reason::InternalError.into());
        };
        VERIFICATIONS.inc();
        let payload = introspection.claims(link, (text, digest), was_active, now).await?;
        let claims = parse(payload.as_bytes())?;
        let token = Self::from_claims(&claims, payload.as_bytes(), digest, issuer, agents)?;
        token.check_type(&claims, claims.get("token_type").is_some(), agents)?;
        let believed = now.unix()..now.unix() + introspection.believed_for;
        let claims_digest = Digest::of(payload.as_bytes());
        Ok(Self {
            vouched: Vouched::During(believed),
            claims_digest,
            opaque_text: Some(text.into()),
            ..token
        })
    }

    /// The same token, as the config and the registry see it now.
    pub(super) fn reread(&self, issuers: &Issuers, agents: &Agents) -> Result<Self, Denial> {
        let claims = parse(&self.payload)?;
        let issuer = issuer_of(&claims, issuers)?;
        let token = Self::from_claims(&claims, &self.payload, self.digest, issuer, agents)?;
        Ok(Self {
            vouched: self.vouched.clone(),
            claims_digest: self.claims_digest,
            opaque_text: self.opaque_text.clone(),
            ..token
        })
    }

    /// Whether it may be taken from the cache.
    pub(super) fn is_vouched_for(&self, now: Time) -> bool {
        match &self.vouched {
            Vouched::ByKey(key) => self.issuer.keys.still_vouches(*key, now),
            Vouched::During(seconds) => seconds.contains(&now.unix()),
        }
    }

    /// The issuer's key that verified it.
    pub fn verified_by(&self) -> Option<KeyMark> {
        if let Vouched::ByKey(key) = self.vouched { Some(key) } else { None }
    }

    pub fn opaque_text(&self) -> Option<&str> {
        self.opaque_text.as_deref()
    }

    /// Makes every check but that of the signature, for a caller that is only supposed.
    pub(super) fn read(
        source: Unverified<'_>,
        issuers: &Issuers,
        agents: &Agents,
    ) -> Result<Self, Denial> {
        let (payload, declares_access, key, opaque_text) = match source {
            Unverified::Claims(payload) => (payload, true, None, None),
            Unverified::Recalled { claims, key, opaque_text } => (claims, true, key, opaque_text),
            Unverified::Token(jws) => {
                (&jws.payload[..], Header::read(jws)?.declares_access, None, None)
            }
        };
        let claims = parse(payload)?;
        let token = Self::from_claims(
            &claims,
            payload,
            Digest::of(payload),
            issuer_of(&claims, issuers)?,
            agents,
        )?;
        token.check_type(&claims, declares_access, agents)?;
        Ok(Self {
            vouched: key.map_or(token.vouched, Vouched::ByKey),
            opaque_text: opaque_text.map(Box::from),
            ..token
        })
    }

    fn from_claims(
        claims: &Json<'_>,
        payload: &[u8],
        digest: Digest,
        issuer: &Arc<Issuer>,
        agents: &Agents,
    ) -> Result<Self, Denial> {
        let (paths, registry_generation) = (&issuer.claims, agents.registry.generation());
        let time = |name| {
            claims::time(claims, name).map_err(|cause| Reason::TokenClaimInvalid.because(cause))
        };
        let expires = time("exp")?.ok_or_else(|| missing("exp"))?;
        let audiences = claims::Claim::at(&["/aud"]).all(claims)?;
        (!audiences.is_empty()).ok_or_else(|| missing("aud"))?;
        let subject =
            paths.subject.one(claims)?.ok_or_else(|| missing(&paths.subject.describe()))?;
        let (proof_key, certificate) = confirmation(claims)?;

        let roles = paths.roles.all(claims)?;
        let mut personas =
            distinct(roles.iter().filter_map(|role| issuer.personas.get(role).cloned()));
        if personas.is_empty() {
            personas.extend(issuer.default_persona.clone());
        }
        let has_agent_role = roles.iter().chain(&personas).any(|name| name == AGENT_PERSONA);
        let Attribution { client, standing, other_clients } =
            Attribution::from_claims(claims, has_agent_role, issuer, agents)?;
        if standing.is_agent() && !personas.iter().any(|persona| persona == AGENT_PERSONA) {
            personas.push(AGENT_PERSONA.to_owned());
        }
        let agent = standing.registration();
        let claimed_tenant = paths.tenant.one(claims)?;
        let tenant = agent
            .map(|agent| &agent.tenant)
            .or(claimed_tenant.as_ref())
            .or(issuer.default_tenant.as_ref());
        let words = |lists: Vec<String>| {
            distinct(lists.iter().flat_map(|list| list.split_ascii_whitespace()).map(str::to_owned))
        };

        let acts_alone =
            has_agent_role || agent.is_some_and(|agent| agent.subject.as_ref() == Some(&subject));
        let mut scopes = words(paths.scopes.all(claims)?);
        // An issuer may give a client more than the person who registered it could ask for.
        if let Some(held) = agent.and_then(|agent| agent.scopes.as_ref()).filter(|_| acts_alone) {
            scopes.retain(|scope| held.contains(scope));
        }
        let other_agents = other_clients.iter().filter_map(|other| other.standing.registration());
        let tenant_contradicted = (claimed_tenant.iter())
            .chain(other_agents.map(|agent| &agent.tenant))
            .any(|other| Some(other) != tenant);
        let names = [Some(&issuer.name), Some(&subject), client.as_ref(), tenant];
        let token = Self {
            digest,
            claims_digest: digest,
            holder: Digest::of_parts(names.map(|name| name.map_or("", String::as_str))),
            issuer: Arc::clone(issuer),
            acts_alone,
            tenant_contradicted,
            tenant: tenant.cloned(),
            subject,
            lacks_required_client: client.is_none()
                && !standing.is_agent()
                && agents.requires_client(issuer),
            client,
            other_clients,
            teams: paths.teams.all(claims)?,
            roles,
            personas,
            scopes,
            subscriptions: words(paths.subscriptions.all(claims)?),
            standing,
            proof_key,
            certificate,
            registry_generation,
            revoked: None,
            registry: Arc::clone(&agents.registry),
            // Entra ID calls it `uti`.
            id: claims.str_at("jti").or(claims.str_at("uti")).map(Box::from),
            vouched: Vouched::During(0..0),
            opaque_text: None,
            known_signer: OnceLock::new(),
            known_certificate: OnceLock::new(),
            audiences,
            expires,
            issued: time("iat")?,
            not_before: time("nbf")?,
            payload: payload.into(),
            claims: OnceLock::new(),
        };
        let in_own = || token.revoked_in(Some(token.tenant.as_deref()?));
        Ok(Self { revoked: token.revoked_in(None).or_else(in_own), ..token })
    }

    /// What of it is revoked in just this tenant, or with None in all.
    pub fn revoked_in(&self, tenant: Option<&str>) -> Option<Revoked> {
        let keys = [self.proof_key, self.certificate].into_iter().flatten();
        let keys: Vec<_> = keys.map(|key| key.to_string()).collect();
        let names = [
            (Revoked::Agent, self.client.as_deref()),
            (Revoked::Subject, Some(&*self.subject)),
            (Revoked::Token, self.id.as_deref()),
        ];
        let names = names.into_iter().filter_map(|(kind, name)| Some((kind, name?)));
        let names =
            names.chain(self.other_clients.iter().map(|other| (Revoked::Agent, &*other.id)));
        let names = names.chain(keys.iter().map(|key| (Revoked::Key, key.as_str())));
        find_revoked(&self.registry, names, &self.issuer.name, tenant)
    }

    /// The checks that depend on the time or the server.
    pub(super) fn check_use(&self, audience: Audience<'_>, now: Time) -> Result<(), Denial> {
        let now = now.unix();
        Reason::TokenExpired.unless(now < self.expires)?;
        Reason::TokenNotYetValid
            .unless(self.not_before.max(self.issued).is_none_or(|start| start <= now + SKEW))?;
        let fits = |own: &String| {
            is_same_url(own, audience.url)
                || (!audience.is_portal && self.issuer.audiences.contains(own))
        };
        self.audiences.iter().any(fits).ok_or_else(|| {
            Reason::TokenAudienceMismatch.because(format!("`aud` must hold `{}`", audience.url))
        })?;
        if self.standing.is_agent() {
            let lifetime = self.expires - self.issued.ok_or_else(|| missing("iat"))?;
            let limit = self.issuer.agent_token_ttl;
            if lifetime > limit {
                return Err(Reason::TokenLifetimeTooLong
                    .because(format!("{lifetime} s, and the limit is {limit} s")));
            }
        }
        let by_issuer = match self.issuer.binding {
            BindingRule::All => true,
            BindingRule::Agents => self.standing.is_agent(),
            BindingRule::Optional => false,
        };
        let by_agents = self.agents().map(|agent| agent.needs_binding.unwrap_or(by_issuer)).max();
        let needs_binding = by_agents.unwrap_or(by_issuer);
        Reason::TokenUnbound.unless(!needs_binding || self.binding() != Binding::Unbound)
    }

    pub(super) fn check_standing(&self) -> Result<(), Denial> {
        match self.revoked {
            Some(Revoked::Agent | Revoked::Subject) => return Err(Reason::CallerRevoked.into()),
            Some(kind) => {
                return Err(Reason::TokenRevoked.because(format!(
                    "by its {}",
                    if kind == Revoked::Key { "key" } else { "id" }
                )));
            }
            None => {}
        }
        if self.lacks_required_client {
            return Err(Reason::TokenClaimMissing.because(format!(
                "`{}`; for an issuer that names the client in another claim or in none, the \
                 operator must set `claims.client` or `require_client: false`",
                self.issuer.claims.client.describe()
            )));
        }
        if self.standings().any(|standing| matches!(standing, Standing::Removed)) {
            return Err(Reason::AgentRemoved.into());
        }
        let spoken_for = self.tenant.as_ref().is_none_or(|tenant| self.issuer.speaks_for(tenant));
        Reason::TenantMismatch.unless(spoken_for && !self.tenant_contradicted)
    }

    /// The registered agents that it names. The limits of each apply.
    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.standings().filter_map(Standing::registration)
    }

    /// Whether another party acts for the subject (RFC 8693).
    pub fn has_actor(&self) -> bool {
        get_actor(self.claims()).is_some()
    }

    pub fn names_unregistered_agent(&self) -> bool {
        self.standings().any(|standing| standing.is_agent() && standing.registration().is_none())
    }

    fn standings(&self) -> impl Iterator<Item = &Standing> {
        once(&self.standing).chain(self.other_clients.iter().map(|other| &other.standing))
    }

    pub fn binding(&self) -> Binding {
        match (self.proof_key, self.certificate) {
            (None, None) => Binding::Unbound,
            (Some(_), None) => Binding::Dpop,
            (None, Some(_)) => Binding::Mtls,
            (Some(_), Some(_)) => Binding::Both,
        }
    }

    pub fn expires(&self) -> Time {
        Time::from_unix(self.expires)
    }

    /// Its claims, as they were signed.
    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// All claims. They are parsed again only for a policy that reads them.
    pub fn claims(&self) -> &Json<'static> {
        self.claims
            .get_or_init(|| Json::parse(&self.payload).map_or(Json::Null, |claims| claims.owned()))
    }
}

/// Roughly the memory that a token takes, with its proofs' key or its certificate.
#[derive(Clone)]
pub(super) struct Footprint;

impl Weighter<Digest, Arc<Token>> for Footprint {
    fn weight(&self, _: &Digest, token: &Arc<Token>) -> u64 {
        let binding = if token.binding() == Binding::Unbound { 0 } else { 1200 };
        (size_of::<Token>()
            + 3 * token.payload.len()
            + token.opaque_text().map_or(0, str::len)
            + binding
            + 100) as u64
    }
}

/// What the belief in a token rests on.
#[derive(Clone)]
enum Vouched {
    /// A signature.
    ByKey(KeyMark),
    /// The issuer's word, for these seconds.
    During(Range<i64>),
}

#[derive(Clone, Copy)]
pub enum Unverified<'a> {
    Claims(&'a [u8]),
    /// The claims of a token that an earlier check took, and the key that verified it.
    Recalled {
        claims: &'a [u8],
        key: Option<KeyMark>,
        opaque_text: Option<&'a str>,
    },
    Token(&'a Jws<'a>),
}

struct Header {
    algorithm: Algorithm,
    key_id: Option<String>,
    /// Its `typ` says that it is an access token.
    declares_access: bool,
}

impl Header {
    fn read(jws: &Jws<'_>) -> Result<Self, Denial> {
        let header = jws.read_header().map_err(|cause| Reason::TokenMalformed.because(cause))?;
        let algorithm =
            header.str_at("alg").and_then(Algorithm::named).ok_or(Reason::TokenAlgorithmRefused)?;
        let typ = header.get("typ").map_or("jwt", |typ| typ.as_str().unwrap_or_default());
        let declares_access = jws::is_type(typ, "at+jwt");
        if !declares_access && !jws::is_type(typ, "jwt") {
            return Err(
                Reason::TokenTypeRefused.because(format!("its `typ` is `{}`", excerpt(typ)))
            );
        }
        Ok(Self { algorithm, key_id: header.str_at("kid").map(str::to_owned), declares_access })
    }
}

fn parse(payload: &[u8]) -> Result<Json<'_>, Denial> {
    jws::object(payload).ok_or_else(|| {
        Reason::TokenMalformed.because("its claims are not a JSON object with distinct keys")
    })
}

fn issuer_of<'i>(claims: &Json<'_>, issuers: &'i Issuers) -> Result<&'i Arc<Issuer>, Denial> {
    let name = claims.get("iss").ok_or_else(|| missing("iss"))?;
    let name =
        name.as_str().ok_or_else(|| Reason::TokenClaimInvalid.because("`iss` must be a string"))?;
    issuers
        .named(name)
        .ok_or_else(|| Reason::TokenIssuerUnknown.because(format!("`{}`", excerpt(name))))
}

/// The thumbprints of the proof key and the certificate that the token is bound to.
fn confirmation(claims: &Json<'_>) -> Result<(Option<Digest>, Option<Digest>), Denial> {
    let Some(cnf) = claims.get("cnf") else { return Ok((None, None)) };
    let invalid = || {
        Reason::TokenClaimInvalid
            .because("`cnf` must hold a `jkt` or `x5t#S256` thumbprint, and no other binding")
    };
    let thumbprint = |name| {
        cnf.get(name)
            .map(|value| value.as_str().and_then(Digest::from_base64url).ok_or_else(invalid))
            .transpose()
    };
    // A binding that we cannot check must not pass as none.
    let unchecked = ["jwk", "jwe", "jku", "tbh", "x5t"].iter().any(|name| cnf.get(name).is_some());
    match (thumbprint("jkt")?, thumbprint("x5t#S256")?) {
        (None, None) => Err(invalid()),
        _ if unchecked => Err(invalid()),
        bindings => Ok(bindings),
    }
}

fn missing(claim: &str) -> Denial {
    Reason::TokenClaimMissing.because(format!("`{claim}`"))
}

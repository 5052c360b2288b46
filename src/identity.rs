//! Step 1: who is calling, and do they hold what their token is bound to?

mod agent_index;
mod agents;
mod attribution;
mod certificate;
pub mod claims;
mod introspection;
mod issuer;
pub mod jws;
mod key_place;
mod key_source;
mod keys;
mod link;
mod proof;
mod registrar;
mod registration;
mod revocation;
pub mod signer;
mod token;
mod xfcc;

use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};

use prometheus::IntCounter;
use quick_cache::sync::Cache;

pub use self::agents::{
    Agent, AgentBinding, AgentConfig, Agents, AttestLevel, ReleasedAgent, Standing,
};
pub use self::certificate::XfccTrust;
pub use self::issuer::{BindingRule, Issuer, IssuerConfig, Issuers};
use self::jws::Jws;
pub use self::key_place::KeyPlace;
pub use self::key_source::KeySource;
pub use self::keys::KeyMark;
pub use self::link::Link;
use self::proof::{Expected, Proof};
pub use self::registrar::{Description, Registrar};
pub use self::registration::{Managed, Registered, Registration, State, Terms};
pub use self::revocation::{Revocation, Revoked, find_revoked};
use self::token::Footprint;
pub use self::token::{Token, Unverified};
use crate::base::clock::{SKEW, Time};
use crate::base::crypto::Digest;
use crate::base::memory_budget::MemoryLimit;
use crate::base::metrics;
use crate::base::values::words;
use crate::call::{Header, Request, Server};
use crate::denial::{Class, Denial, Reason};
use crate::store::{ProofUse, Spend, Store};

pub struct Identity {
    pub issuers: Issuers,
    pub agents: Agents,
    xfcc: XfccTrust,
    /// Verified tokens by their digest. Time, audience and bindings are checked on every use.
    tokens: Cache<Digest, Arc<Token>, Footprint>,
    /// Far more tokens fit here. One that has left `tokens` is read again, but not verified again.
    signatures: Cache<Digest, KeyMark>,
}

impl Identity {
    pub fn new(
        issuers: Issuers,
        agents: Agents,
        xfcc: XfccTrust,
        cache_mib: Option<NonZeroU32>,
        memory_limit: MemoryLimit,
    ) -> Self {
        let usual = TOKEN_CACHE_BYTES + AGENT_TOKEN_BYTES * agents.configured().count() as u64;
        let usual = usual.min(memory_limit.token_cache_bytes() as u64);
        LazyLock::force(&VERIFICATIONS);
        let bytes = cache_mib.map_or(usual, |mib| u64::from(mib.get()) << 20);
        let tokens = Cache::with_weighter((bytes / AGENT_TOKEN_BYTES) as usize, bytes, Footprint);
        Self { issuers, agents, xfcc, tokens, signatures: Cache::new(SIGNATURES_CACHED) }
    }

    pub async fn identify(
        &self,
        request: &Request<'_>,
        audience: Audience<'_>,
        store: &Store,
        now: Time,
    ) -> Result<Caller, Unidentified> {
        let (scheme, text) = credentials(request)?;
        let token = self.resolve_token(text, now).await?;
        let bound = async {
            token.check_use(audience, now)?;
            self.check_certificate(request, &token)?;
            store.check_current()?;
            let renew = check_proof(request, audience, scheme, &token, store, now).await?;
            token.check_standing().map(|()| renew)
        };
        match bound.await {
            Ok(renew_nonce) => Ok(Caller { token, nonce: renew_nonce.then(|| store.nonce(now)) }),
            Err(denial) => {
                let nonce = (denial.reason.class() == Class::NeedsNonce).then(|| store.nonce(now));
                Err(Unidentified { denial, token: Some(token), nonce })
            }
        }
    }

    /// Returns the token from the cache, or verifies it.
    async fn resolve_token(&self, text: &str, now: Time) -> Result<Arc<Token>, Denial> {
        let digest = Digest::of(text.as_bytes());
        match self.tokens.get(&digest) {
            Some(token) if token.is_vouched_for(now) => {
                match token.registry_generation == self.agents.registry.generation() {
                    true => Ok(token),
                    false => Ok(self.keep(token.reread(&self.issuers, &self.agents)?)),
                }
            }
            stale => Box::pin(self.verify((text, digest), stale.is_some(), now)).await,
        }
    }

    /// Whose token the request has, if that is known without a check. It proves nothing.
    pub fn recognize(&self, request: &Request<'_>) -> Option<Digest> {
        let (_, text) = credentials(request).ok()?;
        Some(self.tokens.peek(&Digest::of(text.as_bytes()))?.holder)
    }

    /// The caller that this token would make, had its signature and bindings held.
    pub fn suppose(
        &self,
        source: Unverified<'_>,
        server: &Server,
        now: Time,
    ) -> Result<Supposed, Denial> {
        let token = Token::read(source, &self.issuers, &self.agents)?;
        token.check_use(Audience::server(server, ""), now)?;
        token.check_standing()?;
        Ok(Supposed(Arc::new(token)))
    }

    async fn verify(
        &self,
        (text, digest): (&str, Digest),
        was_known: bool,
        now: Time,
    ) -> Result<Arc<Token>, Denial> {
        let jws = Jws::split(text).map_err(|cause| Reason::TokenMalformed.because(cause));
        // A JWT, even a broken one, is never shown to an issuer that may not be its own.
        let asked = self.issuers.of_opaque(text).filter(|_| !jws::looks_signed(text));
        let token = match asked {
            Some(issuer) => {
                Token::introspect((text, digest), (issuer, was_known), &self.agents, now).await?
            }
            None => {
                let known = self.signatures.get(&digest);
                let token =
                    Token::verify(&jws?, (digest, known), &self.issuers, &self.agents, now).await?;
                if let Some(key) = token.verified_by().filter(|&key| Some(key) != known) {
                    self.signatures.insert(digest, key);
                }
                token
            }
        };
        Ok(self.keep(token))
    }

    fn keep(&self, token: Token) -> Arc<Token> {
        let token = Arc::new(token);
        self.tokens.insert(token.digest, Arc::clone(&token));
        token
    }

    /// Returns a token that was accepted at `accepted_at` as the current config, registry and issuer
    /// see it. Its expiry is left to the caller.
    pub async fn revalidate(
        &self,
        token: &Arc<Token>,
        server: &Server,
        accepted_at: Time,
        now: Time,
    ) -> Result<Arc<Token>, Denial> {
        let issuer = self.issuers.named(&token.issuer.name);
        let is_current = issuer.is_some_and(|issuer| Arc::ptr_eq(issuer, &token.issuer))
            && token.registry_generation == self.agents.registry.generation();
        // An issuer reports an expired token as inactive, like a withdrawn one.
        let is_unexpired = now.unix() + SKEW < token.expires().unix();
        let token = match token.opaque_text().filter(|_| is_unexpired) {
            Some(text) => self.resolve_token(text, now).await?,
            None if is_current => Arc::clone(token),
            None => Arc::new(token.reread(&self.issuers, &self.agents)?),
        };
        token.check_use(Audience::server(server, ""), accepted_at)?;
        token.check_standing()?;
        if let Some(key) = token.verified_by() {
            token.issuer.keys.check_published(key, now).await?;
        }
        Ok(token)
    }

    fn check_certificate(&self, request: &Request<'_>, token: &Token) -> Result<(), Denial> {
        let Some(bound_to) = token.certificate else { return Ok(()) };
        Reason::CertificateMismatch
            .unless(self.xfcc.client_certificate(request, &token.known_certificate)? == bound_to)
    }
}

/// Returns whether the client should be given a newer nonce.
async fn check_proof(
    request: &Request<'_>,
    audience: Audience<'_>,
    scheme: Scheme,
    token: &Token,
    store: &Store,
    now: Time,
) -> Result<bool, Denial> {
    let key = match (scheme, token.proof_key) {
        (Scheme::Bearer, None) => return Ok(false),
        // RFC 9449 section 7.2: accepting this would let a stolen token skip its proof.
        (Scheme::Bearer, Some(_)) => return Err(Reason::TokenSentAsBearer.into()),
        (Scheme::Dpop, None) => return Err(Reason::TokenNotDpopBound.into()),
        (Scheme::Dpop, Some(key)) => key,
    };
    let text = match request.headers.one(Header::Dpop) {
        Ok(Some(text)) if !text.contains(',') => text,
        Ok(None) => return Err(Reason::ProofMissing.into()),
        Err(denial) if denial.reason == Reason::HeaderInvalid => {
            return Err(Reason::ProofMalformed.into());
        }
        Ok(Some(_)) | Err(_) => return Err(Reason::ProofRepeated.into()),
    };
    let url = [audience.url, audience.below].concat();
    let expected = Expected { method: request.method, url: &url, token: Some(token.digest), key };
    let proof = Proof::verify(text, &expected, &token.known_signer)?;
    Reason::NonceRequired.unless(proof.nonce.is_some() || !token.issuer.require_nonce)?;
    if !proof.is_in_force(now) {
        return Err(Reason::NonceRequired.because("the proof's own `nbf` or `exp` does not hold"));
    }

    let holder = (token.issuer.name.as_str(), token.client.as_deref(), token.subject.as_str());
    let used = ProofUse {
        key,
        id: &proof.id,
        issued_at: proof.issued_at,
        nonce: proof.nonce.as_deref(),
        holder,
    };
    match store.spend_proof(&used, now).await? {
        Spend::Fresh { renew_nonce } => Ok(renew_nonce),
        Spend::Replayed => Err(Reason::ProofReplayed.into()),
        Spend::NeedsNonce if proof.nonce.is_none() && proof.issued_at > now.unix() + SKEW => {
            Err(Reason::NonceRequired.because("the proof's `iat` is in the future"))
        }
        Spend::NeedsNonce => Err(Reason::NonceRequired.into()),
        Spend::Full => Err(Reason::ProofLedgerFull.into()),
        Spend::OverShare => Err(Reason::ProofShareExceeded.into()),
    }
}

fn credentials<'a>(request: &Request<'a>) -> Result<(Scheme, &'a str), Denial> {
    let value =
        request.headers.one(Header::Authorization).map_err(|denial| match denial.reason {
            Reason::HeaderRepeated => Reason::CredentialsAmbiguous,
            _ => Reason::TokenMalformed,
        })?;
    let value = value.ok_or(Reason::TokenMissing)?;
    // Envoy joins repeated headers with a comma, which no token holds.
    Reason::CredentialsAmbiguous.unless(memchr::memchr(b',', value.as_bytes()).is_none())?;
    match Scheme::split(value) {
        Some((scheme, token)) => Ok((scheme, token)),
        None => Err(Reason::TokenMissing.because("the scheme must be `Bearer` or `DPoP`")),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Bearer,
    Dpop,
}

impl Scheme {
    /// The scheme that the client used, on which a challenge puts its error.
    pub fn of(request: &Request<'_>) -> Option<Self> {
        Some(Self::split(request.headers.one(Header::Authorization).ok()??)?.0)
    }

    fn split(authorization: &str) -> Option<(Self, &str)> {
        let (name, token) = authorization.split_once(' ')?;
        let known = [("bearer", Self::Bearer), ("dpop", Self::Dpop)];
        let (_, scheme) = known.into_iter().find(|(known, _)| name.eq_ignore_ascii_case(known))?;
        Some((scheme, token.trim_ascii_start()))
    }
}

/// Where a token is being used.
#[derive(Clone, Copy)]
pub struct Audience<'a> {
    pub url: &'a str,
    /// The request's path below that URL.
    pub below: &'a str,
    /// The portal takes no audience but its own URL.
    pub is_portal: bool,
}

impl<'a> Audience<'a> {
    pub fn server(server: &'a Server, below: &'a str) -> Self {
        Self { url: &server.url, below, is_portal: false }
    }
}

/// Evidence that a token and each of its bindings held for this request.
pub struct Caller {
    token: Arc<Token>,
    nonce: Option<String>,
}

impl Caller {
    pub fn token(&self) -> &Arc<Token> {
        &self.token
    }

    /// A newer nonce, to send with the answer.
    pub fn nonce(&self) -> Option<&str> {
        self.nonce.as_deref()
    }
}

/// A caller described by an operator. It can be judged, but never permitted.
pub struct Supposed(Arc<Token>);

impl Supposed {
    pub fn token(&self) -> &Arc<Token> {
        &self.0
    }
}

pub struct Unidentified {
    pub denial: Denial,
    /// A genuine token that its sender could not use, as when it was stolen.
    pub token: Option<Arc<Token>>,
    pub nonce: Option<String>,
}

impl From<Denial> for Unidentified {
    fn from(denial: Denial) -> Self {
        Self { denial, token: None, nonce: None }
    }
}

words! {
    /// What a token is bound to.
    Binding {
        Unbound = "none",
        Dpop = "dpop",
        Mtls = "mtls",
        Both = "dpop+mtls",
    }
}

static VERIFICATIONS: LazyLock<IntCounter> = LazyLock::new(|| {
    metrics::counter("toolgate_token_cache_misses_total", "Tokens that had to be verified in full.")
});

pub const AGENT_PERSONA: &str = "stoa.agent";
const SIGNATURES_CACHED: usize = 110_000;
const TOKEN_CACHE_BYTES: u64 = 8 << 20;
const AGENT_TOKEN_BYTES: u64 = 4 << 10;

//! Why a call was refused, and the one mapping to status, challenge and reason code.

mod policy_details;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

pub use self::policy_details::{DenialBody, HttpChanges, PolicyDetails};

use crate::base::memory_budget::BudgetExhausted;

/// A refusal. The detail is for the caller, so it holds no secret and nothing about other tenants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    pub reason: Reason,
    pub detail: Option<Cow<'static, str>>,
    /// Set if the policy denied the call.
    pub policy: Option<Arc<PolicyDetails>>,
}

impl From<Reason> for Denial {
    fn from(reason: Reason) -> Self {
        Self { reason, detail: None, policy: None }
    }
}

impl From<BudgetExhausted> for Denial {
    fn from(error: BudgetExhausted) -> Self {
        Reason::Overloaded.because(error.to_string())
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.reason.advice())?;
        self.detail.iter().try_for_each(|detail| write!(formatter, " ({detail})"))
    }
}

/// The family of a reason, which decides its HTTP status and challenge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    NoCredentials,
    BadToken,
    BadProof,
    NeedsNonce,
    BadCredentials,
    NeedsScope,
    Forbidden,
    Malformed,
    TooLarge,
    Unsupported,
    Unavailable,
    SlowClient,
    BadGateway,
    GatewayTimeout,
    NotFound,
    Conflict,
}

impl Class {
    pub const fn status(self) -> u16 {
        match self {
            Self::NoCredentials | Self::BadToken | Self::BadProof | Self::NeedsNonce => 401,
            Self::NeedsScope | Self::Forbidden => 403,
            Self::BadCredentials | Self::Malformed => 400,
            Self::TooLarge => 413,
            Self::Unsupported => 415,
            Self::Unavailable => 503,
            Self::SlowClient => 408,
            Self::BadGateway => 502,
            Self::GatewayTimeout => 504,
            Self::NotFound => 404,
            Self::Conflict => 409,
        }
    }

    /// The `error` of the challenge, by RFC 6750 section 3.1 and RFC 9449 sections 7.1 and 9.
    pub const fn oauth_error(self) -> Option<&'static str> {
        match self {
            Self::BadToken => Some("invalid_token"),
            Self::BadProof => Some("invalid_dpop_proof"),
            Self::NeedsNonce => Some("use_dpop_nonce"),
            Self::BadCredentials => Some("invalid_request"),
            Self::NeedsScope => Some("insufficient_scope"),
            Self::NoCredentials
            | Self::Forbidden
            | Self::Malformed
            | Self::TooLarge
            | Self::Unsupported
            | Self::Unavailable
            | Self::SlowClient
            | Self::BadGateway
            | Self::GatewayTimeout
            | Self::NotFound
            | Self::Conflict => None,
        }
    }

    pub const fn challenges(self) -> bool {
        matches!(self, Self::NoCredentials) || self.oauth_error().is_some()
    }
}

macro_rules! reasons {
    ($($variant:ident = $code:literal, $class:ident, $advice:literal;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Reason {
            $($variant,)+
        }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            /// The stable code in `x-toolgate-reason`, metrics and the audit log.
            pub const fn code(self) -> &'static str {
                match self { $(Self::$variant => $code,)+ }
            }

            pub const fn class(self) -> Class {
                match self { $(Self::$variant => Class::$class,)+ }
            }

            /// What went wrong and what to do about it.
            pub const fn advice(self) -> &'static str {
                match self { $(Self::$variant => $advice,)+ }
            }
        }
    };
}

impl Reason {
    pub fn because(self, detail: impl Into<Cow<'static, str>>) -> Denial {
        Denial { reason: self, detail: Some(detail.into()), policy: None }
    }

    /// Refuses for this reason unless `holds`.
    pub fn unless(self, holds: bool) -> Result<(), Denial> {
        holds.ok_or_else(|| self.into())
    }

    /// The JSON-RPC error code. Our own lie outside the range that JSON-RPC and MCP reserve.
    pub const fn rpc_code(self) -> i32 {
        match self {
            Self::JsonInvalid => -32700,
            Self::JsonAmbiguous | Self::BatchUnsupported | Self::MessageInvalid => -32600,
            Self::MethodUnknown => -32601,
            Self::ParamsInvalid | Self::ArgumentAmbiguous | Self::ArgumentMistyped => -32602,
            Self::HeaderMismatch => -32020,
            Self::VersionUnsupported => -32022,
            _ => -31000 - self.class().status() as i32,
        }
    }
}

reasons! {
    CheckInvalid = "check_invalid", Malformed, "Envoy's check describes no readable HTTP request; call toolgate from an HTTP ext_authz filter";
    CheckMissing = "check_missing", Forbidden, "the request reached ext_proc without a decision from toolgate's ext_authz filter; the operator must place that filter first, and forward its metadata to ext_proc";
    ResponseFilterMissing = "response_filter_missing", Unavailable, "Envoy does not send responses to toolgate, so a list cannot be filtered and a stream cannot be ended; the operator must add the ext_proc filter, or set `inspect_responses: false`";
    ServerUnknown = "server_unknown", Forbidden, "no guarded server has this host and path; call a server's URL as configured";
    ServerNotPinned = "server_not_pinned", Forbidden, "the gate cannot tell which server this request reaches; the operator must pin one or set `routing: host`";
    PathAmbiguous = "path_ambiguous", Malformed, "servers read this path in different ways; send it in normal form";
    QueryAmbiguous = "query_ambiguous", Malformed, "servers read this query in different ways; send it in normal form";
    MethodOverride = "method_override", Malformed, "overriding the method or the URL is refused; send the real one";
    UpgradeRefused = "upgrade_refused", Malformed, "an upgraded connection cannot be checked; send plain requests";
    HeaderRepeated = "header_repeated", Malformed, "a header that takes one value has several; send it once";
    HeaderInvalid = "header_invalid", Malformed, "a header holds a value that it cannot have; correct it";
    FramingAmbiguous = "framing_ambiguous", Malformed, "servers would disagree on where this request ends or whom it is for; send one `Host`, and one of `Content-Length` and `Transfer-Encoding: chunked`";
    RequestTimeout = "request_timeout", SlowClient, "the request did not arrive in time; send it without pausing";
    HttpMethodRefused = "http_method_refused", Forbidden, "MCP uses POST, GET and DELETE only";

    TokenMissing = "token_missing", NoCredentials, "no access token was sent; get one from the authorization server and send it in `Authorization`";
    CredentialsAmbiguous = "credentials_ambiguous", BadCredentials, "more than one credential was sent; send one token, in `Authorization` only";
    TokenMalformed = "token_malformed", BadToken, "the access token is not a signed JWT; ask the issuer for a JWT access token";
    TokenAlgorithmRefused = "token_algorithm_refused", BadToken, "the token's algorithm is not accepted; use the RS, PS, ES or EdDSA family";
    TokenTypeRefused = "token_type_refused", BadToken, "this is not an access token; send the access token, not an ID token";
    TokenIssuerUnknown = "token_issuer_unknown", BadToken, "the token's `iss` is not a trusted issuer; use one that the resource metadata lists";
    TokenKeyUnknown = "token_key_unknown", BadToken, "the issuer publishes no key that fits this token; get a new token";
    TokenSignatureInvalid = "token_signature_invalid", BadToken, "the token's signature does not verify; get a new token";
    TokenClaimMissing = "token_claim_missing", BadToken, "the token lacks a required claim; have the issuer add it";
    TokenClaimInvalid = "token_claim_invalid", BadToken, "a claim of the token has the wrong form; have the issuer correct it";
    TokenAudienceMismatch = "token_audience_mismatch", BadToken, "the token's `aud` does not name this server; ask for a token for this resource";
    TokenExpired = "token_expired", BadToken, "the token has expired; get a new one";
    TokenNotYetValid = "token_not_yet_valid", BadToken, "the token's `nbf` or `iat` is in the future; check the issuer's clock";
    TokenLifetimeTooLong = "token_lifetime_too_long", BadToken, "an agent's token must be short-lived; have the issuer shorten it";
    TokenUnbound = "token_unbound", BadToken, "this caller needs a token bound by DPoP or a client certificate; ask for a bound token";
    TokenSentAsBearer = "token_sent_as_bearer", BadToken, "the token is bound to a DPoP key; send it with the `DPoP` scheme and a proof";
    TokenNotDpopBound = "token_not_dpop_bound", BadToken, "the token has no `cnf.jkt`; send it with the `Bearer` scheme";
    TokenInactive = "token_inactive", BadToken, "the issuer says that this token is not active; get a new one";
    TokenRevoked = "token_revoked", BadToken, "the token has been revoked; get a new one, for a new key if it was bound to one";
    CallerRevoked = "caller_revoked", Forbidden, "this agent's or person's access has been revoked; ask an admin";
    KeysUnavailable = "keys_unavailable", Unavailable, "the issuer's keys cannot be fetched; retry shortly";

    ProofMissing = "proof_missing", BadProof, "the `DPoP` header is missing; send a fresh proof with each request";
    ProofRepeated = "proof_repeated", BadProof, "more than one `DPoP` header was sent; send one";
    ProofMalformed = "proof_malformed", BadProof, "the proof is not a well-formed DPoP JWT; see RFC 9449 section 4.2";
    ProofTypeRefused = "proof_type_refused", BadProof, "the proof's `typ` must be `dpop+jwt`";
    ProofAlgorithmRefused = "proof_algorithm_refused", BadProof, "the proof's algorithm is not accepted; use one that the challenge lists";
    ProofKeyInvalid = "proof_key_invalid", BadProof, "the proof's `jwk` must be a public key that fits its `alg`";
    ProofSignatureInvalid = "proof_signature_invalid", BadProof, "the proof's signature does not verify; sign it with the key in its header";
    ProofMethodMismatch = "proof_method_mismatch", BadProof, "the proof's `htm` is not this request's method; make a proof for this request";
    ProofUrlMismatch = "proof_url_mismatch", BadProof, "the proof's `htu` is not this request's public URL; make a proof for this request";
    ProofTokenMismatch = "proof_token_mismatch", BadProof, "the proof's `ath` is not this token's hash; make a proof for this token";
    ProofKeyMismatch = "proof_key_mismatch", BadToken, "the token is bound to another key than the proof's; use the key that it was issued for";
    ProofReplayed = "proof_replayed", BadProof, "this proof was already used; make a new one for each request";
    NonceRequired = "nonce_required", NeedsNonce, "the proof needs a current nonce; retry with the one in `DPoP-Nonce`";
    ProofLedgerFull = "proof_ledger_full", Unavailable, "the record of used proofs is full; retry shortly";
    ProofShareExceeded = "proof_share_exceeded", Unavailable, "this caller has used its share of the record of proofs; slow down and retry";
    CertificateMissing = "certificate_missing", BadToken, "the token is bound to a client certificate, but none reached the gate; present it";
    CertificateMismatch = "certificate_mismatch", BadToken, "the token is bound to another client certificate; present the one that it was issued for";
    CertificateUnreadable = "certificate_unreadable", BadToken, "the forwarded client certificate cannot be read; the operator must check the proxy";
    CertificateRequired = "certificate_required", BadToken, "this tool needs a token bound to a client certificate; ask for one";

    BodyMissing = "body_missing", Malformed, "no body reached the gate; send one, and have Envoy include it in the check";
    BodyUnexpected = "body_unexpected", Malformed, "this method takes no body; send none";
    BodyIncomplete = "body_incomplete", TooLarge, "only part of the body reached the gate; send less, or have the operator raise Envoy's limit";
    BodyTooLarge = "body_too_large", TooLarge, "the body is past the gate's limits; send less";
    ContentTypeUnsupported = "content_type_unsupported", Unsupported, "the body must be `application/json` in UTF-8";
    EncodingUnsupported = "encoding_unsupported", Unsupported, "a compressed body cannot be checked; send it without `Content-Encoding`";
    JsonInvalid = "json_invalid", Malformed, "the body is not valid JSON; correct it";
    JsonAmbiguous = "json_ambiguous", Malformed, "JSON readers would disagree on this body; send each key once, in its exact case";
    BatchUnsupported = "batch_unsupported", Malformed, "batches are refused; send one message in each request";
    MessageInvalid = "message_invalid", Malformed, "the body is not one JSON-RPC 2.0 message; correct it";
    ParamsInvalid = "params_invalid", Malformed, "the message's `params` do not fit its method; correct them";
    HeaderMismatch = "header_mismatch", Malformed, "an MCP header is missing or disagrees with the body; mirror the body exactly";
    VersionUnsupported = "version_unsupported", Malformed, "this MCP revision is not supported; use one that is listed";
    UriAmbiguous = "uri_ambiguous", Malformed, "servers read this resource URI in different ways; send it in normal form";
    MethodUnknown = "method_unknown", Forbidden, "the gate does not know this MCP method, so it cannot allow it";

    AgentUnregistered = "agent_unregistered", Forbidden, "this agent is not registered; ask an operator to add it to `agents`";
    AgentRemoved = "agent_removed", Forbidden, "this client was an agent and has been removed; ask an operator to register or release it";
    TenantMissing = "tenant_missing", Forbidden, "the token names no tenant; have the issuer add one";
    TenantMismatch = "tenant_mismatch", Forbidden, "the token's tenant is not one that this issuer or agent may have; get a token for the right tenant";
    PersonaMissing = "persona_missing", Forbidden, "the token has no role that the gate knows; ask for one";
    NothingAllowed = "nothing_allowed", Forbidden, "this caller may use nothing on this server; ask for access to one of its tools";
    ToolUnknown = "tool_unknown", Forbidden, "no such tool, resource or prompt is offered here; list them to see what is";
    TargetMissing = "target_missing", Forbidden, "the call does not name what it acts on; add the argument";
    TargetUnknown = "target_unknown", Forbidden, "an argument names something that does not exist for this caller; check its spelling";
    NotWhitelisted = "not_whitelisted", Forbidden, "this is not on the agent's whitelist; ask an operator to add it";
    UnsafeForAgents = "unsafe_for_agents", Forbidden, "a wildcard does not cover a tool that is unsafe for agents; the whitelist must name it";
    PersonaForbids = "persona_forbids", Forbidden, "none of the caller's personas may use this; ask for another role";
    TeamMismatch = "team_mismatch", Forbidden, "this belongs to another team; ask to join it";
    EnvironmentForbidden = "environment_forbidden", Forbidden, "the caller's persona may not act in this environment; use another";
    SubscriptionMissing = "subscription_missing", Forbidden, "no subscription of the caller covers this; subscribe first";
    TierForbids = "tier_forbids", Forbidden, "this needs a scope of the enterprise tier, which the tenant does not have";
    RestrictionUnsupported = "restriction_unsupported", Forbidden, "this caller may see only some rows of the result, and the server is not declared to filter them; the operator must set `upstream_restricts`";
    SessionForeign = "session_foreign", Forbidden, "this session is another caller's; open one of your own";
    TaskForeign = "task_foreign", Forbidden, "this task is another caller's; name one of your own";
    SessionUnknown = "session_unknown", NotFound, "this session has ended or is not known; send `initialize` again, without `mcp-session-id`";
    TaskUnknown = "task_unknown", Forbidden, "this task has expired or is not known; repeat the call that created it";
    ScopeMissing = "scope_missing", NeedsScope, "the token lacks a scope; ask for a token that has it";

    ArgumentAmbiguous = "argument_ambiguous", Malformed, "an argument differs by case alone from one that the rules read; spell it exactly";
    ArgumentMistyped = "argument_mistyped", Malformed, "an argument does not have the type that the tool declares; correct it";
    BodyUnjudged = "body_unjudged", Forbidden, "this call's body must be judged, but the server is set to ignore bodies; send none";
    SourceUnknown = "source_unknown", Forbidden, "policy needs the caller's address, which did not reach the gate; the operator must check `trusted_hops`";
    PolicyDenied = "policy_denied", Forbidden, "policy refuses this call";
    PolicyFailed = "policy_failed", Forbidden, "policy could not judge this call; check the arguments' types, or ask the operator to read the log";
    PolicyUnavailable = "policy_unavailable", Unavailable, "policy gave no answer in time; retry shortly";
    ApprovalRequired = "approval_required", Forbidden, "a person must approve this call; show them the link, and once they have approved it, repeat the call exactly";
    ApprovalDenied = "approval_denied", Forbidden, "a person said no to this call; do not repeat it";
    ApprovalsPending = "approvals_pending", Forbidden, "this caller has too many calls waiting for approval; wait until some are answered";
    AttestationRequired = "attestation_required", Forbidden, "this call needs an attestation; get one for exactly this call, and send it in `Toolgate-Attestation`";
    AttestationInvalid = "attestation_invalid", Forbidden, "the attestation is not a well-formed, genuine one; get another";
    AttesterUntrusted = "attester_untrusted", Forbidden, "this attester may not approve this call; ask one that may";
    AttestationExpired = "attestation_expired", Forbidden, "the attestation has expired; get a new one";
    AttestationMismatch = "attestation_mismatch", Forbidden, "the attestation is for another call; get one for exactly this call";
    AttestationUnapproved = "attestation_unapproved", Forbidden, "this call's attestation must name an `approver` other than the caller; get one that does";
    AttestationSpent = "attestation_spent", Forbidden, "this attestation was used already, or was issued before the store lost its data; get a new one";
    ApprovalUnavailable = "approval_unavailable", Forbidden, "this call needs an approval, and this gate has no way to take one";
    StoreUnavailable = "store_unavailable", Unavailable, "the gate's store cannot be used; retry shortly";
    StoreFull = "store_full", Unavailable, "the gate's store has no room for this; retry later";
    Overloaded = "overloaded", Unavailable, "the gate has more requests under way than it can hold; retry shortly";
    InternalError = "internal_error", Unavailable, "the gate failed on this call; ask the operator to read its log";
    AuditUnavailable = "audit_unavailable", Unavailable, "the call could not be recorded, so it was not made; retry shortly";

    UpstreamUnavailable = "upstream_unavailable", BadGateway, "the server behind the gate cannot be reached, so the call was not made; retry shortly";
    UpstreamBroken = "upstream_broken", BadGateway, "the server behind the gate gave no whole answer; the call may have been made, so check before you retry";
    UpstreamTimeout = "upstream_timeout", GatewayTimeout, "the server behind the gate did not answer in time; the call may have been made, so check before you retry";
    ListUnreadable = "list_unreadable", BadGateway, "the server's list cannot be read, so it cannot be filtered and is withheld; ask the operator to check the server";
    AnswerWithheld = "answer_withheld", BadGateway, "the server's answer cannot be passed on safely; the call may have been made, so check before you retry";

    PortalForbidsAgents = "portal_forbids_agents", Forbidden, "the portal is for people; sign in with a client that is not an agent";
    RouteUnknown = "route_unknown", NotFound, "the portal has nothing at this method and path; see its manual";
    RequestInvalid = "request_invalid", Malformed, "the portal cannot take this request as it is; correct it";
    RequestForged = "request_forged", Forbidden, "this did not come from the portal's own page; open the page again, and answer there";
    SignInFailed = "sign_in_failed", Forbidden, "signing in did not work; open the link again";
    ApprovalUnknown = "approval_unknown", NotFound, "there is no such request or session for you to answer; check the link, and who you are signed in as";
    ApprovalSettled = "approval_settled", Conflict, "this answer does not fit what has become of the request, so nothing was changed";
    ScopeNotOffered = "scope_not_offered", Malformed, "this request does not offer that scope; grant one that it lists";
    RoleForbids = "role_forbids", Forbidden, "your role does not allow this; ask someone whose role does";
    HandoutRefused = "handout_refused", Forbidden, "nobody can give an agent more than they hold; ask for less, or ask an admin";
    InvalidClientMetadata = "invalid_client_metadata", Malformed, "the registration cannot be taken as it is; correct it";
    InvalidRedirectUri = "invalid_redirect_uri", Malformed, "the issuer does not take one of the `redirect_uris`; correct it";
    AgentExists = "agent_exists", Conflict, "this client is a registered agent; update or remove its registration";
    AgentConfigured = "agent_configured", Conflict, "this agent is in the config file; change it there";
    EntryUnknown = "entry_unknown", NotFound, "there is no such agent or revocation for you to manage; list them to see what is";
    EntryChanged = "entry_changed", Conflict, "someone else changed this at the same moment, so nothing was changed; look again, and retry";
    IssuerUnavailable = "issuer_unavailable", Unavailable, "the issuer cannot be reached, or gave no usable answer; retry shortly";
}

//! A request to register an agent, and what the applicant may ask for in it.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::Set;
use crate::base::names::{check_segment, excerpt};
use crate::denial::{Denial, Reason};
use crate::gate::Desk;
use crate::identity::{AgentBinding, Description, Issuer, Registered, Terms};

/// RFC 7591 client metadata, with an agent's terms beside it.
#[derive(Deserialize)]
pub struct Application {
    /// Of a client that exists already. Without it, one is made at the issuer.
    pub client_id: Option<String>,
    pub issuer: Option<String>,
    #[serde(flatten)]
    pub terms: Terms,
    #[serde(flatten)]
    metadata: Description,
}

impl Application {
    /// Returns what to keep, and what to ask the issuer for. What the client `has` there may stay.
    pub(super) fn judge(
        &mut self,
        desk: &Desk,
        issuer: &Issuer,
        has: &Description,
    ) -> Result<(Registered, Description), Denial> {
        let (token, access) = (desk.token(), &desk.snapshot.access);
        Reason::AuditUnavailable.unless(desk.gate.audit.is_healthy())?;
        let mut terms = std::mem::take(&mut self.terms);
        if terms.tenant.is_empty() {
            terms.tenant = token.tenant.clone().ok_or(invalid("`tenant` is missing"))?;
        }
        check_segment(&terms.tenant).map_err(invalid)?;
        (access.reaches(token, &terms.tenant) && issuer.speaks_for(&terms.tenant)).ok_or(
            Reason::HandoutRefused.because("that tenant is not yours, or not the issuer's"),
        )?;
        let names = self.client_id.iter().chain(&terms.approvers).chain(&terms.subject);
        names
            .into_iter()
            .all(|name| !name.is_empty() && name.trim() == name)
            .ok_or(invalid("a name is empty, or has outer spaces"))?;
        // Unknown members must be ignored, so a misspelled `tools` shows here.
        (1..=MAX_TOOLS)
            .contains(&terms.tools.len())
            .ok_or(invalid("`tools` must list from 1 to 1000 tools, prompts or resources"))?;
        (terms.approvers.len() <= MAX_APPROVERS).ok_or(invalid("more than 100 `approvers`"))?;
        let mut teams = Vec::new();
        for entry in &terms.tools {
            teams.extend(access.hand_out(token, &terms.tenant, entry)?);
            teams.sort_unstable();
            teams.dedup();
        }
        let is_unbound = terms.binding == Some(AgentBinding::Optional);
        let held = access.effective_scopes(token, None).into_iter().map(str::to_owned);
        let scopes = (!access.is_admin(token)).then(|| held.collect::<Vec<_>>());
        if let Some(held) = &scopes {
            (!is_unbound)
                .ok_or(Reason::HandoutRefused.because("only an admin waives bound tokens"))?;
            self.check_scopes(held, has)?;
            self.check_grants(has)?;
        }
        let metadata = self.for_issuer(is_unbound);
        let is_public =
            metadata.get(AUTHENTICATION).or(has.get(AUTHENTICATION)) == Some(&json!("none"));
        (!is_public || !acts_for_itself(&metadata)).ok_or(invalid(
            "anyone could act as a client that has `client_credentials` and no authentication",
        ))?;
        (json!(metadata).to_string().len() <= MAX_METADATA_BYTES)
            .ok_or(invalid("the metadata is larger than 16 KiB"))?;
        Ok((Registered { terms, teams, scopes, managed: None }, metadata))
    }

    fn check_scopes(&self, held: &[String], has: &Description) -> Result<(), Denial> {
        let Some(scope) = self.metadata.get("scope") else { return Ok(()) };
        let mut asked =
            scope.as_str().ok_or(invalid("`scope` must be a string"))?.split_whitespace();
        let given = has.get("scope").and_then(Value::as_str).unwrap_or_default().split_whitespace();
        let allowed: Set<_> = held.iter().map(String::as_str).chain(given).collect();
        match asked.find(|scope| !allowed.contains(scope)) {
            Some(scope) => Err(Reason::HandoutRefused
                .because(format!("you do not hold the scope `{}`", excerpt(scope)))),
            None => Ok(()),
        }
    }

    /// Other grants, such as a token exchange, let a client act for people who never signed in to it.
    fn check_grants(&self, has: &Description) -> Result<(), Denial> {
        let is_allowed = |grant: &Value| {
            PLAIN_GRANTS.iter().any(|plain| grant == plain) || grants(has).contains(grant)
        };
        grants(&self.metadata).iter().all(is_allowed).ok_or_else(|| {
            Reason::HandoutRefused
                .because(format!("only an admin goes beyond {}", PLAIN_GRANTS.join(", ")))
        })
    }

    /// The gate's own credentials make the request, so members that could grant rights stay out.
    fn for_issuer(&mut self, is_unbound: bool) -> Description {
        let mut metadata = std::mem::take(&mut self.metadata);
        metadata.retain(|key, value| PASSED_ON.contains(&key.as_str()) && !value.is_null());
        if !metadata.contains_key("redirect_uris") {
            let alone =
                [("grant_types", json!(["client_credentials"])), ("response_types", json!([]))];
            for (key, value) in alone {
                metadata.entry(key).or_insert(value);
            }
        }
        if is_unbound || metadata.get(CERTIFICATE_BOUND) != Some(&Value::Bool(true)) {
            metadata.insert("dpop_bound_access_tokens".into(), (!is_unbound).into());
        }
        metadata
    }
}

pub(super) fn acts_for_itself(metadata: &Description) -> bool {
    grants(metadata).iter().any(|grant| grant == "client_credentials")
}

/// A lone value counts as a list, since an issuer may take it for one.
fn grants(metadata: &Description) -> &[Value] {
    match metadata.get("grant_types") {
        None | Some(Value::Null) => &[],
        Some(Value::Array(grants)) => grants,
        Some(grant) => std::slice::from_ref(grant),
    }
}

fn invalid(cause: impl Into<std::borrow::Cow<'static, str>>) -> Denial {
    Reason::InvalidClientMetadata.because(cause)
}

const AUTHENTICATION: &str = "token_endpoint_auth_method";
const PLAIN_GRANTS: [&str; 3] = ["authorization_code", "client_credentials", "refresh_token"];
const CERTIFICATE_BOUND: &str = "tls_client_certificate_bound_access_tokens";
const PASSED_ON: [&str; 24] = [
    "application_type",
    "client_name",
    "client_uri",
    "contacts",
    "dpop_bound_access_tokens",
    "grant_types",
    "jwks",
    "jwks_uri",
    "logo_uri",
    "policy_uri",
    "redirect_uris",
    "response_types",
    "scope",
    "software_id",
    "software_version",
    "tls_client_auth_san_dns",
    "tls_client_auth_san_email",
    "tls_client_auth_san_ip",
    "tls_client_auth_san_uri",
    "tls_client_auth_subject_dn",
    CERTIFICATE_BOUND,
    AUTHENTICATION,
    "token_endpoint_auth_signing_alg",
    "tos_uri",
];
const MAX_METADATA_BYTES: usize = 16 << 10;
const MAX_TOOLS: usize = 1000;
const MAX_APPROVERS: usize = 100;

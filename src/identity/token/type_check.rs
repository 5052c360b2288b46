//! Tells an access token from an ID token by its claims.

use url::Url;

use super::Token;
use crate::base::json::Json;
use crate::denial::{Denial, Reason};
use crate::identity::Agents;

impl Token {
    /// Most issuers give ID tokens the same `typ` and key as access tokens, so the claims must tell.
    pub(super) fn check_type(
        &self,
        claims: &Json<'_>,
        declares_access: bool,
        agents: &Agents,
    ) -> Result<(), Denial> {
        let has = |names: &[&str]| names.iter().any(|name| claims.get(name).is_some());
        // Keycloak says it in `typ`, and Cognito, Dex and Hydra in `token_use`.
        let is_access = match claims
            .str_at("typ")
            .or(claims.str_at("token_use"))
            .map(str::to_ascii_lowercase)
            .as_deref()
        {
            Some("id" | "id_token" | "refresh" | "refresh_token" | "offline" | "logout") => false,
            Some("bearer" | "dpop" | "access" | "access_token") => true,
            // Only Entra ID's access tokens say how the client signed in.
            _ if declares_access || has(&["azpacr", "appidacr"]) => true,
            _ if has(&["nonce", "at_hash", "c_hash", "s_hash", "events"]) => false,
            _ => self.has_access_claims(claims, agents)?,
        };
        Reason::TokenTypeRefused.unless(is_access)
    }

    /// Whether a token that declares no type has a scope, or an `aud` that is not its client.
    fn has_access_claims(&self, claims: &Json<'_>, agents: &Agents) -> Result<bool, Denial> {
        let client = self.issuer.claims.client.one(claims)?;
        let is_agent = |audience: &String| agents.find_client(&self.issuer, audience).is_some();
        let has_scopes = !self.issuer.claims.scopes.all(claims)?.is_empty();
        Ok(match client {
            Some(client) => has_scopes || !self.audiences.contains(&client),
            None if self.audiences.iter().any(is_agent) => false,
            // An ID token's `aud` is a client id; a resource indicator is a URI (RFC 8707).
            None => {
                has_scopes || self.audiences.iter().any(|audience| Url::parse(audience).is_ok())
            }
        })
    }
}

//! What an operator could change to let a refused call through. Unlike a refusal, it may name anything.

use serde_json::json;

use crate::access::Use;
use crate::call::Protocol;
use crate::catalog::Target;
use crate::denial::{Denial, Reason};
use crate::gate::{Call, Context};
use crate::identity::Token;

pub(super) fn remedy(
    denial: &Denial,
    context: &Context<'_>,
    token: Option<&Token>,
    call: &Call<'_>,
    used: Option<&Use<'_>>,
) -> String {
    let access = &context.snapshot.access;
    let tool = call.first_tool();
    let name = call
        .uris
        .first()
        .map(|uri| &**uri)
        .or(tool.map(|tool| tool.name.as_str()))
        .or(call.name.as_deref())
        .unwrap_or_default();
    let api = used.and_then(Use::api).or(tool.and_then(|tool| tool.api.as_deref()));
    let api_name = api.map_or("", |api| &api.full_name);
    let client = token.and_then(|token| token.client.as_deref()).unwrap_or("CLIENT");
    let tenant = token.and_then(|token| token.tenant.as_deref());
    let tenant = tenant.or(api.map(|api| api.tenant.as_str())).unwrap_or("TENANT");
    let issuer = token
        .filter(|_| context.snapshot.identity.issuers.all().len() > 1)
        .map(|token| format!(", issuer: {}", json!(token.issuer.name)))
        .unwrap_or_default();
    let detail = denial.detail.as_deref().unwrap_or_default();

    match denial.reason {
        Reason::TokenUnbound => "have the issuer bind the token with DPoP or mTLS; for a client that has neither, set `binding: optional` on its agent, or for a person `binding: agents` on the issuer".into(),
        Reason::TokenLifetimeTooLong => "shorten the token's life at the issuer, or raise the issuer's `agent_token_ttl`".into(),
        Reason::TokenAudienceMismatch => format!("have the issuer put `{}` in `aud`, or add the token's audience to the issuer's `audiences`", context.server.url),
        Reason::TokenIssuerUnknown => format!("add {detail} to `issuers`"),
        Reason::TenantMissing => "put a tenant in the token, point the issuer's `claims.tenant` at it, or set the issuer's `default_tenant`".into(),
        Reason::TenantMismatch => "make the token's tenant the agent's `tenant`, and list it in the issuer's `tenants`".into(),
        Reason::AgentRemoved => "register the client under `agents` again, or list it under `released_agents` to let people use it".into(),
        Reason::AgentUnregistered => format!("add to `agents`: {{client_id: {}{issuer}, tenant: {}, tools: [{}]}}", json!(client), json!(tenant), json!(name)),
        Reason::NotWhitelisted | Reason::UnsafeForAgents => format!("add {} to the `tools` of the agent `{client}`", json!(name)),
        Reason::PersonaMissing if token.is_some_and(|token| token.standing.is_agent()) => {
            format!("give the token the role stoa.agent or a person's role, or set `subject` on the agent `{client}` to its service account")
        }
        Reason::PersonaMissing | Reason::PersonaForbids => {
            let personas = used.map(|used| access.personas_for(used.tool)).unwrap_or_default().join(", ");
            format!("give the caller one of these roles, or map one of its own to it in the issuer's `roles`: {personas}")
        }
        Reason::ToolUnknown => match (api, access.catalog.tool(name)) {
            (Some(api), _) => format!("`{name}` belongs to the tenant `{}`; only its members and admins can reach it", api.tenant),
            (None, Some(_)) => format!("`{}` does not offer `{name}`; call a server that does, and for a REST server give a `request`", context.server.url),
            (None, None) if tool.is_some() => format!("{detail} is unknown, or is not for this caller"),
            (None, None) if context.server.protocol == Protocol::Rest => format!("give the path below `{}`, or add a tool whose `route` covers this method and `{name}`", context.server.url),
            (None, None) if name.contains('/') => format!("add an entry that covers `{name}` to the catalog"),
            (None, None) => access.catalog.unknown_tool(name),
        },
        Reason::TeamMismatch => match api.map(|api| api.team.as_deref()) {
            Some(Some(team)) => format!("add the caller to the team `{team}`, which owns `{api_name}`"),
            Some(None) => format!("`{api_name}` has no team; set its `team` in `catalog.apis`"),
            None => "name one of the caller's own teams in `team`".into(),
        },
        Reason::SubscriptionMissing if tool.is_some_and(|tool| tool.core.target == Some(Target::Subscription)) => {
            "name a subscription that the caller or its team holds".into()
        }
        Reason::SubscriptionMissing => {
            let subject = token.map_or("SUBJECT", |token| &token.subject);
            format!(r#"add to `subscriptions`: {{subject: {}{issuer}, api: "{api_name}"}}, or widen the `effects` or `tools` of one that it has"#, json!(subject))
        }
        Reason::EnvironmentForbidden => "act in an environment that the persona's `environments` lists, or give the caller a persona without that limit".into(),
        Reason::TierForbids => format!("set `tier: enterprise` for `{tenant}` under `tenants`"),
        Reason::ScopeMissing => format!("ask the issuer for a token with the scope `{detail}`"),
        Reason::TargetUnknown => format!("make {detail} name something of the tenant `{tenant}` that the config lists; if the upstream honours x-toolgate-restrict, set `upstream_restricts: true`"),
        Reason::RestrictionUnsupported => format!("have `{}` filter rows by `x-toolgate-restrict`, then set `upstream_restricts: true` on it", context.server.url),
        Reason::CertificateRequired => format!("use a certificate-bound token, as the classification of `{api_name}` demands"),
        Reason::PolicyDenied => format!("change the call, or the policy that says: {detail}"),
        Reason::PolicyFailed => "mend the rule named above, or send arguments of the types that it expects".into(),
        Reason::ApprovalUnavailable if detail.contains("portal") => "set `portal`, so that a person can give the approval, or list a system under `attesters`".into(),
        Reason::ApprovalUnavailable => format!("list a system under `attesters` whose `tools` cover `{name}`, to give the approval"),
        Reason::AttestationRequired => format!("send an attestation, as `toolgate attest` signs one; {detail}"),
        Reason::ApprovalRequired => "nothing: make the call, have its approver open the link that comes back, and repeat it".into(),
        _ => denial.to_string(),
    }
}

//! Finds what a call acts on, and keeps it inside the caller's tenant.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Access;
use super::subscriptions::Subscription;
use crate::base::json::Json;
use crate::base::names::{check_segment, excerpt};
use crate::call::{Server, check_case, uri};
use crate::catalog::{Answer, ApiInfo, Classification, Environment, Kind, Target, Tool};
use crate::denial::{Denial, Reason};
use crate::identity::{Binding, Standing, Token};

/// One use of one catalog entry, known to lie within the caller's tenant boundary.
pub struct Use<'u> {
    pub tool: &'u Arc<Tool>,
    pub uri: Option<&'u str>,
    /// What a core entry's arguments name. None while the entry is only being listed.
    pub(super) named: Option<Named>,
    /// The server honours `x-toolgate-restrict`.
    pub(super) upstream_restricts: bool,
}

#[derive(Default)]
pub(super) struct Named {
    pub api: Option<Found<Arc<ApiInfo>>>,
    pub subscription: Option<Found<Arc<Subscription>>>,
    pub team: Option<String>,
    pub environment: Option<Environment>,
    pub tenant: Option<String>,
    /// Something named lies in another tenant than the caller's, which only an admin persona may reach.
    pub foreign: bool,
}

pub(super) enum Found<T> {
    Known(T),
    Unknown,
}

impl<'u> Use<'u> {
    pub(super) fn listed(tool: &'u Arc<Tool>, server: &Server) -> Self {
        Self { tool, uri: None, named: None, upstream_restricts: server.upstream_restricts }
    }

    /// The API that the entry belongs to or, for a core entry, acts on.
    pub fn api(&self) -> Option<&ApiInfo> {
        // Only the target counts, or a caller could choose what policy sees with a spare argument.
        let target = match (self.tool.core.target, &self.named) {
            (Some(Target::Api), Some(Named { api: Some(Found::Known(api)), .. })) => Some(api),
            (
                Some(Target::Subscription),
                Some(Named { subscription: Some(Found::Known(subscription)), .. }),
            ) => Some(&subscription.api),
            _ => None,
        };
        self.tool.api.as_ref().or(target).map(|api| &**api)
    }

    /// The tenant that the call acts in.
    pub fn tenant<'s>(&'s self, token: &'s Token) -> Option<&'s str> {
        let named = self.named.as_ref().and_then(|named| named.tenant.as_deref());
        self.api().map(|api| api.tenant.as_str()).or(named).or(token.tenant.as_deref())
    }

    /// The environment that the call acts in.
    pub fn environment(&self) -> Option<Environment> {
        match self.tool.core.takes_environment {
            // One that is not given, or not known, could be any; so it is taken for the most guarded.
            true => {
                Some(self.named.as_ref().and_then(|named| named.environment).unwrap_or_default())
            }
            false => self.api().map(|api| api.environment),
        }
    }
}

impl Access {
    /// Refuses a caller that belongs nowhere, before anything is looked up for it.
    pub fn check_member(&self, token: &Token) -> Result<(), Denial> {
        match token.standing {
            _ if token.tenant.is_some() || self.is_admin(token) => Ok(()),
            Standing::Unregistered => Err(Reason::AgentUnregistered.into()),
            _ => Err(Reason::TenantMissing.into()),
        }
    }

    /// Why a request that names no usable entry is refused, in terms that the caller may learn.
    pub fn disclose(&self, token: &Token, server: &Server, fault: &Denial) -> Denial {
        // These depend on what the catalog holds, which is not for outsiders to map.
        let tells = [Reason::ToolUnknown, Reason::PathAmbiguous, Reason::QueryAmbiguous];
        let api = self.catalog.offer(server).and_then(|offer| offer.api());
        let within = api.is_none_or(|api| self.reaches(token, &api.info.tenant));
        let hidden = self.check_member(token).and(Reason::ToolUnknown.unless(within)).err();
        hidden.filter(|_| tells.contains(&fault.reason)).unwrap_or_else(|| fault.clone())
    }

    pub fn locate<'u>(
        &self,
        token: &Token,
        server: &Server,
        (tool, uri): (&'u Arc<Tool>, Option<&'u str>),
        arguments: &Json<'_>,
    ) -> Result<Use<'u>, Denial> {
        self.check_tool(token, tool)?;
        let named = match (&tool.api, uri) {
            (Some(_), _) => Named::default(),
            (None, Some(uri)) => self.named(token, server, tool, &arguments_of(tool, uri))?,
            (None, None) => self.named(token, server, tool, arguments)?,
        };
        Ok(Use { tool, uri, named: Some(named), upstream_restricts: server.upstream_restricts })
    }

    pub(super) fn check_tool(&self, token: &Token, tool: &Tool) -> Result<(), Denial> {
        self.check_member(token)?;
        let Some(api) = &tool.api else { return Ok(()) };
        Reason::ToolUnknown.unless(self.reaches(token, &api.tenant))?;
        let needs_certificate = api.classification > Some(Classification::High);
        Reason::CertificateRequired
            .unless(!needs_certificate || matches!(token.binding(), Binding::Mtls | Binding::Both))
    }

    pub fn reaches(&self, token: &Token, tenant: &str) -> bool {
        token.tenant.as_deref() == Some(tenant)
            || (self.is_admin(token)
                && token.issuer.speaks_for(tenant)
                && token.revoked_in(Some(tenant)).is_none())
    }

    fn named(
        &self,
        token: &Token,
        server: &Server,
        tool: &Tool,
        arguments: &Json<'_>,
    ) -> Result<Named, Denial> {
        let mut keys = TENANT_KEYS.to_vec();
        keys.extend((tool.core.target == Some(Target::Team)).then_some("team"));
        keys.extend(tool.core.takes_environment.then_some("environment"));
        keys.extend(
            ["name", "tool_name"].iter().filter(|_| tool.core.answer == Some(Answer::Schema)),
        );
        check_case(arguments, &keys, Reason::ArgumentAmbiguous)?;
        let text = |key: &str| match arguments.get(key).filter(|_| keys.contains(&key)) {
            None | Some(Json::Null) => Ok(None),
            Some(Json::String(text)) => Ok(Some(&**text)),
            Some(_) => {
                Err(Reason::ArgumentMistyped.because(format!("`{key}` must be of type string")))
            }
        };

        let mut named = Named::default();
        // Another tenant's things look exactly like unknown ones.
        let mut enter = |tenant: &str, key: &str| {
            named.foreign |= token.tenant.as_deref() != Some(tenant);
            self.reaches(token, tenant).ok_or_else(|| unknown(key))
        };
        let tenant = text("tenant_id")?;
        tenant.map_or(Ok(()), |tenant| enter(tenant, "tenant_id"))?;
        if let Some(id) = text("api_id")? {
            let (owner, name) = id
                .split_once(':')
                .map_or((tenant.or(token.tenant.as_deref()), id), |(owner, name)| {
                    (Some(owner), name)
                });
            owner.map_or(Ok(()), |owner| enter(owner, "api_id"))?;
            named.api =
                Some(match owner.and_then(|owner| self.catalog.api(&format!("{owner}:{name}"))) {
                    Some(api) => Found::Known(Arc::clone(&api.info)),
                    // An upstream that builds a path from the name must not be led out of the tenant.
                    None if is_plain_name(name)
                        && (owner.is_some() || token.issuer.tenants.is_none()) =>
                    {
                        Found::Unknown
                    }
                    None => return Err(unknown("api_id")),
                });
        }
        if let Some(id) = text("subscription_id")? {
            named.subscription = Some(match self.subscriptions.with_id(id) {
                Some(subscription) => {
                    enter(&subscription.api.tenant, "subscription_id")?;
                    Found::Known(Arc::clone(subscription))
                }
                // Only the upstream can tell whose it is.
                None if is_plain_name(id)
                    && (server.upstream_restricts || self.is_admin(token)) =>
                {
                    Found::Unknown
                }
                None => return Err(unknown("subscription_id")),
            });
        }
        named.tenant = tenant.map(str::to_owned);
        named.team = text("team")?.map(str::to_owned);
        named.environment = text("environment")?.and_then(Environment::from_word);
        if tool.core.answer == Some(Answer::Schema) {
            self.check_described(token, server, [text("name")?, text("tool_name")?])?;
        }
        Ok(named)
    }

    /// A tool's schema is shown only to those who may use the tool.
    fn check_described(
        &self,
        token: &Token,
        server: &Server,
        names: [Option<&str>; 2],
    ) -> Result<(), Denial> {
        names.iter().any(Option::is_some).ok_or_else(|| Reason::TargetMissing.because("`name`"))?;
        for name in names.into_iter().flatten() {
            let on_the_wire =
                self.catalog.offer(server).and_then(|offer| offer.named(Kind::Tool, name));
            let tool = on_the_wire.map(|named| &named.tool).or(self.catalog.tool(name));
            tool.is_some_and(|tool| self.may_use(token, server, tool))
                .ok_or_else(|| Reason::ToolUnknown.because(format!("`{}`", excerpt(name))))?;
        }
        Ok(())
    }
}

/// The parameters of a core resource's URI, as the arguments that they stand for. One that is
/// named for no such argument stands for the target, if it is the first.
fn arguments_of<'a>(tool: &Tool, uri: &'a str) -> Json<'a> {
    let segments = tool.name.split('/').zip(uri.split('/'));
    let mut target = tool.core.target.map(Target::as_str);
    let mut arguments = BTreeMap::new();
    for (template, value) in segments.filter(|(template, _)| template.contains(['{', '*'])) {
        let name = template.strip_circumfix("{", "}");
        let key = TENANT_KEYS.into_iter().find(|&key| Some(key) == name).or_else(|| target.take());
        if let Some(key) = key {
            let value = uri::decode(value).unwrap_or(value.into());
            // A parameter's own name outranks its place.
            if Some(key) == name || !arguments.contains_key(key) {
                arguments.insert(key, Json::String(value));
            }
        }
    }
    Json::object(arguments.into_iter().map(|(key, value)| (key.into(), value)))
}

fn is_plain_name(name: &str) -> bool {
    // `{id}` is what a client sends when it completes a URI template.
    let name = name.strip_circumfix("{", "}").unwrap_or(name);
    check_segment(name).is_ok() && !name.contains('/') && !name.starts_with('.')
}

pub(super) fn unknown(key: &str) -> Denial {
    Reason::TargetUnknown.because(format!("`{key}`"))
}

/// The arguments that can lead into a tenant, on any core entry.
const TENANT_KEYS: [&str; 3] = ["tenant_id", "api_id", "subscription_id"];

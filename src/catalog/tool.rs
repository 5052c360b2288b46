//! One entry of the catalog: a tool, a resource or a prompt.

use std::sync::Arc;

use super::{ConsentConfig, Schema};
use crate::base::names::Pattern;
use crate::base::values::words;

pub struct Tool {
    pub kind: Kind,
    /// `tenant:api:op`, a core tool's name, or a resource's URI pattern.
    pub name: String,
    /// None for the platform's core entries.
    pub api: Option<Arc<ApiInfo>>,
    pub effect: Effect,
    pub approval: Option<ApprovalKind>,
    pub consent: Option<Box<ConsentConfig>>,
    pub scope: Option<String>,
    pub safe_for_agents: bool,
    pub description: Option<String>,
    pub schema: Option<Schema>,
    pub core: CoreRule,
    /// The URIs of a resource.
    pub uris: Option<Pattern>,
}

impl Tool {
    /// An entry that reads and has no further rules.
    pub(super) fn plain(kind: Kind, name: String, api: Option<&Arc<ApiInfo>>) -> Self {
        Self {
            uris: (kind == Kind::Resource).then(|| Pattern::from_template(&name)),
            kind,
            name,
            api: api.cloned(),
            effect: Effect::Read,
            approval: None,
            consent: None,
            scope: None,
            safe_for_agents: true,
            description: None,
            schema: None,
            core: CoreRule::default(),
        }
    }

    /// The name within its API.
    pub fn op(&self) -> &str {
        match (&self.api, self.kind) {
            (Some(api), Kind::Tool | Kind::Prompt) => {
                self.name.get(api.full_name.len() + 1..).unwrap_or_default()
            }
            _ => &self.name,
        }
    }

    /// Whether `pattern` covers this use. A resource with no `uri` is being listed.
    pub fn is_covered_by(&self, pattern: &Pattern, uri: Option<&str>) -> bool {
        uri.map_or_else(|| self.may_be_covered_by(pattern), |uri| pattern.matches_uri(uri))
    }

    /// Whether `pattern` covers this entry or, for a resource, some of its URIs.
    pub fn may_be_covered_by(&self, pattern: &Pattern) -> bool {
        match &self.uris {
            Some(uris) => uris.shares_uri_with(pattern),
            None => pattern.matches_name(&self.name),
        }
    }
}

/// What the entries of one API share.
pub struct ApiInfo {
    /// `tenant:api`.
    pub full_name: String,
    pub tenant: String,
    pub name: String,
    pub team: Option<String>,
    pub environment: Environment,
    pub classification: Option<Classification>,
    pub deprecated: bool,
}

/// How the personas' limits apply to a core entry.
#[derive(Clone, Copy, Default)]
pub struct CoreRule {
    pub target: Option<Target>,
    pub takes_environment: bool,
    /// Someone limited to their own subscriptions may still name any API of the tenant.
    pub any_api: bool,
    pub answer: Option<Answer>,
}

words! {
    Kind {
        Tool = "tool",
        Resource = "resource",
        Prompt = "prompt",
    }
}

words! {
    #[derive(Default)]
    Effect {
        Read = "read",
        #[default]
        Write = "write",
        Destructive = "destructive",
    }
}

impl Effect {
    pub fn of_method(method: &str) -> Self {
        match method {
            "GET" | "HEAD" | "OPTIONS" => Self::Read,
            "DELETE" => Self::Destructive,
            _ => Self::Write,
        }
    }
}

words! {
    ApprovalKind {
        Consent = "consent",
        Attestation = "attestation",
        Any = "any",
        /// Consent, or an attestation that names an approver other than the caller.
        Human = "human",
    }
}

words! {
    /// How far a person's consent reaches.
    GrantScope {
        /// One attempt.
        Once = "once",
        /// Repeats of the same call, for as long as the session lasts.
        Session = "session",
    }
}

words! {
    #[derive(Default)]
    Environment {
        Dev = "dev",
        Staging = "staging",
        #[default]
        Prod = "prod",
    }
}

words! {
    /// `VH` and `VVH` demand a certificate-bound token.
    Classification {
        High = "H",
        VeryHigh = "VH",
        VeryVeryHigh = "VVH",
    }
}

words! {
    /// The argument that the limits are checked on.
    Target {
        Api = "api_id",
        Subscription = "subscription_id",
        Team = "team",
    }
}

words! {
    /// What the gate does itself for an entry about other tools.
    Answer {
        /// Answers with the tools that the caller may use.
        List = "list",
        /// The same, narrowed by the `query` argument.
        Search = "search",
        /// Forwards the call only if the caller may use the tool that it names.
        Schema = "schema",
    }
}

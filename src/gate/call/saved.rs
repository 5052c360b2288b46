//! An owned copy of an allowed call, so that its stream and later input can be authorized again.

use serde::{Deserialize, Serialize};

use super::Call;
use crate::base::json::Json;
use crate::call::mcp::Action;
use crate::call::{Protocol, Request, Server};
use crate::catalog::Catalog;
use crate::denial::Reason;
use crate::policy::Policy;

/// Envoy repeats a ticket with each chunk of a response, so larger arguments are omitted.
const MAX_ARGUMENT_BYTES: usize = 4 << 10;
const MAX_OMITTED_KEYS: usize = 16;

/// Stored as part of a task's origin, so its field names are a stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_prompt: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    uris: Vec<String>,
    /// JSON text, without the members in `omitted`.
    #[serde(skip_serializing_if = "Option::is_none")]
    arguments: Option<String>,
    #[serde(skip_serializing_if = "Omitted::is_nothing")]
    omitted: Omitted,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    body_unread: bool,
    /// Of the policy that allowed the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    policy_revision: Option<u64>,
}

/// The arguments that were too large to save.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Omitted {
    #[default]
    Nothing,
    Keys(Vec<String>),
    All,
}

impl Omitted {
    fn is_nothing(&self) -> bool {
        matches!(self, Self::Nothing)
    }
}

impl SavedCall {
    /// Returns `None` for a protocol message, which uses no catalog entry.
    pub fn capture(call: &Call<'_>, policy: Option<&Policy>) -> Option<Self> {
        let tool = call.first_tool()?;
        let (arguments, omitted) = match (&call.arguments, call.digested_arguments()) {
            (Some(arguments), Some((text, _))) if text.len() > MAX_ARGUMENT_BYTES => {
                omit_large_members(arguments)
            }
            (_, canonical) => (canonical.map(|(text, _)| text.to_owned()), Omitted::Nothing),
        };
        Some(Self {
            name: call.name.as_deref().map(str::to_owned),
            is_prompt: tool.kind == crate::catalog::Kind::Prompt,
            uris: call.uris.iter().map(|uri| uri.to_string()).collect(),
            arguments,
            omitted,
            body_unread: call.body_unread,
            policy_revision: policy.and_then(get_revision),
        })
    }

    /// Resolves the call against the current `catalog`. A REST call takes its route from `request`.
    pub fn restore<'a>(
        &'a self,
        request: &Request<'a>,
        server: &Server,
        catalog: &'a Catalog,
    ) -> Call<'a> {
        let arguments = self.arguments.as_ref().and_then(|text| Json::parse(text.as_bytes()).ok());
        if server.protocol == Protocol::Rest {
            let relative_path = server.below(request.path()).unwrap_or_default();
            let call = Call::read(request, server, relative_path, catalog);
            return Call { arguments, body_unread: self.body_unread, ..call };
        }
        let arguments = arguments.unwrap_or(Json::EMPTY_OBJECT);
        let action = match self.name.as_deref().map(Into::into) {
            Some(name) if self.is_prompt => Action::Prompt { name, arguments },
            Some(name) => Action::Tool { name, arguments },
            None => Action::Resources(self.uris.iter().map(Into::into).collect()),
        };
        let mut call = Call::new(0);
        let offer = catalog.offer(server).ok_or(Reason::ServerUnknown.into());
        call.fault = offer.and_then(|offer| call.resolve_action(action, offer)).err();
        call
    }

    /// Whether every argument that `policy` may read was saved.
    pub fn has_arguments_for(&self, policy: &Policy) -> bool {
        match &self.omitted {
            Omitted::Nothing => true,
            Omitted::Keys(keys) => !keys.iter().any(|key| policy.reads(&["arguments", key])),
            Omitted::All => !policy.reads(&["arguments"]),
        }
    }

    /// A remote policy has no revision, and counts as unchanged.
    pub fn was_allowed_by(&self, policy: &Policy) -> bool {
        self.policy_revision == get_revision(policy)
    }

    pub fn has_same_target(&self, other: &Self) -> bool {
        (&self.name, self.is_prompt, &self.uris) == (&other.name, other.is_prompt, &other.uris)
    }

    pub fn omit_arguments(&mut self) {
        if self.arguments.take().is_some() {
            self.omitted = Omitted::All;
        }
    }
}

fn get_revision(policy: &Policy) -> Option<u64> {
    policy.revision()?.0.first_chunk().copied().map(u64::from_be_bytes)
}

/// Returns the members of `arguments` that fit in [`MAX_ARGUMENT_BYTES`], as JSON text.
fn omit_large_members(arguments: &Json<'_>) -> (Option<String>, Omitted) {
    let (mut kept, mut omitted_keys) = (Vec::new(), Vec::new());
    let mut remaining_bytes = MAX_ARGUMENT_BYTES;
    for (key, value) in arguments.members() {
        let after_key = remaining_bytes.checked_sub(key.len());
        if let Some(remainder) = after_key.and_then(|bytes| subtract_size(bytes, value)) {
            remaining_bytes = remainder;
            kept.push((key.as_ref().into(), value.borrowed()));
        } else if omitted_keys.len() < MAX_OMITTED_KEYS && key.len() <= 64 {
            omitted_keys.push(key.to_string());
        } else {
            return (None, Omitted::All);
        }
    }
    (Some(Json::Object(kept).verbatim()), Omitted::Keys(omitted_keys))
}

/// Subtracts the approximate text size of `value` from `bytes`, and stops early on underflow.
fn subtract_size(bytes: usize, value: &Json<'_>) -> Option<usize> {
    const PUNCTUATION_BYTES: usize = 6;
    let bytes = bytes.checked_sub(PUNCTUATION_BYTES)?;
    match value {
        Json::Null | Json::Bool(_) => Some(bytes),
        Json::Number(text) | Json::String(text) => bytes.checked_sub(text.len()),
        Json::Array(items) => items.iter().try_fold(bytes, subtract_size),
        Json::Object(members) => members.iter().try_fold(bytes, |bytes, (key, value)| {
            subtract_size(bytes.checked_sub(key.len())?, value)
        }),
    }
}

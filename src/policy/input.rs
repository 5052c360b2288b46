//! The document that a policy knows as `input`.

use std::borrow::Cow;
use std::net::IpAddr;

use chrono::{Datelike, Timelike};

use super::envoy::{self, EnvoyField};
use super::reads::Reads;
use super::request;
use crate::access::{Access, Persona, Use};
use crate::approval::PROMPT_KEY;
use crate::base::clock::Time;
use crate::base::json::Json;
use crate::base::names::suggestion;
use crate::call::{Request, Server};
use crate::catalog::{Kind, Schema};
use crate::identity::Token;

/// The fields that the input document has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum InputFormat {
    #[default]
    Toolgate,
    /// Also the fields of the OPA-Envoy plugin's document.
    Envoy,
}

impl InputFormat {
    /// Returns an error if the document never has `path`, a list of keys below `input`.
    pub fn check_path(self, path: &[String]) -> Result<(), String> {
        self.find_path_error(path).map_err(|hint| {
            format!(
                "toolgate never sets `input.{}`, so this rule could never fire{hint}",
                path.join(".")
            )
        })
    }

    /// The error is a hint, which may be empty.
    fn find_path_error(self, path: &[String]) -> Result<(), String> {
        let Some((name, rest)) = path.split_first() else { return Ok(()) };
        let Some((_, fields)) = self.sections().find(|(section, _)| section == name) else {
            if envoy::SECTIONS.iter().any(|(section, _)| section == name) {
                return Err(
                    "; for a policy written for OPA-Envoy, set `policy.input: envoy`".into()
                );
            }
            let names: Vec<_> = self.sections().map(|(section, _)| *section).collect();
            return Err(match suggestion(name, names.iter().copied()) {
                hint if hint.is_empty() => format!("; `input` has `{}`", names.join("`, `")),
                hint => hint,
            });
        };
        let (key, deeper) = match (fields, rest) {
            ([("", Field::Envoy(field))], _) => return field.check_path(rest),
            ([("", _)], _) | (_, []) => return Ok(()),
            (_, [key, deeper @ ..]) => (key, deeper),
        };
        match (fields.iter().find(|(field, _)| field == key), deeper) {
            (None, _) => Err(suggestion(key, fields.iter().map(|(field, _)| *field))),
            (Some(_), [])
            | (Some((_, Field::Claims | Field::Actor | Field::PathParameters)), _) => Ok(()),
            (Some((_, Field::Headers)), [header]) => request::check_header_name(header),
            (Some((_, Field::Headers)), _) => Err("; a header is a string".into()),
            (Some(_), _) => Err(format!("; `input.{name}.{key}` is not an object")),
        }
    }

    fn sections(self) -> impl Iterator<Item = &'static Section> {
        SECTIONS.iter().chain(if self == Self::Envoy { envoy::SECTIONS } else { &[] })
    }
}

/// The facts that the document is made from.
pub struct Input<'a> {
    pub access: &'a Access,
    pub token: &'a Token,
    /// The persona that step 2 allowed the call for.
    pub persona: Option<&'a Persona>,
    pub used: &'a Use<'a>,
    pub arguments: &'a Json<'a>,
    pub path_parameters: &'a Json<'a>,
    pub schema: Option<&'a Schema>,
    pub body_unread: bool,
    /// The `inputResponses` of an MCP request.
    pub responses: Option<&'a Json<'a>>,
    pub request: &'a Request<'a>,
    pub server: &'a Server,
    pub source: Option<IpAddr>,
    pub now: Time,
}

impl<'a> Input<'a> {
    /// The whole document.
    pub(super) fn document(&self, format: InputFormat) -> Json<'a> {
        Plan::new(&Reads::everything(), format).select(self)
    }

    /// What is not known is null, so that `!=` in a deny rule still fires.
    fn value(&self, field: Field, reads: &Reads) -> Option<Json<'a>> {
        let Self { token, used, .. } = *self;
        let (tool, api) = (used.tool, used.api());
        let text = |text: Option<&'a str>| text.map_or(Json::Null, Json::text);
        let list =
            |items: &'a [String]| Json::Array(items.iter().map(|item| Json::text(item)).collect());
        let number = |number: i64| Json::Number(number.to_string().into());
        Some(match field {
            Field::Issuer => Json::text(&token.issuer.name),
            Field::Subject => Json::text(&token.subject),
            Field::Client => text(token.client.as_deref()),
            Field::CallerTenant => text(token.tenant.as_deref()),
            Field::Teams => list(&token.teams),
            Field::Personas => list(&token.personas),
            Field::Scopes => Json::Array(
                self.access
                    .effective_scopes(token, self.persona)
                    .into_iter()
                    .map(Json::text)
                    .collect(),
            ),
            Field::Binding => Json::text(token.binding().as_str()),
            Field::Claims => reads.select(token.claims()),
            Field::Actor => token.claims().get("act").map_or(Json::Null, |act| reads.select(act)),
            Field::Kind => Json::text(tool.kind.as_str()),
            Field::Name => Json::text(&tool.name),
            Field::ToolTenant => text(used.tenant(token)),
            Field::Api => text(api.map(|api| api.name.as_str())),
            Field::Op => Json::text(tool.op()),
            Field::Effect => Json::text(tool.effect.as_str()),
            Field::Team => text(api.and_then(|api| api.team.as_deref())),
            Field::Environment => text(used.environment().map(|environment| environment.as_str())),
            Field::Classification => text(api.and_then(|api| Some(api.classification?.as_str()))),
            Field::Uri => Json::text(used.uri.filter(|_| tool.kind == Kind::Resource)?),
            Field::Arguments => reads.select(self.arguments),
            Field::Responses => self.select_responses(reads),
            Field::Method => Json::text(self.request.method),
            Field::Path => {
                Json::String(request::build_public_path(self.request, self.server).into())
            }
            Field::Headers => request::select_headers(self.request, reads),
            Field::Peer => self.request.peer.identity().map_or(Json::Null, Json::String),
            Field::Server => Json::text(&self.server.url),
            Field::SourceIp => self.source.map_or(Json::Null, |address| {
                Json::String(address.to_canonical().to_string().into())
            }),
            Field::PathParameters => reads.select(self.path_parameters),
            Field::Envoy(field) => field.select(self, reads)?,
            Field::Unix => number(self.now.unix()),
            Field::Hour => number(self.now.utc().hour().into()),
            Field::Weekday => {
                Json::text(WEEKDAYS.get(self.now.utc().weekday().num_days_from_monday() as usize)?)
            }
        })
    }

    /// The response to toolgate's own approval prompt is not meant for the upstream, and is omitted.
    fn select_responses(&self, reads: &Reads) -> Json<'a> {
        let Some(responses) = self.responses.filter(|responses| **responses != Json::Null) else {
            return Json::EMPTY_OBJECT;
        };
        let mut selected = reads.select(responses);
        selected.take(PROMPT_KEY);
        selected
    }
}

/// The fields that one policy is given, by section.
pub(super) struct Plan {
    sections: Vec<(&'static str, Vec<Selected>)>,
}

struct Selected {
    key: &'static str,
    field: Field,
    reads: Reads,
}

impl Plan {
    pub fn new(reads: &Reads, format: InputFormat) -> Self {
        let section = |&(name, fields): &Section| {
            let section = reads.find(&[name])?;
            let select = |&(key, field): &(&'static str, Field)| {
                let reads = if key.is_empty() { section.clone() } else { section.find(&[key])? };
                Some(Selected { key, field, reads })
            };
            Some((name, fields.iter().filter_map(select).collect()))
        };
        Self { sections: format.sections().filter_map(section).collect() }
    }

    pub fn reads(&self, field: Field) -> Option<&Reads> {
        self.sections
            .iter()
            .flat_map(|(_, fields)| fields)
            .find(|selected| selected.field == field)
            .map(|selected| &selected.reads)
    }

    pub fn select<'a>(&self, input: &Input<'a>) -> Json<'a> {
        let member = |selected: &Selected| {
            Some((Cow::Borrowed(selected.key), input.value(selected.field, &selected.reads)?))
        };
        let section = |(name, fields): &(&'static str, Vec<Selected>)| {
            let value = match &fields[..] {
                [only] if only.key.is_empty() => member(only)?.1,
                _ => Json::Object(fields.iter().filter_map(member).collect()),
            };
            Some((Cow::Borrowed(*name), value))
        };
        Json::Object(self.sections.iter().filter_map(section).collect())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Issuer,
    Subject,
    Client,
    CallerTenant,
    Teams,
    Personas,
    Scopes,
    Binding,
    Claims,
    Actor,
    Kind,
    Name,
    ToolTenant,
    Api,
    Op,
    Effect,
    Team,
    Environment,
    Classification,
    Uri,
    Arguments,
    Responses,
    Method,
    Path,
    Headers,
    Peer,
    Server,
    SourceIp,
    PathParameters,
    Unix,
    Hour,
    Weekday,
    Envoy(EnvoyField),
}

/// A key of the document, and its fields. An empty key stands for the section itself.
pub(super) type Section = (&'static str, &'static [(&'static str, Field)]);

const SECTIONS: &[Section] = &[
    (
        "caller",
        &[
            ("issuer", Field::Issuer),
            ("subject", Field::Subject),
            ("client", Field::Client),
            ("tenant", Field::CallerTenant),
            ("teams", Field::Teams),
            ("personas", Field::Personas),
            ("scopes", Field::Scopes),
            ("binding", Field::Binding),
            ("claims", Field::Claims),
            ("actor", Field::Actor),
        ],
    ),
    (
        "tool",
        &[
            ("kind", Field::Kind),
            ("name", Field::Name),
            ("tenant", Field::ToolTenant),
            ("api", Field::Api),
            ("op", Field::Op),
            ("effect", Field::Effect),
            ("team", Field::Team),
            ("environment", Field::Environment),
            ("classification", Field::Classification),
            ("uri", Field::Uri),
        ],
    ),
    ("arguments", &[("", Field::Arguments)]),
    ("responses", &[("", Field::Responses)]),
    (
        "request",
        &[
            ("server", Field::Server),
            ("method", Field::Method),
            ("path", Field::Path),
            ("headers", Field::Headers),
            ("peer", Field::Peer),
            ("source_ip", Field::SourceIp),
            ("path_params", Field::PathParameters),
        ],
    ),
    ("time", &[("unix", Field::Unix), ("hour", Field::Hour), ("weekday", Field::Weekday)]),
];

const WEEKDAYS: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

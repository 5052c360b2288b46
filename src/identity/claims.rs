//! Where an issuer's tokens keep each fact about the caller.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::base::json::Json;
use crate::base::problems::{Located, Problems};
use crate::denial::{Denial, Reason};

/// JSON Pointers into the token's claims, such as `/org_id`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClaimsConfig {
    subject: Option<Located<String>>,
    client: Option<Located<String>>,
    tenant: Option<Located<String>>,
    roles: Option<Located<String>>,
    teams: Option<Located<String>>,
    scopes: Option<Located<String>>,
    /// A list of `tenant:api` that the caller subscribes to. Not read unless set.
    subscriptions: Option<Located<String>>,
}

pub struct ClaimPaths {
    pub subject: Claim,
    pub client: Claim,
    pub tenant: Claim,
    pub roles: Claim,
    pub teams: Claim,
    pub scopes: Claim,
    pub subscriptions: Claim,
}

impl ClaimPaths {
    pub fn build(config: &ClaimsConfig, problems: &mut Problems) -> Self {
        let mut claim = |given: &Option<Located<String>>, defaults: &[&str]| match given {
            Some(pointer) if pointer.starts_with('/') => Claim::at(&[pointer]),
            Some(pointer) => {
                let meant = pointer.replace('~', "~0").replace('/', "~1");
                problems.error(
                    pointer,
                    format!("`{pointer}` is not a JSON Pointer; did you mean `/{meant}`?"),
                );
                Claim::at(&[])
            }
            None => Claim::at(defaults),
        };
        Self {
            subject: claim(&config.subject, &["/sub"]),
            client: claim(&config.client, &["/client_id", "/azp", "/cid", "/appid"]),
            tenant: claim(&config.tenant, &["/tenant", "/tenant_id"]),
            roles: claim(&config.roles, &["/realm_access/roles", "/roles"]),
            teams: claim(&config.teams, &["/teams"]),
            scopes: claim(&config.scopes, &["/scope", "/scp"]),
            subscriptions: claim(&config.subscriptions, &[]),
        }
    }
}

/// The places where one fact may stand.
pub struct Claim(Vec<Vec<String>>);

impl Claim {
    pub fn at(pointers: &[&str]) -> Self {
        let step = |step: &str| step.replace("~1", "/").replace("~0", "~");
        Self(
            pointers.iter().map(|pointer| pointer.split('/').skip(1).map(step).collect()).collect(),
        )
    }

    /// The first place, where development tokens put the fact.
    pub fn path(&self) -> &[String] {
        self.0.iter().min_by_key(|path| path.len()).map_or(&[], Vec::as_slice)
    }

    /// The preferred path, for messages.
    pub fn describe(&self) -> String {
        self.path().join("/")
    }

    /// The value at the first place that has one.
    pub fn one(&self, claims: &Json<'_>) -> Result<Option<String>, Denial> {
        self.0.iter().find_map(|path| get_single_text(claims, path).transpose()).transpose()
    }

    /// The value at each path that has one, in order.
    pub fn one_per_path(&self, claims: &Json<'_>) -> Result<Vec<String>, Denial> {
        self.0.iter().filter_map(|path| get_single_text(claims, path).transpose()).collect()
    }

    /// The values at all places.
    pub fn all(&self, claims: &Json<'_>) -> Result<Vec<String>, Denial> {
        let lists = self.0.iter().map(|path| texts(claims, path)).collect::<Result<Vec<_>, _>>()?;
        Ok(distinct(lists.into_iter().flatten()))
    }
}

/// Without repeats, in the order of first appearance.
pub fn distinct(values: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = crate::base::Set::default();
    values.filter(|value| seen.insert(value.clone())).collect()
}

fn get_single_text(claims: &Json<'_>, path: &[String]) -> Result<Option<String>, Denial> {
    let mut values = texts(claims, path)?;
    if values.len() > 1 {
        return Err(invalid(path, "has several values"));
    }
    Ok(values.pop())
}

fn texts(claims: &Json<'_>, path: &[String]) -> Result<Vec<String>, Denial> {
    let values = match claims.at(path) {
        None | Some(Json::Null) => &[],
        Some(Json::Array(items)) => &items[..],
        Some(single) => std::slice::from_ref(single),
    };
    // RFC 9068 section 2.2.3.1 lets roles and groups be SCIM's objects.
    let text = |value: &Json<'_>| match value.get("value").unwrap_or(value) {
        Json::String(text) | Json::Number(text) => Ok(text.to_string()),
        _ => Err(invalid(path, "must be a string or a list of strings")),
    };
    values.iter().filter(|value| value.as_str() != Some("")).map(text).collect()
}

fn invalid(path: &[String], cause: &str) -> Denial {
    Reason::TokenClaimInvalid.because(format!("`{}` {cause}", path.join("/")))
}

/// A NumericDate in whole seconds, rounded down.
pub fn time(claims: &Json<'_>, name: &str) -> Result<Option<i64>, String> {
    let seconds = |value: &Json<'_>| value.as_f64().filter(|seconds| seconds.abs() < 1e15);
    let seconds = claims
        .get(name)
        .map(|value| seconds(value).ok_or_else(|| format!("`{name}` must be a number of seconds")));
    Ok(seconds.transpose()?.map(|seconds| seconds.floor() as i64))
}

//! Turns a REST call into a tool and the arguments that policy reads.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::routes::Route;
use super::{Offer, Schema, Tool};
use crate::base::json::Json;
use crate::base::names::{excerpt, fold_case};
use crate::call::rest::RestCall;
use crate::call::uri;
use crate::denial::{Denial, Reason};

pub struct RestUse<'c> {
    pub tool: &'c Arc<Tool>,
    pub schema: Option<&'c Schema>,
    route: &'c Route,
}

impl Offer {
    pub fn operation(&self, call: &RestCall<'_>) -> Result<RestUse<'_>, Denial> {
        let route = self.api().ok_or(Reason::ToolUnknown)?.routes.find(call)?;
        Ok(RestUse { tool: &route.tool, schema: route.schema.as_ref(), route })
    }
}

impl RestUse<'_> {
    pub fn path_parameters(&self, path: &str) -> Json<'static> {
        let parameters = BTreeMap::from_iter(self.route.parameters(path));
        Json::object(parameters.into_iter().map(|(name, value)| {
            (name.to_owned().into(), value.map_or(Json::Null, |text| Json::String(text.into())))
        }))
    }

    /// `{method, path, query, body}`.
    pub fn arguments<'a>(&self, call: RestCall<'a>) -> Result<Json<'a>, Denial> {
        let mut values: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (name, value) in &call.query {
            values.entry(name).or_default().push(value);
        }
        let body_keys = call.body.iter().flat_map(Json::members).filter(|_| !values.is_empty());
        let body_keys: crate::base::Set<_> = body_keys.map(|(key, _)| fold_case(key)).collect();
        let mut query = Vec::new();
        for (name, values) in values {
            let value = self.query_value(name, &values, body_keys.contains(&fold_case(name)));
            let value = value.map_err(|cause| {
                Reason::QueryAmbiguous.because(format!("`{}` {cause}", excerpt(name)))
            })?;
            query.push((Cow::Owned(name.to_owned()), value));
        }
        let members = [
            ("method", Some(Json::text(call.method))),
            ("path", uri::decode(call.path).map(Json::String)),
            ("query", Some(Json::object(query))),
            ("body", call.body),
        ];
        Ok(Json::object(members.into_iter().filter_map(|(key, value)| Some((key.into(), value?)))))
    }

    fn query_value(
        &self,
        name: &str,
        values: &[&str],
        in_body: bool,
    ) -> Result<Json<'static>, &'static str> {
        let declared = |name| self.schema.and_then(|schema| schema.parameter(name));
        let parameter = declared(name);
        // Rails and PHP merge the query over the body, and read `a[]` and `a[b]` as `a`.
        let own = parameter.as_ref().is_some_and(|parameter| !parameter.is_body_field);
        (own || !in_body).ok_or("is in both the query and the body")?;
        if parameter.is_none() {
            (!self.schema.is_some_and(|schema| schema.has_body_field(name)))
                .ok_or("is declared for the body, not the query")?;
            // PHP reads these characters of a name as `_`.
            let mangled = name.replace(['.', ' '], "_");
            declared(&mangled).is_none().ok_or("could be read as a declared parameter")?;
            let nested = name
                .split_once('[')
                .map(|(base, _)| declared(base).is_some_and(|base| base.is_object));
            (nested != Some(false))
                .ok_or("has brackets, but the contract declares no such parameter")?;
        }
        match (parameter, values) {
            (Some(list), values)
                if list.is_list && (values.len() == 1 || list.delimiter.is_none()) =>
            {
                let items =
                    values.iter().flat_map(|value| value.split(|c| Some(c) == list.delimiter));
                Ok(Json::Array(items.map(|item| list.typed(item)).collect()))
            }
            (Some(parameter), [value]) => Ok(parameter.typed(value)),
            (None, [value]) => Ok(Json::text(value).owned()),
            _ => Err("is repeated, but the contract does not declare it so"),
        }
    }
}

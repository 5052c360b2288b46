//! What a policy reads of its input, and the checks that keep those reads unambiguous.

use super::input::{Field, Input, InputFormat, Plan};
use super::merged_parameters::check_merged_parameters;
use super::reads::Reads;
use super::spelling::Spelling;
use super::{envoy, request};
use crate::base::json::Json;
use crate::base::names::{excerpt, fold_case};
use crate::call::Protocol;
use crate::denial::{Denial, Reason};

pub(super) struct InputUsage {
    reads: Reads,
    /// The parts of the input that make up the cache key. The embedded engine gets no others.
    plan: Plan,
    spelling: Spelling,
    format: InputFormat,
    /// The reads of the arguments, under any of their paths in the input, for each protocol.
    mcp_arguments: Option<Reads>,
    rest_arguments: Option<Reads>,
    responses: Option<Reads>,
    headers: Option<Reads>,
    reads_source_ip: bool,
    reads_rest_body: bool,
    /// The policy reads a REST path's parameters through the path or through the arguments.
    reads_path: bool,
    /// `request.path_params` is only assumed to be read.
    assumes_path_parameters: bool,
}

impl InputUsage {
    pub fn for_embedded(reads: Reads, spelling: Spelling, format: InputFormat) -> Self {
        let mut aliased = envoy::AliasedReads::default();
        if format == InputFormat::Envoy {
            aliased = envoy::AliasedReads::from_reads(&reads);
        }
        let combine = |path: &[&str], alias| Reads::union([reads.find(path), alias]);
        let rest_arguments = combine(&["arguments"], aliased.rest_arguments);
        let reads_argument = |key| rest_arguments.as_ref().is_some_and(|reads| reads.includes(key));
        Self {
            plan: Plan::new(&reads, format),
            format,
            mcp_arguments: combine(&["arguments"], aliased.mcp_arguments),
            responses: combine(&["responses"], aliased.responses),
            headers: combine(&["request", "headers"], aliased.headers),
            reads_source_ip: reads.find(&["request", "source_ip"]).is_some()
                && spelling.knows("source_ip"),
            reads_rest_body: reads_argument("body"),
            reads_path: reads_argument("path") || reads.find(&["request", "path"]).is_some(),
            assumes_path_parameters: false,
            rest_arguments,
            spelling,
            reads,
        }
    }

    /// A remote OPA's `reads` are an upper bound, which the key names in `spelling` narrow.
    pub fn for_remote(reads: Reads, spelling: Spelling, format: InputFormat) -> Self {
        let reads_envoy_body = format == InputFormat::Envoy
            && (reads.keys.contains_key("parsed_body") || spelling.knows("parsed_body"));
        Self {
            reads_rest_body: reads_envoy_body || spelling.knows("body"),
            assumes_path_parameters: !spelling.knows("path_params"),
            ..Self::for_embedded(reads, spelling, format)
        }
    }

    pub fn select<'a>(&self, input: &Input<'a>) -> Json<'a> {
        self.plan.select(input)
    }

    pub fn reads(&self, path: &[&str]) -> bool {
        self.reads.find(path).is_some()
    }

    /// Denies a call that could evade a rule by key case, by type, or by a value that is unknown.
    /// `document` is the result of [`Self::select`].
    pub fn check(&self, input: &Input<'_>, document: &Json<'_>) -> Result<(), Denial> {
        Reason::SourceUnknown.unless(input.source.is_some() || !self.reads_source_ip)?;
        self.check_path_parameters(input)?;
        if let Some(reads) = &self.headers {
            request::check_header_ambiguity(input.request, reads, &self.spelling)?;
        }
        if let Some((reads, responses)) = self.responses.as_ref().zip(input.responses) {
            self.spelling.check(reads, responses)?;
        }
        self.check_arguments(input, document)
    }

    fn check_arguments(&self, input: &Input<'_>, document: &Json<'_>) -> Result<(), Denial> {
        let is_rest = input.server.protocol == Protocol::Rest;
        let reads = if is_rest { &self.rest_arguments } else { &self.mcp_arguments };
        let Some(reads) = reads else { return Ok(()) };
        self.spelling.check(reads, input.arguments)?;
        Reason::BodyUnjudged.unless(!input.body_unread || !self.reads_rest_body)?;
        if is_rest && reads.includes("query") {
            self.check_body_keys(input)?;
        }
        if is_rest && input.server.merges_parameters {
            check_merged_parameters(input, reads, &self.spelling)?;
        }
        let Some(schema) = input.schema else { return Ok(()) };
        let result = match document.get("arguments") {
            Some(selected) if self.format == InputFormat::Toolgate => schema.check(selected),
            _ => schema.check(&reads.select(input.arguments)),
        };
        result.map_err(|cause| Reason::ArgumentMistyped.because(cause))
    }

    /// Policy compares a path's parameters as text, so each value may have only one encoding.
    fn check_path_parameters(&self, input: &Input<'_>) -> Result<(), Denial> {
        for (name, value) in input.path_parameters.members() {
            let is_read =
                self.plan.reads(Field::PathParameters).is_some_and(|reads| reads.includes(name));
            match (value.as_str(), input.schema) {
                (Some(text), Some(schema)) if is_read || self.reads_path => schema
                    .check_path_parameter(name, text)
                    .map_err(|cause| Reason::ArgumentMistyped.because(cause))?,
                (None, _) if is_read && !self.assumes_path_parameters => {
                    let cause = format!("`{}` could end at several places", excerpt(name));
                    return Err(Reason::PathAmbiguous.because(cause));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Rails and PHP take a parameter from the body too, where a rule on the query does not look.
    fn check_body_keys(&self, input: &Input<'_>) -> Result<(), Denial> {
        let Some((schema, body)) = input.schema.zip(input.arguments.get("body")) else {
            return Ok(());
        };
        let mut keys = body.members().iter().map(|(key, _)| key);
        let is_misplaced =
            |key: &str| self.spelling.knows(&fold_case(key)) && schema.is_for_query_alone(key);
        keys.find(|key| is_misplaced(key)).map_or(Ok(()), |key| {
            Err(Reason::QueryAmbiguous
                .because(format!("`{}` is declared for the query, not the body", excerpt(key))))
        })
    }
}

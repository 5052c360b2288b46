//! Rails, PHP and Go merge the query with the body, so a value could reach the upstream through the
//! part of a REST request that a rule does not read.

use super::input::Input;
use super::reads::Reads;
use super::spelling::Spelling;
use crate::base::json::Json;
use crate::base::names::{excerpt, fold_case};
use crate::call::rest::{MERGE_ADVICE, may_hold_parameters};
use crate::denial::{Denial, Reason};

/// Denies a parameter that policy reads in one part of the request, and that arrives in the other
/// without being declared there. `reads` are those of the arguments.
pub(super) fn check_merged_parameters(
    input: &Input<'_>,
    reads: &Reads,
    spelling: &Spelling,
) -> Result<(), Denial> {
    let [query, body] = ["query", "body"].map(|part| PartReads::new(reads, part, spelling));
    if query.reads.is_some() && input.body_unread && may_hold_parameters(input.request) {
        let cause = format!("policy reads the query, which this body could add to; {MERGE_ADVICE}");
        return Err(Reason::BodyUnjudged.because(cause));
    }
    let list_keys =
        |part| input.arguments.get(part).into_iter().flat_map(Json::members).map(|(key, _)| &**key);
    let takes_body = matches!(input.request.method, "POST" | "PUT" | "PATCH" | "QUERY");
    for key in list_keys("body").filter(|key| query.names_key(key) && !body.covers_key(key)) {
        if !input.schema.is_some_and(|schema| schema.declares_body_field(key, takes_body)) {
            return Err(deny_misplaced(key, "query"));
        }
    }
    for key in
        list_keys("query").filter(|key| takes_body && body.names_key(key) && !query.covers_key(key))
    {
        if !input.schema.is_some_and(|schema| schema.is_for_query_alone(key)) {
            return Err(deny_misplaced(key, "body"));
        }
    }
    Ok(())
}

fn deny_misplaced(key: &str, read_part: &str) -> Denial {
    let key = excerpt(key);
    Reason::QueryAmbiguous
        .because(format!("policy reads `{key}` in the {read_part} alone; {MERGE_ADVICE}"))
}

/// What policy reads of the query, or of the body.
struct PartReads<'a> {
    reads: Option<&'a Reads>,
    spelling: &'a Spelling,
}

impl<'a> PartReads<'a> {
    fn new(arguments: &'a Reads, part: &str, spelling: &'a Spelling) -> Self {
        // A policy that takes the arguments whole reaches a part only by naming it.
        let whole = (arguments.whole && spelling.knows(part)).then_some(arguments);
        Self { reads: whole.or(arguments.keys.get(part)), spelling }
    }

    fn names_key(&self, key: &str) -> bool {
        let key = fold_case(key);
        self.reads.is_some_and(|reads| {
            (reads.whole && self.spelling.knows(&key))
                || reads.keys.keys().any(|name| fold_case(name) == key)
        })
    }

    fn covers_key(&self, key: &str) -> bool {
        self.reads.is_some_and(|reads| reads.includes(key))
    }
}

//! The memory and time that builtins may use in one evaluation.
//!
//! A caller's arguments can multiply: `replace` of a megabyte with a megabyte asks for a terabyte.

use std::sync::Arc;

use regorus::Value;

use super::EvaluationError;
use super::builtins::{TEMPLATE_STRING, get_regex, parse_network};
use super::context::with_context;
use super::number::as_integer;
use super::value::{as_str, count_items, iterate_fields, iterate_items};
use crate::base::memory_budget::{Pool, Reservation};

pub struct MemoryLimit {
    max_bytes: usize,
    used_bytes: usize,
    /// The share of the process's budget, once `used_bytes` is large.
    reservation: Option<Reservation>,
}

impl Default for MemoryLimit {
    fn default() -> Self {
        Self { max_bytes: MAX_BYTES, used_bytes: 0, reservation: None }
    }
}

impl MemoryLimit {
    pub fn for_constant_folding() -> Self {
        Self { max_bytes: MAX_FOLDED_BYTES, ..Self::default() }
    }

    pub const fn is_large(&self) -> bool {
        self.used_bytes > LARGE_BYTES
    }

    fn check(&mut self, builtin_name: &str, bytes: usize) -> Result<(), EvaluationError> {
        let total = self.used_bytes.saturating_add(bytes);
        if total > self.max_bytes {
            let cause =
                format!("the builtin `{builtin_name}` would exceed the memory limit of a policy");
            return Err(EvaluationError::Failed(cause));
        }
        if total <= LARGE_BYTES {
            return Ok(());
        }
        let reservation =
            self.reservation.get_or_insert_with(|| Reservation::new(Pool::Evaluation));
        reservation.try_grow(total).map_err(|_| EvaluationError::Overloaded)
    }

    /// Counts the result of a call, for which [`reserve`] returned `reserved_bytes`.
    pub fn commit(
        &mut self,
        builtin_name: &str,
        reserved_bytes: usize,
        result: &Value,
    ) -> Result<(), EvaluationError> {
        let bytes = match result {
            // A shared string, as from `object.get`, was allocated before.
            Value::String(text) if Arc::strong_count(text) == 1 => text.len(),
            _ => reserved_bytes,
        };
        self.check(builtin_name, bytes)?;
        self.used_bytes += bytes;
        Ok(())
    }
}

/// Checks the deadline, and that the result of a call fits in memory. Returns its estimated size.
pub fn reserve(name: &str, arguments: &[Value]) -> Result<usize, EvaluationError> {
    let work = 1 + arguments.iter().map(get_length).sum::<usize>() / ITEMS_PER_STEP;
    let remaining_bytes = with_context(|context| {
        let is_late = context.deadline.as_mut().is_some_and(|deadline| deadline.add_work(work));
        (!is_late).then_some(context.memory.max_bytes - context.memory.used_bytes)
    });
    let remaining_bytes = remaining_bytes.ok_or(EvaluationError::TimedOut)?;
    let bytes = estimate_result_bytes(name, arguments, remaining_bytes).unwrap_or(usize::MAX);
    if bytes > 0 {
        with_context(|context| context.memory.check(name, bytes))?;
    }
    Ok(bytes)
}

/// Bounds the size of a result that can be far larger than the arguments. `None` is over the limit.
fn estimate_result_bytes(name: &str, arguments: &[Value], left: usize) -> Option<usize> {
    use Value::{Object, String as Text};
    let estimate_list_bytes =
        |count: u64| (count <= MAX_COUNT).then(|| count as usize * ITEM_BYTES);
    match (name, arguments) {
        ("numbers.range", [from, to]) => estimate_list_bytes(get_distance(from, to)),
        ("numbers.range_step", [from, to, step]) => estimate_list_bytes(
            get_distance(from, to) / as_integer(step).map_or(1, i64::unsigned_abs).max(1),
        ),
        ("net.cidr_expand", [Text(network)]) if let Some(network) = parse_network(network) => {
            estimate_list_bytes(
                1_u64.checked_shl((network.max_prefix_len() - network.prefix_len()).into())?,
            )
        }
        ("array.concat", [front, back]) => {
            Some((get_length(front) + get_length(back)) * ITEM_BYTES)
        }
        ("concat", [joint, items]) => get_length(joint)
            .checked_mul(get_length(items))?
            .checked_add(estimate_text_bytes(items, left)?),
        ("json.marshal" | "json.marshal_with_options" | TEMPLATE_STRING, [value, ..]) => {
            estimate_text_bytes(value, left)
        }
        ("urlquery.encode_object", [Object(pairs)]) => {
            pairs.iter_sorted().try_fold(0, |sum, (key, values)| {
                let repeats = get_length(key).checked_mul(iterate_items(values).count() + 1)?;
                Some(sum + repeats + estimate_text_bytes(values, left.checked_sub(sum)?)?)
            })
        }
        ("sprintf", [Text(format), values]) => {
            let widths = format.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<usize>);
            let widths = widths.chain(format.matches('*').map(|_| MAX_WIDTH));
            let uses = format.matches('[').count() + 1;
            estimate_text_bytes(values, left)?
                .checked_mul(uses)?
                .checked_add(widths.map(|width| width.min(MAX_WIDTH)).sum())
        }
        ("replace", [Text(whole), Text(old), Text(new)]) => {
            estimate_match_bytes(whole, new.len(), || Some(whole.matches(&**old).count()))
        }
        ("strings.replace_n", [Object(pairs), Text(whole)]) => {
            pairs.iter_sorted().try_fold(0_usize, |sum, (old, new)| {
                sum.checked_add(estimate_match_bytes(whole, get_length(new), || {
                    Some(as_str(old).map_or(0, |old| whole.matches(old).count()))
                })?)
            })
        }
        ("regex.replace", [Text(whole), Text(pattern), Text(new)]) => {
            let groups = whole.len().checked_mul(new.matches('$').count())?;
            estimate_match_bytes(whole, new.len(), || count_matches(pattern, whole))?
                .checked_add(groups)
        }
        ("split" | "indexof_n", [Text(whole), Text(part)]) => {
            estimate_match_bytes(whole, ITEM_BYTES, || Some(whole.matches(&**part).count()))
        }
        (
            "regex.split" | "regex.find_n" | "regex.find_all_string_submatch_n",
            [Text(pattern), Text(whole), ..],
        ) => estimate_match_bytes(whole, ITEM_BYTES * (pattern.matches('(').count() + 1), || {
            count_matches(pattern, whole)
        }),
        ("walk", [value]) => {
            let mut rest = left;
            subtract_costs(value, 0, &mut rest, &|_, depth| {
                2 * ITEM_BYTES + depth * size_of::<Value>()
            })?;
            Some(left - rest)
        }
        ("graph.reachable_paths", [graph, roots]) => get_length(graph)
            .checked_pow(2)?
            .checked_mul(get_length(roots).max(1) * size_of::<Value>()),
        ("net.cidr_contains_matches", [outers, inners]) => {
            count_items(outers).checked_mul(count_items(inners))
        }
        _ => Some(0),
    }
}

/// Returns `each` bytes for every match in `whole`. Matches are counted only if the total can be large.
fn estimate_match_bytes(
    whole: &str,
    each: usize,
    count: impl FnOnce() -> Option<usize>,
) -> Option<usize> {
    let most = (whole.len() + 1).saturating_mul(each);
    if most <= 1 << 20 { Some(0) } else { count()?.checked_mul(each) }
}

fn count_matches(pattern: &str, text: &str) -> Option<usize> {
    // The builtin itself fails on an invalid pattern.
    Some(get_regex(pattern).map_or(0, |regex| regex.find_iter(text).count()))
}

/// Estimates the length of `value` as text, up to `most`. Shared parts count each time they occur.
fn estimate_text_bytes(value: &Value, most: usize) -> Option<usize> {
    let mut rest = most;
    subtract_costs(value, 0, &mut rest, &|value, _| {
        16 + as_str(value).map_or(0, str::len)
            + iterate_fields(value).map(|(key, _)| get_length(key)).sum::<usize>()
    })?;
    Some(most - rest)
}

/// Subtracts from `rest` the cost of each part of `value`, which depends on the part and its depth.
fn subtract_costs(
    value: &Value,
    depth: usize,
    rest: &mut usize,
    cost: &impl Fn(&Value, usize) -> usize,
) -> Option<()> {
    *rest = rest.checked_sub(cost(value, depth)).filter(|_| depth < MAX_DEPTH)?;
    iterate_items(value).try_for_each(|child| subtract_costs(child, depth + 1, rest, cost))
}

fn get_length(value: &Value) -> usize {
    as_str(value).map_or_else(|| count_items(value), str::len)
}

fn get_distance(from: &Value, to: &Value) -> u64 {
    from.as_i64().ok().zip(to.as_i64().ok()).map_or(u64::MAX, |(from, to)| from.abs_diff(to))
}

const MAX_BYTES: usize = 128 << 20;
/// The most items that a builtin creates from a number.
const MAX_COUNT: u64 = 100_000;
/// The size of a short string in an array.
const ITEM_BYTES: usize = 64;
/// The largest width that `sprintf` accepts.
const MAX_WIDTH: usize = 1_000_000;
/// Bounds the stack.
const MAX_DEPTH: usize = 256;
const MAX_FOLDED_BYTES: usize = 16 << 20;
const LARGE_BYTES: usize = 1 << 20;
/// The items or bytes of an argument that count as one step toward the deadline.
const ITEMS_PER_STEP: usize = 16;

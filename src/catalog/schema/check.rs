//! Checks values against shapes, in a bounded number of steps.

use super::{
    ARRAY, BOOLEAN, FRACTION, INTEGER, MAX_HOPS, NULL, NULLABLE, OBJECT, STRING, Shape, UNCHECKED,
};
use crate::base::json::Json;
use crate::base::names::cut;

pub(super) struct Checker<'s> {
    shapes: &'s [Shape],
    steps_left: usize,
    /// The shapes being checked, from the outermost value inwards.
    open: Vec<usize>,
}

/// The path of a value, and the types that it should have.
pub(super) struct Mistyped(pub String, pub u8);

impl Mistyped {
    /// Only the start of a path is ever shown, so no more is carried.
    pub fn under(self, step: &str) -> Self {
        Self([".", cut(step), cut(&self.0)].concat(), self.1)
    }
}

fn count_values(value: &Json<'_>) -> usize {
    let members = value.members().iter().map(|(key, member)| key_steps(key) + count_values(member));
    1 + members.chain(value.items().iter().map(count_values)).sum::<usize>()
}

/// A key takes time to look up even where it has no schema, and a long one more.
fn key_steps(key: &str) -> usize {
    1 + key.len() / 256
}

impl<'s> Checker<'s> {
    /// Alternatives that nest can take exponential time, even for a small value.
    pub fn new(shapes: &'s [Shape], arguments: &Json<'_>) -> Self {
        let steps_left = (FREE_STEPS + STEPS_A_VALUE * count_values(arguments)).min(MAX_STEPS);
        Self { shapes, steps_left, open: Vec::new() }
    }

    pub fn value(&mut self, shape: usize, value: &Json<'_>) -> Result<(), Mistyped> {
        self.part(shape, value, self.open.len())
    }

    /// The shapes open for this same value begin at `start`.
    fn part(&mut self, index: usize, value: &Json<'_>, start: usize) -> Result<(), Mistyped> {
        let open = self.open.get(start..).unwrap_or_default();
        // A subtype that names its parent, which lists it in turn, adds nothing the second time.
        let Some(shape) = self.shapes.get(index).filter(|_| !open.contains(&index)) else {
            return Ok(());
        };
        if open.len() > MAX_HOPS || self.open.len() > MAX_OPEN || self.steps_left == 0 {
            return Err(Mistyped(String::new(), UNCHECKED));
        }
        self.steps_left -= 1;
        self.open.push(index);
        let outcome = self.shape(shape, value, start);
        self.open.pop();
        outcome
    }

    fn shape(&mut self, shape: &Shape, value: &Json<'_>, start: usize) -> Result<(), Mistyped> {
        let actual = match value {
            Json::Null if shape.types & NULLABLE != 0 => return Ok(()),
            Json::Null => NULL,
            Json::Bool(_) => BOOLEAN,
            Json::Number(_) if value.as_f64().is_some_and(|number| number.fract() == 0.0) => {
                INTEGER
            }
            Json::Number(_) => FRACTION,
            Json::String(_) => STRING,
            Json::Array(_) => ARRAY,
            Json::Object(_) => OBJECT,
        };
        (shape.types & actual != 0).ok_or(Mistyped(String::new(), shape.types))?;
        let is_keyed = !shape.properties.is_empty() || shape.other_properties.is_some();
        for (key, member) in if is_keyed { value.members() } else { &[] } {
            let left = self.steps_left.checked_sub(key_steps(key));
            self.steps_left = left.unwrap_or(0);
            left.ok_or(Mistyped(String::new(), UNCHECKED))?;
            if let Some(property) = shape.properties.get(&**key).copied().or(shape.other_properties)
            {
                self.value(property, member).map_err(|error| error.under(key))?;
            }
        }
        for (items, (index, item)) in
            shape.items.into_iter().cycle().zip(value.items().iter().enumerate())
        {
            self.value(items, item).map_err(|error| error.under(&index.to_string()))?;
        }
        shape.all.iter().try_for_each(|&part| self.part(part, value, start))?;
        let mut faults = Vec::new();
        for &part in &shape.any {
            let Err(fault) = self.part(part, value, start) else { return Ok(()) };
            faults.push(fault);
        }
        // The alternative that got furthest is most likely the one that was meant.
        faults.into_iter().max_by_key(|fault| fault.0.len()).map_or(Ok(()), Err)
    }
}

/// Bounds the stack, over all the levels of a value.
const MAX_OPEN: usize = 512;
const FREE_STEPS: usize = 20_000;
const STEPS_A_VALUE: usize = 200;
const MAX_STEPS: usize = 8_000_000;

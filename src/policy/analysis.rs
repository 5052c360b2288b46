//! Static analyses of a policy in the core language.

pub mod argument_types;
pub mod dead_rules;
pub mod guards;
pub mod input_aliases;
pub mod input_usage;
pub mod polarity;
pub mod rule_graph;

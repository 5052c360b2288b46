//! Plumbing that every step shares.

pub mod clock;
pub mod crypto;
pub mod files;
pub mod http;
pub mod json;
pub mod log;
pub mod memory_budget;
pub mod metrics;
pub mod names;
pub mod problems;
pub mod tls;
pub mod values;
pub mod work;
pub mod yaml;

/// A map with a fast, randomly seeded hasher.
pub type Map<K, V> = foldhash::HashMap<K, V>;
/// A set with a fast, randomly seeded hasher.
pub type Set<T> = foldhash::HashSet<T>;

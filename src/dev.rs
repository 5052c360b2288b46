//! Parts for trying toolgate out, used by the commands, the tests and the benchmarks.

pub mod bench;
pub mod client;
pub mod import;
pub mod issuer;
pub mod load;
pub mod portal;
pub mod rehearsal;
mod remedy;
pub mod sample;
pub mod starter;
pub mod who;

pub use crate::identity::signer;

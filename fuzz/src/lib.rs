//! What the targets share.

#[path = "../../tests/support/draft.rs"]
mod draft;
pub mod second_reader;
#[expect(clippy::new_without_default, reason = "it is written for tests, where it is private")]
#[path = "../../tests/support/world.rs"]
mod world;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub use self::draft::{Draft, Seen, Wire};
pub use self::world::{CONFIG, ISSUER, URL, World};

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
    RUNTIME.block_on(work)
}

/// The bytes before and after the first `mark`.
pub fn split<'a>(bytes: &'a [u8], mark: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = bytes.windows(mark.len()).position(|window| window == mark)?;
    Some((&bytes[..at], &bytes[at + mark.len()..]))
}

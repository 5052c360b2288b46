//! Work that must not hold up the checks beside it, or that must not be left half done.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Semaphore;

/// Whether [`aside`] frees the worker. A runtime of one thread has nobody to hand over to.
pub fn can_step_aside() -> bool {
    Handle::try_current().is_ok_and(|own| own.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Computes for a long while, with the worker's other tasks handed to another thread.
pub async fn aside<T>(work: impl FnOnce() -> T) -> T {
    // More at once than there are cores would only add to the memory in use.
    static TURNS: LazyLock<Semaphore> = LazyLock::new(|| {
        Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) + 1)
    });
    if !can_step_aside() {
        return work();
    }
    let _turn = TURNS.acquire().await;
    tokio::task::block_in_place(work)
}

/// Runs [`aside`] if `bytes` are enough to take a millisecond or so.
pub async fn aside_if_large<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < LARGE_BYTES { work() } else { Box::pin(aside(work)).await }
}

/// Runs the future in place, and in a task of its own from the moment that it is dropped.
pub fn to_the_end<F>(future: F) -> ToTheEnd<F>
where
    F: Future<Output: Send> + Send + 'static,
{
    ToTheEnd(Some(Box::pin(future)))
}

pub struct ToTheEnd<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send> Future for ToTheEnd<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out, so that a future that has ended or panicked is not run again.
        let Some(mut future) = self.0.take() else { return Poll::Pending };
        let polled = future.as_mut().poll(context);
        self.0 = polled.is_pending().then_some(future);
        polled
    }
}

impl<F: Future<Output: Send> + Send> Drop for ToTheEnd<F> {
    fn drop(&mut self) {
        if let Some(future) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(future);
        }
    }
}

pub const LARGE_BYTES: usize = 128 << 10;

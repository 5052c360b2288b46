//! Standard error, written by a thread of its own, so that a pipe that nobody reads stops no check.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use prometheus::IntCounter;

use crate::base::metrics;

/// Takes one whole message in each write.
pub(super) struct Outlet;

impl Write for Outlet {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        // Only the first in line waits, so a stall costs one wait and not one for each message.
        if let Some((written, 0)) = queue(message) {
            written.recv_timeout(WAIT).unwrap_or(());
        }
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives the messages that are queued a moment to be written, before the process exits.
pub fn flush() {
    queue(b"").inspect(|(written, _)| written.recv_timeout(WAIT_AT_EXIT).unwrap_or(()));
}

/// Returns what tells that it has been written, and how many messages are before it.
fn queue(message: &[u8]) -> Option<(mpsc::Receiver<()>, usize)> {
    let (done, written) = mpsc::channel();
    let before = UNWRITTEN.fetch_add(1, Relaxed);
    if QUEUE.try_send((message.to_vec(), done)).is_err() {
        UNWRITTEN.fetch_sub(1, Relaxed);
        DROPPED.inc();
        return None;
    }
    Some((written, before))
}

type Job = (Vec<u8>, mpsc::Sender<()>);

static QUEUE: LazyLock<mpsc::SyncSender<Job>> = LazyLock::new(|| {
    LazyLock::force(&DROPPED);
    let (queue, jobs) = mpsc::sync_channel::<Job>(MAX_UNWRITTEN);
    drop(std::thread::Builder::new().name("log".into()).spawn(move || {
        for (message, done) in jobs {
            io::stderr().write_all(&message).unwrap_or_else(|_| DROPPED.inc());
            UNWRITTEN.fetch_sub(1, Relaxed);
            done.send(()).unwrap_or(());
        }
    }));
    queue
});
static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: LazyLock<IntCounter> = LazyLock::new(|| {
    metrics::counter("toolgate_log_dropped_total", "Messages that standard error did not take.")
});

const WAIT: Duration = Duration::from_millis(20);
const WAIT_AT_EXIT: Duration = Duration::from_secs(1);
const MAX_UNWRITTEN: usize = 4096;

//! The thread that chains lines and writes them. It never gives a batch up.

use std::sync::mpsc::{self, TryRecvError};
use std::thread::Thread;
use std::time::Duration;

use tokio::sync::oneshot;

use super::ChainKey;
use super::chain::{Hasher, Head, Start};
use super::record::{Batch, KEPT_CAPACITY, torn_line};
use super::sink::Sink;
use crate::base::clock::Clock;
use crate::base::json::push_string;

pub(super) struct Job {
    pub batch: Batch,
    /// Gets the batch back, emptied, once all of it is written.
    pub done: oneshot::Sender<Batch>,
}

/// Hands batches to the thread, which ends once this is dropped.
///
/// A channel would wake the thread while holding a lock that the thread needs at once. On one core
/// that costs two more switches between them for each batch.
pub(super) struct Jobs {
    sender: Option<mpsc::Sender<Job>>,
    thread: Thread,
}

impl Jobs {
    pub fn send(&self, job: Job) {
        drop(self.sender.as_ref().map(|sender| sender.send(job)));
        self.thread.unpark();
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        self.sender = None;
        self.thread.unpark();
    }
}

fn next_job(queue: &mpsc::Receiver<Job>) -> Option<Job> {
    loop {
        match queue.try_recv() {
            Err(TryRecvError::Empty) => std::thread::park(),
            job => return job.ok(),
        }
    }
}

pub(super) struct Writer {
    sink: Sink,
    hasher: Hasher,
    head: Option<Head>,
    instance_member: String,
    buffer: String,
}

impl Writer {
    pub fn spawn(mut sink: Sink, key: Option<ChainKey>, instance: &str) -> Result<Jobs, String> {
        let mut instance_member = String::from(r#","instance":"#);
        push_string(&mut instance_member, instance);
        let damage = sink.damage.take();
        let mut writer = Self {
            head: sink.head,
            sink,
            hasher: Hasher::new(key.as_ref()),
            instance_member,
            buffer: String::new(),
        };
        let (sender, queue) = mpsc::channel::<Job>();
        let run = move || {
            if let Some(damage) = damage {
                let mut batch = Batch::default();
                batch.push(&torn_line(Clock::system().now(), &damage));
                writer.write(&batch).inspect(|&head| writer.sink.mark(head));
            }
            while let Some(Job { mut batch, done }) = next_job(&queue) {
                let head = writer.write(&batch);
                // Marked first, since the process may exit as soon as it hears of the last batch.
                head.inspect(|&head| writer.sink.mark(head));
                batch.clear();
                drop(done.send(batch));
            }
        };
        let thread = std::thread::Builder::new()
            .name("audit".into())
            .spawn(run)
            .map_err(|error| format!("cannot start the audit thread: {error}"))?;
        Ok(Jobs { sender: Some(sender), thread: thread.thread().clone() })
    }

    fn write(&mut self, batch: &Batch) -> Option<Head> {
        let mut reported = false;
        let mut wait = |error: std::io::Error| {
            if !std::mem::replace(&mut reported, true)
                && error.kind() != std::io::ErrorKind::WouldBlock
            {
                tracing::error!(cause = %error, "cannot write the audit log; retrying");
            }
            std::thread::sleep(RETRY_AFTER);
        };
        'file: loop {
            let Ok(opens_file) = self.sink.prepare().map_err(&mut wait) else { continue };
            let head = self.seal(batch, opens_file);
            let mut unwritten = self.buffer.as_bytes();
            while self.sink.write(&mut unwritten).map_err(&mut wait).is_err() {
                if self.sink.was_rotated() {
                    self.sink.take_back();
                    continue 'file;
                }
            }
            self.head = head;
            return head;
        }
    }

    /// Fills the buffer with the finished lines, and returns the last one's place in the chain.
    fn seal(&mut self, batch: &Batch, mut opens_file: bool) -> Option<Head> {
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_CAPACITY);
        batch.lines().fold(self.head, |head, line| {
            let start = self.buffer.len();
            self.buffer.extend([line, &self.instance_member]);
            match (head, std::mem::take(&mut opens_file)) {
                (None, _) => self.buffer.push_str(Start::Chain.member()),
                (Some(_), true) => self.buffer.push_str(Start::File.member()),
                (Some(_), false) => {}
            }
            Some(self.hasher.seal(&mut self.buffer, start, head))
        })
    }
}

const RETRY_AFTER: Duration = Duration::from_millis(20);

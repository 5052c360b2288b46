//! One ledger in the shared store. `ledger.lua` checks in each call that nothing of it was lost.

use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use prometheus::IntCounterVec;
use redis::{FromRedisValue, Script, ToRedisArgs};
use tokio::time::Instant;

use super::link::{Failure, Link};
use crate::base::clock::{Clock, SKEW};
use crate::base::metrics;
use crate::store::freshness::CLOCK_SLACK;

/// The keys and the script that every ledger of a kind has.
pub(super) struct Kind {
    pub name: &'static str,
    keys: &'static [&'static str],
    /// The server refuses it whole while it is out of memory.
    growing: Program,
    /// It runs in any case, and is told that there is no room.
    frugal: Program,
}

struct Program {
    text: String,
    hash: String,
}

impl Kind {
    /// In `code`, each key's name and each constant is a variable.
    pub fn new(
        name: &'static str,
        keys: &'static [&'static str],
        constants: &[(&str, i64)],
        code: &str,
    ) -> Self {
        let common =
            [("SKEW", SKEW), ("CLOCK_SLACK", CLOCK_SLACK), ("FAILOVER_SECONDS", FAILOVER_SECONDS)];
        let constants = common.iter().chain(constants);
        let constants = constants.map(|(name, value)| format!("local {name} = {value}\n"));
        let names = keys.iter().zip(2..).map(|(key, at)| format!("local {key} = KEYS[{at}]\n"));
        let variables: String = constants.chain(names).collect();
        let program = |flags: &str, no_room: bool| {
            let frame = include_str!("ledger.lua").replace("-- The kind's own code.", code);
            let text = format!("#!lua{flags}\nlocal NO_ROOM = {no_room}\n{variables}{frame}");
            Program { hash: Script::new(&text).get_hash().to_owned(), text }
        };
        Self { name, keys, growing: program("", false), frugal: program(" flags=allow-oom", true) }
    }
}

pub(super) struct Ledger {
    pub kind: &'static Kind,
    pub link: Arc<Link>,
    keys: Vec<String>,
    clock: Clock,
    seen: Mutex<Mark>,
}

/// How far a ledger had come.
#[derive(Clone, Copy, Default)]
struct Mark {
    /// Zero before the first answer.
    era: u32,
    calls: u64,
}

impl Ledger {
    pub fn new(kind: &'static Kind, tag: u16, link: &Arc<Link>, clock: &Clock) -> Self {
        RESETS.with_label_values(&[kind.name]);
        let key = |key| format!("{}:{{{tag}}}:{}:{key}", link.server.prefix, kind.name);
        let keys = ["state"].iter().chain(kind.keys).map(key).collect();
        Self { kind, link: Arc::clone(link), keys, clock: clock.clone(), seen: Mutex::default() }
    }

    pub fn era(&self) -> u32 {
        self.seen.lock().era
    }

    /// For a call that begins now.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.link.server.timeout
    }

    pub async fn read<T: FromRedisValue>(
        &self,
        operation: &str,
        arguments: &impl ToRedisArgs,
    ) -> Result<T, Failure> {
        Ok(self.run(&self.kind.frugal, operation, arguments, self.deadline()).await?.1)
    }

    pub async fn write<T: FromRedisValue>(
        &self,
        operation: &str,
        arguments: &impl ToRedisArgs,
    ) -> Result<T, Failure> {
        Ok(self.write_by(self.deadline(), operation, arguments).await?.1)
    }

    /// Returns the era too.
    pub async fn write_by<T: FromRedisValue>(
        &self,
        deadline: Instant,
        operation: &str,
        arguments: &impl ToRedisArgs,
    ) -> Result<(u32, T), Failure> {
        match self.run(&self.kind.growing, operation, arguments, deadline).await {
            // What needs no room, such as a revocation, must still work.
            Err(Failure::OutOfMemory) => {
                self.run(&self.kind.frugal, operation, arguments, deadline).await
            }
            answer => answer,
        }
    }

    /// For work that no check waits for. Returns the era too.
    pub async fn tend<T: FromRedisValue>(
        &self,
        operation: &str,
        arguments: &impl ToRedisArgs,
    ) -> Result<(u32, T), Failure> {
        let deadline = Instant::now() + self.link.server.patience();
        self.run(&self.kind.frugal, operation, arguments, deadline).await
    }

    async fn run<T: FromRedisValue>(
        &self,
        program: &Program,
        operation: &str,
        arguments: &impl ToRedisArgs,
        deadline: Instant,
    ) -> Result<(u32, T), Failure> {
        let before = *self.seen.lock();
        let command = |verb: &str, script: &str| {
            let mut command = redis::Cmd::with_capacity(16, 512);
            command.arg(verb).arg(script).arg(self.keys.len()).arg(&self.keys);
            command.arg((operation, self.clock.now().unix(), before.calls));
            command.arg(arguments);
            command
        };
        let mut answer = self.link.call(&command("EVALSHA", &program.hash), deadline).await;
        if matches!(answer, Err(Failure::NoScript)) {
            answer = self.link.call(&command("EVAL", &program.text), deadline).await;
        }
        let (era, calls, cause, answer): (u32, u64, String, T) = answer?;
        self.advance(before.era, Mark { era, calls }, &cause);
        Ok((era, answer))
    }

    /// Answers are handled out of order, so only one that is news may change the era.
    fn advance(&self, asked_in: u32, mark: Mark, cause: &str) {
        let mut seen = self.seen.lock();
        if seen.era == mark.era {
            seen.calls = seen.calls.max(mark.calls);
        } else if seen.era == asked_in {
            *seen = mark;
            drop(seen);
            if asked_in != 0 {
                let (store, ledger) = (&self.link.server, self.kind.name);
                tracing::warn!(%store, ledger, cause, "the store may have lost entries");
                RESETS.with_label_values(&[ledger]).inc();
                self.link.renewed.notify_one();
            }
        }
    }
}

static RESETS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Times that a ledger in the shared store may have lost entries.";
    metrics::counters("toolgate_store_resets_total", help, &["ledger"])
});

/// How long a former primary is assumed to accept writes after a failover.
const FAILOVER_SECONDS: i64 = 60;

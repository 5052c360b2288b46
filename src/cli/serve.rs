use std::num::NonZeroUsize;

use tokio::runtime::Builder;

use super::ConfigFlag;
use crate::base::{log, memory_budget};
use crate::config::{Loaded, load_when_complete};
use crate::serve::{Sidecar, Signals};

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    config: ConfigFlag,
    /// Pin every check to this one of the config's servers
    #[arg(long, value_name = "URL", env = "TOOLGATE_SERVER")]
    server: Option<String>,
    /// Threads that serve checks [default: the cores that the process may use, 4 at most]
    #[arg(long, env = "TOOLGATE_WORKERS")]
    workers: Option<NonZeroUsize>,
    /// Which replica this is, from 0. Any but the first refuses to start without a shared `store`
    #[arg(long, value_name = "INDEX", env = "TOOLGATE_REPLICA_INDEX", default_value_t = 0)]
    replica_index: u32,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", env = "TOOLGATE_LOG", default_value = "info")]
    log_level: tracing::Level,
    #[arg(long, value_name = "FORMAT", value_parser = ["json", "text"], default_value = "json")]
    log_format: String,
}

impl Serve {
    pub fn run(self) -> Result<bool, String> {
        log::start(self.log_level, self.log_format == "json");
        let Loaded { snapshot, problems, files } = load_when_complete(&self.config.config)?;
        let snapshot = snapshot.ok_or_else(|| format!("the config has errors\n{problems}"))?;
        if self.replica_index > 0 && !snapshot.settings.store.is_shared() {
            return Err(format!(
                "replica {} has no shared store, so a proof could be spent on each replica, and a revocation would hold at one; set `store`, or run one replica",
                self.replica_index
            ));
        }
        problems.list().iter().for_each(|problem| tracing::warn!(%problem, "config"));
        memory_budget::spawn_monitor(snapshot.settings.memory_limit)
            .map_err(|error| format!("cannot start the memory monitor: {error}"))?;

        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        // One worker is of this kind too, so that it can step aside for long work.
        let workers = self.workers.map_or(cores.min(4), NonZeroUsize::get);
        let runtime = Builder::new_multi_thread().worker_threads(workers).enable_all().build();
        let runtime = runtime.map_err(|error| error.to_string())?;
        let served = runtime.block_on(async {
            let signals = Signals::take()?;
            Sidecar::start(self.config.config, snapshot, files, self.server)?.run(signals).await?;
            Ok(true)
        });
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_background();
        log::flush();
        served
    }
}

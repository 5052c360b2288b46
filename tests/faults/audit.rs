//! The audit log, or the operator's log, cannot be written.

use std::fs::{self, File};
use std::io::{PipeWriter, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::json;

use crate::rounds;
use crate::site::{Site, drain, until_unready};
use crate::support::process::{Process, Sidecar};
use crate::support::{World, eventually};
use crate::traffic::{BEARER, Traffic};

const LOG: &str = "audit.jsonl";

/// Gives a line the default time.
async fn impatient_site(file: Option<&str>) -> Site {
    let mut world = World::new();
    world.set("/audit", json!({"file": file, "timeout": null}));
    Site::new(world).await
}

async fn until_stalled(traffic: &Traffic<'_>, gate: &Sidecar) {
    tokio::join!(until_unready(gate), traffic.sees(BEARER, "audit_unavailable"));
}

/// No file of the process can be written past this size. A write that crosses it is cut short.
fn limit_files(gate: &Sidecar, bytes: Option<u64>) {
    let limit = Rlimit { current: bytes, maximum: None };
    prlimit(Some(Pid::from_child(&gate.process.0)), Resource::Fsize, limit).unwrap();
}

/// Renames the log once it is there, and adds it to the list.
async fn rotate(site: &Site, files: &mut Vec<String>) {
    let (log, name) = (site.world.path(LOG), format!("audit.{}.jsonl", files.len()));
    eventually("the log is there", async || log.exists()).await;
    fs::rename(log, site.world.path(&name)).unwrap();
    files.push(name);
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_full_disk() {
    let site = impatient_site(Some(LOG)).await;
    let (gate, mut files) = (site.start().await, Vec::new());
    let soon = || Some(site.world.path(LOG).metadata().unwrap().len() + 20_000);
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            // Nothing at all can be written, not even the complaint, until room is made.
            limit_files(&gate, Some(0));
            until_stalled(traffic, &gate).await;
            limit_files(&gate, None);
            traffic.recovers().await;

            // A line is cut short, and the file is moved away to make room.
            limit_files(&gate, soon());
            until_stalled(traffic, &gate).await;
            rotate(&site, &mut files).await;
            eventually("a new log is begun", async || site.world.path(LOG).exists()).await;
            limit_files(&gate, None);
            traffic.recovers().await;
        }
    })
    .await;
    drain(gate).await;
    files.push(LOG.into());
    let reckoning = traffic.reckon_files(&files);
    assert_eq!((reckoning.chains, reckoning.uncorrected), (1, 0));
    assert!(reckoning.lines.iter().any(|line| line["kind"] == "correction"));
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_full_disk_and_then_kill_9_or_a_drain() {
    let site = impatient_site(Some(LOG)).await;
    let mut gate = site.start().await;
    let is_torn = || !site.world.read(LOG).ends_with('\n');
    let mut torn = 0;
    let traffic = Traffic::during(&site, async |traffic| {
        for signal in ["KILL", "TERM"].repeat(rounds()) {
            limit_files(&gate, Some(site.world.path(LOG).metadata().unwrap().len() + 20_000));
            until_stalled(traffic, &gate).await;
            gate.process.signal(signal);
            gate.process.exit().await;
            torn += usize::from(is_torn());
            gate = site.start().await;
            traffic.recovers().await;
        }
    })
    .await;
    let lines = traffic.reckon(gate).await.lines;
    assert_eq!(lines.iter().filter(|line| line["kind"] == "torn").count(), torn);
}

#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_rotated_file() {
    let site = Site::new(World::new()).await;
    let (gate, mut files) = (site.start().await, Vec::new());
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            for _ in 0..10 {
                rotate(&site, &mut files).await;
                // As logrotate's `create` does, unless the gate comes first.
                drop(File::create_new(site.world.path(LOG)));
                rotate(&site, &mut files).await;
            }
            traffic.recovers().await;
        }
    })
    .await;
    drain(gate).await;
    files.push(LOG.into());
    assert_eq!(traffic.reckon_files(&files).chains, 1);
    traffic.assert_no_valid_call_was_refused();
}

/// A pipe that outlives its writers, and a reader that copies it to a file.
struct Collector {
    pipe: PipeWriter,
    is_paused: Arc<AtomicBool>,
    copying: JoinHandle<()>,
}

impl Collector {
    fn start(site: &Site, name: &str) -> Self {
        let (mut reader, pipe) = std::io::pipe().unwrap();
        let (mut file, is_paused) = (File::create(site.world.path(name)).unwrap(), Arc::default());
        let paused: Arc<AtomicBool> = Arc::clone(&is_paused);
        let copying = thread::spawn(move || {
            let mut buffer = [0; 1 << 16];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                file.write_all(&buffer[..count]).unwrap();
                while paused.load(Relaxed) {
                    thread::sleep(Duration::from_millis(5));
                }
            }
        });
        Self { pipe, is_paused, copying }
    }

    fn pause(&self, is_paused: bool) {
        self.is_paused.store(is_paused, Relaxed);
    }

    /// Fills a paused pipe with empty lines.
    fn fill(&self) {
        let mut pipe = self.pipe.try_clone().unwrap();
        thread::spawn(move || pipe.write_all(&[b'\n'; 1 << 20]));
    }

    fn finish(self) {
        drop(self.pipe);
        self.copying.join().unwrap();
    }
}

async fn start_piped(site: &Site, out: &Collector, err: &Collector) -> Sidecar {
    let mut command = site.command();
    command.stdout(out.pipe.try_clone().unwrap()).stderr(err.pipe.try_clone().unwrap());
    site.adopt(Process(command.spawn().unwrap())).await
}

/// A container's log collector that hangs takes both streams with it.
#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn blocked_pipes() {
    let site = impatient_site(None).await;
    let [out, err] = [LOG, "toolgate.err"].map(|name| Collector::start(&site, name));
    let gate = start_piped(&site, &out, &err).await;
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            err.pause(true);
            err.fill();
            out.pause(true);
            until_stalled(traffic, &gate).await;
            out.pause(false);
            // Calls do not need the operator's log.
            traffic.recovers().await;
            err.pause(false);
        }
    })
    .await;
    drain(gate).await;
    out.finish();
    err.finish();
    let reckoning = traffic.reckon_files(&[LOG.into()]);
    assert_eq!((reckoning.chains, reckoning.uncorrected), (1, 0));
    assert!(site.world.read("toolgate.err").contains("the audit log can be written again"));
}

/// The next process writes to the same pipe, as under a supervisor.
#[tokio::test]
#[ignore = "needs Envoy: run tests/run"]
async fn a_blocked_pipe_and_then_kill_9() {
    let site = impatient_site(None).await;
    let [out, err] = [LOG, "toolgate.err"].map(|name| Collector::start(&site, name));
    let mut gate = start_piped(&site, &out, &err).await;
    let traffic = Traffic::during(&site, async |traffic| {
        for _ in 0..rounds() {
            out.pause(true);
            until_stalled(traffic, &gate).await;
            gate.process.0.kill().unwrap();
            gate.process.exit().await;
            out.pause(false);
            gate = start_piped(&site, &out, &err).await;
            traffic.recovers().await;
        }
    })
    .await;
    drain(gate).await;
    out.finish();
    assert_eq!(traffic.reckon_files(&[LOG.into()]).chains, 1 + rounds() as u64);
}

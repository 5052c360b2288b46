//! Child processes, and the real binary as one.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use serde_json::Value;

use super::{World, eventually};

pub const BINARY: &str = env!("CARGO_BIN_EXE_toolgate");

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    /// Its output goes to `NAME.out` and `NAME.err` in `folder`, where it also runs.
    pub fn spawn(command: &mut Command, folder: &Path, name: &str) -> Self {
        let file = |ending: &str| File::create(folder.join(format!("{name}.{ending}"))).unwrap();
        let child = command
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(file("out"))
            .stderr(file("err"))
            .spawn();
        Self(child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")))
    }

    pub fn signal(&self, name: &str) {
        let sent = Command::new("sh")
            .args(["-c", r#"kill -s "$0" "$1""#, name, &self.0.id().to_string()])
            .status();
        assert!(sent.unwrap().success());
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", async || self.0.try_wait().unwrap().is_some()).await;
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

/// `toolgate serve`.
pub struct Sidecar {
    pub process: Process,
    pub ext_authz: String,
    pub admin: SocketAddr,
    pub proxy: Option<SocketAddr>,
    pub portal: Option<SocketAddr>,
}

impl Sidecar {
    pub async fn start(world: &World, flags: &[&str]) -> Self {
        let mut command = Command::new(BINARY);
        command.args(["serve", "--log-level", "trace"]).args(flags);
        Self::adopt(Process::spawn(&mut command, world.dir.path(), "toolgate"), world.dir.path())
            .await
    }

    /// Waits until a process that logs to `toolgate.err` listens.
    pub async fn adopt(mut process: Process, folder: &Path) -> Self {
        let mut listening = None;
        eventually("toolgate listens", async || {
            let log = std::fs::read_to_string(folder.join("toolgate.err")).unwrap();
            assert!(process.0.try_wait().unwrap().is_none(), "toolgate exited: {log}");
            listening = log
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                .find(|line| line["message"] == "listening");
            listening.is_some()
        })
        .await;
        let address = |key: &str| listening.as_ref().unwrap()[key].as_str().unwrap().to_owned();
        let optional = |key: &str| listening.as_ref().unwrap()[key].as_str()?.parse().ok();
        Self {
            process,
            ext_authz: address("ext_authz"),
            admin: address("admin").parse().unwrap(),
            proxy: optional("proxy"),
            portal: optional("portal"),
        }
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        let response = super::servers::get(self.admin, path).await.unwrap();
        (response.status, response.body)
    }

    /// The value of one series, such as `name{label="x"}`, or 0.
    pub async fn metric(&self, series: &str) -> f64 {
        let (_, metrics) = self.get("/metrics").await;
        metrics
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0.0)
    }
}

pub struct Output {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Output {
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, 0, "{}{}", self.out, self.err);
        self.out
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out)
            .unwrap_or_else(|_| panic!("not JSON: {}{}", self.out, self.err))
    }
}

/// Runs a command to its end. Its words are split at spaces; `more` is passed as it is.
pub fn toolgate(folder: &Path, words: &str, more: &[&str]) -> Output {
    run(Command::new(BINARY).current_dir(folder).args(words.split_whitespace()).args(more))
}

pub fn run(command: &mut Command) -> Output {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        code: output.status.code().unwrap(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

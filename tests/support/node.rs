//! The TypeScript peers in `tests/peers`.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::eventually;
use super::peers::program;
use super::process::Process;

/// Node on a file of `tests/peers`.
pub fn node(script: &str) -> Command {
    let mut command = Command::new(program("node/bin/node"));
    command.arg(format!("{}/tests/peers/{script}", env!("CARGO_MANIFEST_DIR")));
    command
}

/// Starts a server that prints where it listens, and waits for that line.
pub async fn serve(command: &mut Command, folder: &Path, name: &str) -> (Process, String) {
    let mut process = Process::spawn(command, folder, name);
    let read = |ending| std::fs::read_to_string(folder.join(format!("{name}.{ending}"))).unwrap();
    eventually(&format!("{name} listens"), async || {
        assert!(process.0.try_wait().unwrap().is_none(), "{name} exited: {}", read("err"));
        read("out").ends_with('\n')
    })
    .await;
    (process, read("out").lines().last().unwrap().to_owned())
}

/// The official TypeScript client. `mcp_client.ts` describes its options, commands and lines.
pub struct McpClient {
    /// The line about the connection.
    pub connected: Value,
    process: Process,
    lines: mpsc::UnboundedReceiver<String>,
}

impl McpClient {
    /// The server's configured `url` must be the one in `options`: Node cannot send another `Host`.
    pub async fn start(options: Value) -> Self {
        let mut command = node("mcp_client.ts");
        command.arg(options.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process(command.spawn().unwrap());
        let output = BufReader::new(process.0.stdout.take().unwrap());
        let (sender, lines) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut client = Self { connected: Value::Null, process, lines };
        client.connected = client.receive().await;
        client
    }

    /// The same, for a connection that must succeed.
    pub async fn connect(options: Value) -> Self {
        let client = Self::start(options).await;
        assert!(client.connected["result"].is_object(), "{:#}", client.connected);
        client
    }

    pub async fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.request("tools/call", json!({"name": tool, "arguments": arguments})).await
    }

    pub async fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({"method": method, "params": params})).await
    }

    /// Sends a command or the answer to an elicitation, and gives the next line.
    pub async fn send(&mut self, line: Value) -> Value {
        writeln!(self.process.0.stdin.as_mut().unwrap(), "{line}").unwrap();
        self.receive().await
    }

    pub async fn receive(&mut self) -> Value {
        let line = tokio::time::timeout(std::time::Duration::from_secs(90), self.lines.recv());
        let line = line.await.expect("the client is silent").expect("the client exited");
        serde_json::from_str(&line).unwrap()
    }
}

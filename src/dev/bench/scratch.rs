//! A gate on the operator's config whose every write goes to a temporary folder.

use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use serde_json::json;
use tempfile::TempDir;
use tokio::sync::oneshot;

use crate::base::files::Files;
use crate::config::{Address, Snapshot, Trial};
use crate::dev::signer::Signer;
use crate::serve::Sidecar;

pub struct Scratch {
    pub(super) snapshot: Snapshot,
    pub(super) folder: TempDir,
    path: PathBuf,
}

pub struct Serving {
    pub address: Address,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Scratch {
    /// `real` is the config at `path`. With `issuer`, that key stands in for every issuer's.
    pub fn load(
        (path, real): (&Path, &Snapshot),
        issuer: Option<&Signer>,
        caches: bool,
    ) -> Result<Self, String> {
        let unwritable = |error| format!("cannot write a temporary file: {error}");
        let folder = TempDir::with_prefix("toolgate-bench-").map_err(unwritable)?;
        let keys = folder.path().join("keys.json");
        let published = Vec::from_iter(issuer.map(Signer::published));
        std::fs::write(&keys, json!({"keys": published}).to_string()).map_err(unwritable)?;
        let trial = Trial { folder: folder.path(), keys: issuer.map(|_| &*keys), caches };
        let snapshot = trial.load(path, &real.settings.store.state_dir)?;
        Ok(Self { snapshot, folder, path: path.to_owned() })
    }

    /// Serves on a thread of its own, as `serve --workers 1` does.
    pub async fn serve(self) -> Result<Serving, String> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| error.to_string())?;
        let ((tell, told), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let Self { snapshot, folder, path } = self;
        let serve = async move {
            // No file is watched, since a reload would bring in the config as it really is.
            let files = Files::beside(&path);
            match Sidecar::start(path, snapshot, files, None) {
                Err(cause) => drop(tell.send(Err(cause))),
                Ok(sidecar) => {
                    drop(tell.send(Ok(sidecar.ext_authz.clone())));
                    stopped.await.unwrap_or(());
                    sidecar.drain().await;
                }
            }
        };
        let thread = std::thread::spawn(move || {
            runtime.block_on(serve);
            runtime.shutdown_background();
            drop(folder);
        });
        let address = told.await.map_err(|_| "the gate did not start")??;
        Ok(Serving { address, stop, thread })
    }
}

impl Serving {
    /// Ends once the temporary files are gone.
    pub async fn stop(self) {
        drop(self.stop);
        // The gate waits for this runtime to close its connections, so this must not block.
        drop(tokio::task::spawn_blocking(|| self.thread.join()).await);
    }
}

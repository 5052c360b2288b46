//! Every client that has been an agent, so that removing one never makes it a person.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::base::files::{read_text, write_private};

pub struct AgentHistory {
    file: PathBuf,
    clients: Mutex<BTreeSet<ClientKey>>,
}

impl AgentHistory {
    pub fn open(state_dir: &Path) -> Result<Self, String> {
        let file = state_dir.join("agents.json");
        let unreadable = |cause: String| format!("cannot read `{}`: {cause}", file.display());
        let clients = match file.try_exists().map_err(|error| unreadable(error.to_string()))? {
            false => BTreeSet::new(),
            true => match serde_json::from_str(&read_text(&file)?) {
                Ok(Stored { version: FORMAT_VERSION, clients }) => clients,
                Ok(Stored { version, .. }) => {
                    return Err(unreadable(format!("format {version} needs a newer toolgate")));
                }
                Err(error) => return Err(unreadable(format!("{error}; restore it from a backup"))),
            },
        };
        Ok(Self { file, clients: Mutex::new(clients) })
    }

    pub fn clients(&self) -> BTreeSet<ClientKey> {
        self.clients.lock().clone()
    }

    /// Makes `clients` the history, on disk before it takes effect.
    pub fn save(&self, clients: &BTreeSet<ClientKey>) -> Result<(), String> {
        let mut known = self.clients.lock();
        if *known != *clients {
            let stored = Stored { version: FORMAT_VERSION, clients: clients.clone() };
            serde_json::to_vec_pretty(&stored)
                .map_err(std::io::Error::from)
                .and_then(|json| write_private(&self.file, &json))
                .map_err(|error| {
                    let file = self.file.display();
                    format!("cannot write `{file}`: {error}; set `state_dir` to a writable folder")
                })?;
            *known = stored.clients;
        }
        Ok(())
    }
}

/// A client id means nothing without its issuer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClientKey {
    pub issuer: String,
    pub client_id: String,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(default)]
    clients: BTreeSet<ClientKey>,
}

const FORMAT_VERSION: u32 = 1;

//! Stores the RFC 7592 credentials that an issuer has replaced in a response.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::base::Map;
use crate::denial::Denial;
use crate::gate::Gate;
use crate::identity::{Managed, Registration, State};

/// By registry key, the number of the newest credentials that this replica has received.
#[derive(Default)]
pub struct CredentialSequences(Mutex<Map<String, u64>>);

/// New credentials, and the stored ones that they supersede.
struct Rotation {
    key: String,
    sequence: u64,
    superseded: Managed,
    current: Managed,
}

impl Gate {
    /// Stores the URI and the token of `current` if they differ from those in `before`.
    ///
    /// The old ones may be void, so a failed write is retried until it succeeds or is outdated.
    pub(super) async fn store_credentials(
        self: &Arc<Self>,
        before: &Registration,
        current: Managed,
    ) {
        if before.managed().is_none_or(|managed| has_same_credentials(managed, &current)) {
            return;
        }
        let key = Registration::key(&before.client.issuer, &before.client.client_id);
        let stored = self.registration(&key).and_then(|(stored, _)| stored.managed().cloned());
        // The client may have been registered again while the issuer responded.
        let Some(superseded) = stored else { return };
        let sequence = *(self.credential_sequences.0.lock().entry(key.clone()))
            .and_modify(|sequence| *sequence += 1)
            .or_default();
        let rotation = Rotation { key, sequence, superseded, current };
        if self.write_rotation(&rotation).await.is_ok() {
            return;
        }
        let gate = Arc::clone(self);
        tokio::spawn(async move {
            while gate.write_rotation(&rotation).await.is_err() {
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        });
    }

    /// Writes nothing if newer credentials have been received or stored.
    async fn write_rotation(&self, rotation: &Rotation) -> Result<(), Denial> {
        let Rotation { key, sequence, superseded, current } = rotation;
        if self.credential_sequences.0.lock().get(key) != Some(sequence) {
            return Ok(());
        }
        let Some((mut registration, version)) = self.registration(key) else { return Ok(()) };
        let State::Registered(registered) = &mut registration.state else { return Ok(()) };
        let stored = registered.managed.as_mut();
        let Some(stored) = stored.filter(|stored| has_same_credentials(stored, superseded)) else {
            return Ok(());
        };
        // An update may have changed `stored.metadata` since `current` was received.
        (stored.uri, stored.token) = (current.uri.clone(), current.token.clone());
        self.write_registration(&registration, version + 1).await
    }
}

fn has_same_credentials(left: &Managed, right: &Managed) -> bool {
    left.uri == right.uri && left.token == right.token
}

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

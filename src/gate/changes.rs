//! Writes to the registry, and the audit lines of changes that people make.

use serde_json::{Value, json};

use super::Gate;
use crate::denial::{Denial, Reason};
use crate::identity::Token;
use crate::store::Entry;

impl Gate {
    /// A change that gives rights must follow the version that it saw. One that takes them away
    /// carries the time, so that no older history, such as a returning replica's, outranks it.
    pub(super) fn version_after(&self, known: u64, takes_away: bool) -> u64 {
        let millis = u64::try_from(self.clock.now().micros() / 1000).ok().filter(|_| takes_away);
        millis.unwrap_or(0).max(known + 1)
    }

    pub(super) async fn register(&self, entry: Entry) -> Result<(), Denial> {
        Reason::EntryChanged.unless(self.store.register(entry).await?)
    }

    /// A shared store that gave no answer may have made the change all the same.
    pub(super) async fn record_attempt(
        &self,
        kind: &str,
        mut members: Value,
        failure: Option<&Denial>,
    ) {
        if let (Some(denial), Some(members)) = (failure, members.as_object_mut()) {
            if denial.reason != Reason::StoreUnavailable
                || !self.snapshot().settings.store.is_shared()
            {
                return;
            }
            members.insert("confirmed".into(), false.into());
        }
        self.audit.record_change(self.clock.now(), kind, &members).await;
    }
}

/// Who made a change, for the audit log.
pub(super) fn actor(token: &Token) -> Value {
    json!({"issuer": token.issuer.name, "subject": token.subject, "client": token.client})
}

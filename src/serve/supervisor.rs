//! Detects a task that ends while the process should be serving.

use std::future::pending;

use tokio::task::{self, JoinSet};

use crate::base::Map;

/// Named tasks that must run until they are told to stop.
#[derive(Default)]
pub(super) struct Supervisor {
    tasks: JoinSet<()>,
    names: Map<task::Id, &'static str>,
}

impl Supervisor {
    pub fn spawn(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.names.insert(self.tasks.spawn(task).id(), name);
    }

    /// Waits until a task returns or panics, and returns its name.
    pub async fn wait_for_exit(&mut self) -> &'static str {
        let id = match self.tasks.join_next_with_id().await {
            Some(Ok((id, ()))) => id,
            Some(Err(error)) => error.id(),
            None => pending().await,
        };
        self.names.get(&id).copied().unwrap_or_default()
    }

    /// Waits until every task has returned or panicked.
    pub async fn join_all(&mut self) {
        while self.tasks.join_next().await.is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_returns_or_panics_is_reported_by_name() {
        let mut supervisor = Supervisor::default();
        supervisor.spawn("running", pending());
        supervisor.spawn("returned", async {});
        assert_eq!(supervisor.wait_for_exit().await, "returned");
        supervisor.spawn("panicked", async { std::panic::resume_unwind(Box::new(())) });
        assert_eq!(supervisor.wait_for_exit().await, "panicked");
    }
}

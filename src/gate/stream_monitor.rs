//! Keeps an open response stream subject to expiry, revocation, access rules and policy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::judge::evaluate_protocol_message;
use super::token_renewal::RenewalSlot;
use super::{Exchange, Gate};
use crate::call::Mode;
use crate::denial::{Denial, Reason};

/// The clock may step and a policy may depend on the time, so events alone are not enough.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Consecutive checks for which the policy or the issuer may be unavailable.
const MAX_FAILED_CHECKS: u8 = 5;

pub struct StreamMonitor {
    gate: Arc<Gate>,
    exchange: Exchange,
    /// True until the result of the call has passed. Always false for a long-lived stream.
    is_result_pending: Arc<AtomicBool>,
    renewal_slot: Option<RenewalSlot>,
}

impl StreamMonitor {
    pub fn new(gate: Arc<Gate>, exchange: Exchange, is_result_pending: Arc<AtomicBool>) -> Self {
        Self { gate, exchange, is_result_pending, renewal_slot: None }
    }

    /// Completes with the reason for which the stream must end.
    pub async fn wait_for_denial(mut self) -> Denial {
        if !self.is_result_pending.load(Ordering::Relaxed) {
            // Boxed, like the check, so that an idle stream does not hold the memory for it.
            self.renewal_slot = Box::pin(RenewalSlot::open(&self.gate, &self.exchange)).await;
        }
        let mut generation = self.exchange.token.registry_generation;
        let mut failed_check_count = 0;
        loop {
            self.wait_for_change(generation).await;
            generation = self.gate.store.registry.generation();
            match Box::pin(self.check()).await {
                Ok(()) => failed_check_count = 0,
                Err(denial) if is_transient(&denial) && failed_check_count < MAX_FAILED_CHECKS => {
                    failed_check_count += 1;
                }
                Err(denial) => return denial,
            }
        }
    }

    async fn wait_for_change(&self, registry_generation: u64) {
        let (now, expires) = (self.gate.now(), self.exchange.token.expires());
        let timeout =
            if now < expires { expires.since(now).min(CHECK_INTERVAL) } else { CHECK_INTERVAL };
        tokio::select! {
            () = self.gate.store.registry.changed(registry_generation) => {}
            () = self.gate.reloaded.notified() => {}
            () = tokio::time::sleep(timeout) => {}
        }
    }

    async fn check(&mut self) -> Result<(), Denial> {
        let (snapshot, now) = (self.gate.snapshot(), self.gate.now());
        self.gate.store.check_current()?;
        if now >= self.exchange.token.expires() {
            self.extend_past_expiry(snapshot.max_call_duration).await?;
        }
        let exchange = &mut self.exchange;
        let server =
            snapshot.servers.named(&exchange.server.url).map_err(|_| Reason::ServerUnknown)?;
        if server.mode == Mode::Observe {
            return Ok(());
        }
        exchange.token =
            snapshot.identity.revalidate(&exchange.token, server, exchange.began, now).await?;
        let token = &*exchange.token;
        match &exchange.saved_request {
            Some(saved) => {
                saved
                    .reauthorize(&snapshot, server, token, exchange.http_method.as_str(), now)
                    .await
            }
            None => evaluate_protocol_message(&snapshot.access, server, token)
                .map(drop)
                .map_err(|refusal| refusal.denial),
        }
    }

    /// An authorized call gets its result. A session's stream continues with a newer token.
    async fn extend_past_expiry(&mut self, max_call_duration: Duration) -> Result<(), Denial> {
        let call_duration = self.gate.now().since(self.exchange.began);
        if self.is_result_pending.load(Ordering::Relaxed) && call_duration < max_call_duration {
            return Ok(());
        }
        let slot = self.renewal_slot.as_ref().ok_or(Reason::TokenExpired)?;
        let renewal = slot.find_newer_exchange().await.ok_or(Reason::TokenExpired)?;
        (self.exchange.token, self.exchange.began) = (renewal.token, renewal.began);
        Ok(())
    }
}

fn is_transient(denial: &Denial) -> bool {
    matches!(
        denial.reason,
        Reason::PolicyUnavailable | Reason::IssuerUnavailable | Reason::Overloaded
    )
}

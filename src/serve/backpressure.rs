//! Charges the transport buffers of a large streamed response to the memory budget.

use bytes::Bytes;

use crate::base::memory_budget::{BudgetExhausted, Pool, Reservation};

/// If its client stops reading, a large response fills every buffer on its path.
#[derive(Default)]
pub(super) struct Backpressure {
    sent_bytes: usize,
}

impl Backpressure {
    /// Waits until the budget has room for those buffers. The returned chunk holds the reservation.
    pub async fn reserve_buffers(&mut self, chunk: Bytes) -> Result<Bytes, BudgetExhausted> {
        let is_response_large = self.sent_bytes > UNRESERVED_BYTES;
        self.sent_bytes = self.sent_bytes.saturating_add(chunk.len());
        if !is_response_large || chunk.len() < MIN_CHUNK_BYTES {
            return Ok(chunk);
        }
        let mut reservation = Reservation::new(Pool::Streaming);
        reservation.grow(TRANSPORT_BUFFER_BYTES).await?;
        Ok(reservation.attach(chunk))
    }
}

/// The start of a response, which the kernel's socket buffer takes without blocking.
const UNRESERVED_BYTES: usize = 64 << 10;
/// Smaller chunks, such as progress events, do not make a read buffer grow.
const MIN_CHUNK_BYTES: usize = 4 << 10;
/// A read buffer or HTTP/2 stream window, and a write buffer.
const TRANSPORT_BUFFER_BYTES: usize = 192 << 10;

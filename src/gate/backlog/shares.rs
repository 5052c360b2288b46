//! Tells the callers who cause an overload from those who merely meet it.

use crate::base::crypto::Digest;

/// How many of the latest checks each caller sent. All whose tokens are unknown count as one.
pub(super) struct Shares {
    counts: Box<[u16; 2 * BUCKETS]>,
    /// The logarithm of the sender's count, averaged over the latest checks.
    typical: f32,
    since_halved: u16,
}

impl Shares {
    pub fn new() -> Self {
        Self { counts: Box::new([0; _]), typical: 0.0, since_halved: 0 }
    }

    /// Counts the check, and tells whether the typical check's sender sends four times as many.
    pub fn is_modest(&mut self, caller: Option<Digest>) -> bool {
        self.since_halved = (self.since_halved + 1) % HALVE_EVERY;
        if self.since_halved == 0 {
            self.counts.iter_mut().for_each(|count| *count /= 2);
            self.typical -= 1.0;
        }
        // The lower of two counts, since a bucket may be another caller's too.
        let Digest([a, b, c, d, ..]) = caller.unwrap_or(Digest([0; _]));
        let counts = [(0, [a, b]), (BUCKETS, [c, d])].map(|(row, bytes)| {
            let bucket = row + usize::from(u16::from_be_bytes(bytes)) % BUCKETS;
            self.counts.get_mut(bucket).map_or(0, |count| {
                *count += 1;
                *count
            })
        });
        let own = f32::from(counts[0].min(counts[1])).log2();
        self.typical += (own - self.typical) / 128.0;
        own + 2.0 <= self.typical
    }
}

const BUCKETS: usize = 4096;
const HALVE_EVERY: u16 = 8192;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_is_modest_beside_a_flood_and_not_among_its_equals() {
        let caller = |number: u32| Some(Digest::of(&number.to_be_bytes()));
        for flooder in [None, caller(100)] {
            let mut shares = Shares::new();
            for turn in 0..10_000 {
                assert!((0..9).all(|_| !shares.is_modest(flooder)));
                assert!(shares.is_modest(caller(turn % 20)) || turn < 20);
            }
            for turn in 0..100_000 {
                shares.is_modest(caller(turn % 20));
            }
            assert!((0..20).all(|number| !shares.is_modest(caller(number))));
            assert!(shares.is_modest(flooder));
        }
    }
}

//! A rate shared through the store, by the generic cell rate algorithm.
//!
//! An entry is one number: the time by which everything spent so far will have been paid for.
//! It expires after that time, so an idle budget takes no room.

use std::time::Duration;

use amqplug_sdk::clock;
use amqplug_sdk::store::{self, StoreError};

/// Each lost race means that another worker got through, so this is all but never reached.
const MAX_TRIES: u32 = 100;

pub struct Budget<'a> {
    pub key: &'a str,
    /// Units a second.
    pub rate: f64,
    /// How much unused time may be saved up.
    pub burst: Duration,
    pub max_wait: Duration,
    /// Nobody will wait as told, so a debt would grow without end, and fall due when the mode changes.
    pub shadow: bool,
}

impl Budget<'_> {
    /// Reserves `amount`, and says how long to wait before using it.
    pub fn spend(&self, amount: u64) -> Result<Duration, StoreError> {
        let cost = Duration::from_nanos((amount as f64 * 1e9 / self.rate) as u64);
        let mut wait = Duration::ZERO;
        for _ in 0..MAX_TRIES {
            let now = Duration::from_micros(clock::monotonic_micros());
            let entry = store::get(self.key);
            let paid_at = entry.as_deref().and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes);
            let owed = Duration::from_nanos(paid_at).saturating_sub(now);
            // What costs more than the whole burst goes when nothing is owed, and is paid for afterwards.
            wait = owed.saturating_sub(self.burst.saturating_sub(cost));
            if wait > self.max_wait || (self.shadow && !wait.is_zero()) {
                // Not charged, or a flood would be paid for long after it had ended.
                return Ok(wait.min(self.max_wait));
            }
            let paid_at = u64::try_from((now + owed + cost).as_nanos()).unwrap_or(u64::MAX);
            let lifetime = owed + cost + Duration::from_secs(1);
            if store::compare_and_set(self.key, entry.as_deref(), &paid_at.to_le_bytes(), Some(lifetime))? {
                break;
            }
        }
        Ok(wait)
    }
}

//! The time. `Instant::now` and `SystemTime::now` panic on `wasm32-unknown-unknown`; use these.

use std::time::Duration;

use crate::{Millis, host};

/// Microseconds since some fixed moment, the same for all workers. It never goes back.
pub fn monotonic_micros() -> u64 {
    host::clock::monotonic_micros()
}

/// Milliseconds since 1970.
pub fn unix_millis() -> u64 {
    host::clock::unix_millis()
}

/// A duration as verdicts take it, rounded up.
pub fn millis(duration: Duration) -> Millis {
    duration.as_secs().saturating_mul(1000).saturating_add(duration.subsec_nanos().div_ceil(1_000_000).into())
}

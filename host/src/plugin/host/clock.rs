//! The `clock` import.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use amqplug_core::Time;

use super::Host;
use crate::plugin::bindings::clock;

/// Not 0, which guests like to use for "never".
const MANUAL_START: Duration = Duration::from_secs(1);

pub enum Clock {
    /// Counts from the moment that the workers count from.
    Running(Instant),
    /// Moves only when told to, so that test cases repeat exactly.
    Manual { started: SystemTime, micros: AtomicU64 },
}

impl Clock {
    pub fn manual() -> Self {
        Self::manual_from(SystemTime::now())
    }

    pub fn manual_from(started: SystemTime) -> Self {
        Self::Manual { started, micros: AtomicU64::new(MANUAL_START.as_micros() as u64) }
    }

    pub fn now(&self) -> Time {
        match self {
            Self::Running(epoch) => epoch.elapsed(),
            Self::Manual { micros, .. } => Duration::from_micros(micros.load(Relaxed)),
        }
    }

    pub fn advance(&self, by: Duration) {
        if let Self::Manual { micros, .. } = self {
            micros.fetch_add(by.as_micros() as u64, Relaxed);
        }
    }
}

impl clock::Host for Host {
    fn monotonic_micros(&mut self) -> u64 {
        self.version.shared.clock.now().as_micros() as u64
    }

    fn unix_millis(&mut self) -> u64 {
        let now = match &self.version.shared.clock {
            Clock::Running(_) => SystemTime::now(),
            manual @ Clock::Manual { started, .. } => *started + (manual.now() - MANUAL_START),
        };
        now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }
}

//! Bounds what one plugin has open on one worker: its calls and its marks, with their notes and messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::plugin::fault::Fault;

/// What a call or a mark takes beyond its note and its message.
const OVERHEAD: u64 = 512;

/// They pass from one version to the next. They are apart, since it often takes a call to end a mark.
#[derive(Clone, Default)]
pub struct Quotas {
    pub calls: Quota,
    pub marks: Quota,
}

#[derive(Clone, Default)]
pub struct Quota(Arc<AtomicU64>);

pub struct Permit {
    used: Arc<AtomicU64>,
    bytes: u64,
    /// There is room only to say that there was none.
    pub is_busy: bool,
}

impl Quota {
    /// A single message may be of any size. The refusals that have yet to be delivered have a bound too.
    pub fn take(&self, limit: u64, note: usize, message: u64) -> Result<Permit, Fault> {
        let (used, fixed) = (self.0.load(Relaxed), OVERHEAD + note as u64);
        let is_busy = used > 0 && used + fixed + message > limit;
        let bytes = if is_busy { fixed } else { (fixed + message).min(limit) };
        if used + bytes > 2 * limit {
            return Err(Fault::invalid("it goes on making calls or marks although it has too much open"));
        }
        self.0.fetch_add(bytes, Relaxed);
        Ok(Permit { used: self.0.clone(), bytes, is_busy })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_it_is_busy_and_past_twice_that_a_fault() {
        let quota = Quota::default();
        let permits: Vec<_> = std::iter::from_fn(|| quota.take(4096, 0, 512).ok()).collect();
        assert_eq!((permits.iter().filter(|permit| !permit.is_busy).count(), permits.len()), (4, 12));
        drop(permits);
        let large = quota.take(4096, 0, 1 << 30).unwrap();
        assert!(!large.is_busy && quota.take(4096, 0, 0).unwrap().is_busy);
    }
}

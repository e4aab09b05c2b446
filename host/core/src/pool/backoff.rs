//! What a pool has learned from its dials that failed.

use std::time::Duration;

use crate::id::Time;
use crate::upstream::Upstream;

/// After a failed dial, for how long an existing link beats another try.
const FAILURE_MEMORY: Duration = Duration::from_secs(1);
/// The backoff when no plugin has an opinion.
pub const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Backoff {
    /// In a row.
    refusals: u32,
    retry_at: Time,
    paused_until: Time,
    failed_until: Time,
    last_dial_failed: bool,
    /// Upstreams to try first and last.
    preferred: Option<String>,
    avoided: Option<String>,
}

impl Backoff {
    /// When held clients may try again.
    pub fn retry_at(&self) -> Time {
        self.retry_at
    }

    pub fn set_retry_at(&mut self, at: Time) {
        self.retry_at = at;
    }

    /// When anyone may.
    pub fn paused_until(&self) -> Time {
        self.paused_until
    }

    pub fn pause_until(&mut self, until: Time) {
        self.paused_until = until;
    }

    /// A dial has just failed, so any link with room is good enough.
    pub fn has_just_failed(&self, now: Time) -> bool {
        self.failed_until > now
    }

    /// And none has succeeded since, so a link with another's name is good enough too.
    pub fn is_failing(&self, now: Time) -> bool {
        self.last_dial_failed && self.has_just_failed(now)
    }

    pub fn note_failure(&mut self, now: Time) {
        (self.failed_until, self.last_dial_failed) = (now + FAILURE_MEMORY, true);
    }

    /// Returns how many there have been in a row.
    pub fn note_refusal(&mut self, now: Time) -> u32 {
        self.note_failure(now);
        self.retry_at = now + RETRY_AFTER;
        self.refusals = self.refusals.saturating_add(1);
        self.refusals
    }

    pub fn note_success(&mut self) {
        (self.refusals, self.retry_at, self.last_dial_failed) = (0, Time::ZERO, false);
    }

    pub fn prefer(&mut self, upstream: Option<String>) {
        self.preferred = upstream;
    }

    pub fn avoid(&mut self, upstream: &Upstream) {
        self.avoided = Some(upstream.name.clone());
    }

    pub fn prefers(&self, upstream: &Upstream) -> bool {
        self.preferred.as_ref() == Some(&upstream.name)
    }

    pub fn avoids(&self, upstream: &Upstream, now: Time) -> bool {
        self.avoided.as_ref() == Some(&upstream.name) && self.has_just_failed(now)
    }
}

//! One worker's record of each upstream, and the choice of where to dial.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;

use super::backoff::{Backoff, RETRY_AFTER};
use crate::id::Time;
use crate::settings::Settings;
use crate::upstream::Upstream;

/// Handshakes at once to one upstream. More only queue up in the broker, and time out there.
const MOST_DIALS: usize = 32;
/// Between probes for a client that is not held, and so cannot wait out a backoff.
pub const URGENT_PROBE_GAP: Duration = Duration::from_millis(100);
/// Between probes of a failed upstream while others serve.
pub const IDLE_PROBE_GAP: Duration = Duration::from_secs(1);
/// No worker tells the others when its probe ends or it closes a link.
pub const POLL: Duration = Duration::from_millis(25);

#[derive(Clone, Copy, Default)]
struct Health {
    dials: usize,
    failures: u32,
    failed_at: Option<Time>,
    retry_at: Time,
}

impl Health {
    fn after_failure(&self, gap: Duration) -> Time {
        self.failed_at.map_or(Time::ZERO, |at| at + gap)
    }
}

#[derive(Default)]
pub struct Dialer {
    health: HashMap<String, Health>,
}

impl Dialer {
    fn health(&self, upstream: &Upstream) -> Health {
        self.health.get(&upstream.name).copied().unwrap_or_default()
    }

    fn health_mut(&mut self, upstream: &Upstream) -> &mut Health {
        self.health.entry(upstream.name.clone()).or_default()
    }

    pub fn keep_only(&mut self, settings: &Settings) {
        self.health.retain(|name, _| settings.upstreams().any(|upstream| upstream.name == *name));
    }

    pub fn note_dial(&mut self, upstream: &Upstream) {
        self.health_mut(upstream).dials += 1;
    }

    pub fn note_dial_ended(&mut self, upstream: &Upstream) {
        let health = self.health_mut(upstream);
        health.dials = health.dials.saturating_sub(1);
    }

    /// The broker has sent connection.start, so it is there, whatever it says to the login.
    /// True if that is news.
    pub fn note_answer(&mut self, upstream: &Upstream) -> bool {
        let health = self.health_mut(upstream);
        *health = Health { dials: health.dials, ..Health::default() };
        upstream.note_answer()
    }

    /// Returns how many dials in a row have found no broker there.
    pub fn note_failure(&mut self, upstream: &Upstream, now: Time) -> u32 {
        upstream.down.store(true, Relaxed);
        let health = self.health_mut(upstream);
        (health.failures, health.failed_at) = (health.failures.saturating_add(1), Some(now));
        health.retry_at = now + RETRY_AFTER;
        health.failures
    }

    /// After the loss of a link. Once a dial has failed, the backoff goes by that.
    pub fn plan_first_dial(&mut self, upstream: &Upstream, at: Time) {
        if self.health(upstream).failures == 0 {
            self.set_retry_at(upstream, at);
        }
    }

    pub fn set_retry_at(&mut self, upstream: &Upstream, at: Time) {
        self.health_mut(upstream).retry_at = at;
    }

    /// This worker's last dial found no broker there.
    pub fn has_failed(&self, upstream: &Upstream) -> bool {
        self.health(upstream).failures > 0
    }

    pub fn is_busy(&self, upstream: &Upstream) -> bool {
        self.health(upstream).dials >= MOST_DIALS
    }

    /// Of those that are up, the one with the fewest links.
    pub fn healthiest(&self, candidates: &[Arc<Upstream>], backoff: &Backoff, now: Time) -> Option<Arc<Upstream>> {
        let rank = |upstream: &&Arc<Upstream>| {
            let load = upstream.links.load(Relaxed) + self.health(upstream).dials;
            (backoff.avoids(upstream, now), !backoff.prefers(upstream), load)
        };
        candidates.iter().filter(|upstream| !upstream.is_down()).min_by_key(rank).cloned()
    }

    /// One that is up if there is any, else the one that failed longest ago.
    pub fn most_promising<'a>(&self, candidates: impl Iterator<Item = &'a Arc<Upstream>>) -> Option<&'a Arc<Upstream>> {
        candidates
            .min_by_key(|upstream| (upstream.is_down(), self.health(upstream).failed_at, upstream.links.load(Relaxed)))
    }

    /// Claims the probe of a failed upstream whose turn has come, or says when to ask again.
    pub fn claim_probe(
        &self,
        candidates: &[Arc<Upstream>],
        backoff: &Backoff,
        is_urgent: bool,
        now: Time,
    ) -> Result<Arc<Upstream>, Time> {
        let due = |upstream: &Upstream| {
            let health = self.health(upstream);
            if is_urgent { health.after_failure(URGENT_PROBE_GAP) } else { health.retry_at }
        };
        let mut ready: Vec<_> = candidates.iter().filter(|upstream| due(upstream) <= now).collect();
        ready.sort_by_key(|upstream| (!backoff.prefers(upstream), self.health(upstream).failed_at));
        // Another worker's probe may succeed first, so the wait is never long.
        let soonest = candidates.iter().map(|upstream| due(upstream)).min().unwrap_or_default();
        let again = if soonest > now { soonest.min(now + URGENT_PROBE_GAP) } else { now + POLL };
        ready.into_iter().find(|upstream| upstream.try_start_probe()).cloned().ok_or(again)
    }

    /// For a probe that nobody waits for.
    pub fn is_probe_due(&self, upstream: &Upstream, gap: Duration, now: Time) -> bool {
        let health = self.health(upstream);
        upstream.is_down() && now >= health.retry_at.max(health.after_failure(gap))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    fn upstreams() -> [Arc<Upstream>; 2] {
        ["a", "b"].map(|name| Arc::new(Upstream::new(name.into(), true)))
    }

    #[test]
    fn dials_go_to_the_least_used_upstream_unless_a_plugin_prefers_one_that_is_up() {
        let (mut dialer, mut backoff, all) = (Dialer::default(), Backoff::default(), upstreams());
        let choice = |dialer: &Dialer, backoff: &Backoff| dialer.healthiest(&all, backoff, ms(0)).unwrap().name.clone();
        dialer.note_dial(&all[0]);
        assert_eq!(choice(&dialer, &backoff), "b");
        backoff.prefer(Some("a".into()));
        assert_eq!(choice(&dialer, &backoff), "a");
        dialer.note_failure(&all[0], ms(0));
        assert_eq!(choice(&dialer, &backoff), "b");
    }

    #[test]
    fn a_failed_upstream_gets_one_probe_at_a_time_and_sooner_for_a_client_that_is_not_held() {
        let (mut dialer, [upstream, _]) = (Dialer::default(), upstreams());
        dialer.note_failure(&upstream, ms(0));
        let claim = |is_urgent, now| {
            dialer.claim_probe(std::slice::from_ref(&upstream), &Backoff::default(), is_urgent, ms(now)).map(drop)
        };
        assert_eq!([claim(true, 50), claim(false, 450)], [Err(ms(100)), Err(ms(500))]);
        assert_eq!([claim(true, 100), claim(true, 100)], [Ok(()), Err(ms(100) + POLL)]);
        upstream.end_probe();
        assert_eq!(claim(false, 500), Ok(()));
    }
}

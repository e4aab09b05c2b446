//! Keeps a failing plugin from keeping its worker busy, at the cost of as few bystanders as can be.
//!
//! Faults are paid for from a budget of CPU time that refills at a tenth of real time. First the
//! client whose event faulted is slowed, enough that it cannot drain the budget alone. Below half
//! of the budget, new logins from the same user and address wait. In debt, the plugin is called
//! only for clients that were there before and never made it fault; deeper in debt, only for
//! those of them whose traffic it has already handled; and in the end for nobody.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use amqplug_core::Time;
use amqplug_core::policy::ClientInfo;

/// Faults may take one part in this many of a worker's time.
const REFILL_DIVISOR: u32 = 10;
/// Charged on top of what was measured, as the start of a call is not.
const FAULT_OVERHEAD: Duration = Duration::from_micros(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);
/// A client that has caused no fault for this long starts afresh.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);
const MAX_SUSPECTS: usize = 32;

/// How long to stay away after the `repeats`th fault in a row, which took `burnt`.
pub fn pause(burnt: Duration, repeats: u32) -> Duration {
    ((burnt + Duration::from_millis(5)) * 2u32.pow(repeats.min(5))).min(MAX_PAUSE)
}

type Identity = (Box<str>, Option<IpAddr>);

fn identity(client: &ClientInfo) -> Identity {
    (client.user.clone(), client.peer.address.map(|address| address.ip()))
}

pub struct Breaker {
    budget: Duration,
    /// When the budget will be full again. None while it is known to be.
    repaid_at: Option<Time>,
    /// Clients up to this id were there before the debt.
    seniors: u64,
    /// For each connected client that caused a fault: how many, and when last.
    culprits: HashMap<u64, (u32, Time)>,
    suspects: VecDeque<Identity>,
    /// Connected clients whose traffic the plugin has been offered, and the latest of them.
    familiar: foldhash::HashSet<u64>,
    latest: Option<u64>,
}

impl Breaker {
    pub fn new(deadline: Duration) -> Self {
        Self {
            budget: (deadline * 4).max(Duration::from_secs(1)),
            repaid_at: None,
            seniors: 0,
            culprits: HashMap::new(),
            suspects: VecDeque::new(),
            familiar: foldhash::HashSet::default(),
            latest: None,
        }
    }

    /// True if `admits` would say yes to anything; needs no clock.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        self.repaid_at.is_none()
    }

    fn spent(&self, now: Time) -> Duration {
        self.repaid_at.unwrap_or(now).saturating_sub(now) / REFILL_DIVISOR
    }

    pub fn admits(&mut self, now: Time, client: Option<u64>) -> bool {
        let spent = self.spent(now);
        if spent.is_zero() {
            self.repaid_at = None;
            self.suspects.clear();
        }
        let allowed = match client.filter(|id| *id <= self.seniors && !self.culprits.contains_key(id)) {
            Some(id) if self.familiar.contains(&id) => self.budget * 2,
            Some(_) => self.budget * 3 / 2,
            None => self.budget,
        };
        spent <= allowed
    }

    /// Notes that one of the client's methods or messages is being offered to the plugin.
    #[inline]
    pub fn meet(&mut self, client: u64) {
        if self.latest.replace(client) != Some(client) {
            self.familiar.insert(client);
        }
    }

    /// `newest` is the highest client id so far.
    pub fn charge(&mut self, now: Time, burnt: Duration, newest: u64) {
        if self.spent(now) <= self.budget / 2 {
            self.seniors = newest;
        }
        self.repaid_at = Some(self.repaid_at.unwrap_or(now).max(now) + (burnt + FAULT_OVERHEAD) * REFILL_DIVISOR);
    }

    /// Returns how long to slow the client.
    pub fn blame(&mut self, now: Time, burnt: Duration, client: &ClientInfo) -> Duration {
        let (faults, last) = self.culprits.entry(client.id).or_insert((0, now));
        *faults = if now.saturating_sub(*last) > FORGIVEN_AFTER { 1 } else { faults.saturating_add(1) };
        *last = now;
        let suspect = identity(client);
        if !self.suspects.contains(&suspect) {
            self.suspects.truncate(MAX_SUSPECTS - 1);
            self.suspects.push_front(suspect);
        }
        pause(burnt, *faults)
    }

    /// Slows a sender that reconnects after each fault.
    pub fn login_delay(&self, now: Time, client: &ClientInfo) -> Duration {
        let excess = self.spent(now).saturating_sub(self.budget / 2);
        if !excess.is_zero() && self.suspects.contains(&identity(client)) {
            (excess * REFILL_DIVISOR).min(MAX_PAUSE)
        } else {
            Duration::ZERO
        }
    }

    pub fn forget(&mut self, client: u64) {
        self.culprits.remove(&client);
        self.familiar.remove(&client);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOP: Duration = Duration::from_millis(270);
    const HOUR: Duration = Duration::from_secs(3600);

    fn breaker() -> Breaker {
        Breaker::new(Duration::from_millis(250))
    }

    fn client(id: u64) -> ClientInfo {
        ClientInfo { id, user: "app".into(), ..ClientInfo::default() }
    }

    #[test]
    fn one_sender_cannot_shut_out_a_newcomer() {
        for reconnects in [false, true] {
            let (mut breaker, mut now, mut id) = (breaker(), Time::ZERO, 1);
            while now < HOUR {
                now += LOOP;
                breaker.charge(now, LOOP, id);
                let slowed = breaker.blame(now, LOOP, &client(id));
                assert!(breaker.admits(now, Some(u64::MAX)), "at {now:?}");
                id += u64::from(reconnects);
                now += if reconnects { breaker.login_delay(now, &client(id)) } else { slowed };
            }
        }
    }

    #[test]
    fn a_crowd_of_senders_gets_a_tenth_of_the_time_and_spares_older_clients() {
        let (mut breaker, mut now, mut id, mut busy) = (breaker(), Time::ZERO, 1, Duration::ZERO);
        while now < HOUR {
            id += 1;
            now += Duration::from_millis(10);
            if breaker.admits(now, Some(id)) {
                (now, busy) = (now + LOOP, busy + LOOP);
                breaker.charge(now, LOOP, id);
                breaker.blame(now, LOOP, &client(id));
            }
            breaker.forget(id);
            assert!(breaker.admits(now, Some(1)));
        }
        assert!(busy < HOUR / 9, "{busy:?}");
    }

    #[test]
    fn a_crowd_that_was_already_connected_spares_a_client_with_a_record() {
        let (mut breaker, now) = (breaker(), Time::ZERO);
        breaker.meet(1);
        for id in 2..=1000 {
            if breaker.admits(now, Some(id)) {
                breaker.charge(now, LOOP, 1000);
            }
        }
        assert!(breaker.admits(now, Some(1)) && !breaker.admits(now, Some(1000)));
    }

    #[test]
    fn a_plugin_that_fails_for_all_is_set_aside_and_comes_back() {
        let (mut breaker, now) = (breaker(), Time::ZERO);
        let mut calls = 0;
        for id in 1..=1000 {
            breaker.meet(id);
            if breaker.admits(now, Some(id)) {
                breaker.charge(now, LOOP, 1000);
                calls += 1;
            }
        }
        assert_eq!(calls, 8);
        assert!(breaker.admits(HOUR, None) && breaker.is_at_rest());
    }
}

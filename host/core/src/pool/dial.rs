//! When and where to dial.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::client::Notice;
use crate::frame::{MIN_FRAME_MAX, code};
use crate::link::{Link, LinkState, Role};
use crate::policy::Cause;
use crate::socket::Socket;
use crate::timers::Timer;
use crate::{Action, ClientId, Core, Endpoint, LinkId, Policy, PoolId, Time, Upstream, Work};

/// Handshakes at once to one upstream. More only queue up in the broker, and time out there.
const MOST_DIALS: usize = 32;
/// Between probes for a client that is not held, and so cannot wait out a backoff.
const URGENT_PROBE_GAP: Duration = Duration::from_millis(100);
/// Between probes of a failed upstream while others serve.
const IDLE_PROBE_GAP: Duration = Duration::from_secs(1);
/// The gate belongs to all workers, and none tells the others when it leaves.
const GATE_POLL: Duration = Duration::from_millis(25);

/// One worker's dealings with an upstream.
#[derive(Clone, Copy, Default)]
pub struct Health {
    dials: usize,
    pub failures: u32,
    pub failed_at: Option<Time>,
    pub retry_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dial {
    Started,
    /// The pool will be reviewed again.
    Later,
    /// The waiting clients have been told that there will be none.
    Never,
}

impl<P: Policy> Core<P> {
    /// The upstreams of the pool's group that are in rotation.
    pub(crate) fn candidates(&self, pool: PoolId) -> Vec<Arc<Upstream>> {
        let group = self.settings.group(&self.pools[pool].login.group);
        group
            .iter()
            .flat_map(|group| &group.upstreams)
            .filter(|upstream| !upstream.draining.load(Relaxed))
            .cloned()
            .collect()
    }

    pub(crate) fn health(&mut self, upstream: &Upstream) -> &mut Health {
        self.health.entry(upstream.name.clone()).or_default()
    }

    fn health_of(&self, upstream: &Upstream) -> Health {
        self.health.get(&upstream.name).copied().unwrap_or_default()
    }

    /// Dials for `owner`, or for all who wait for a shared link.
    pub(super) fn dial_for(&mut self, id: PoolId, owner: Option<ClientId>) -> Dial {
        let pool = &self.pools[id];
        let is_urgent =
            |&client: &ClientId| self.census.clients.get(client).is_some_and(|client| client.recovery.is_none());
        let urgent = owner.as_ref().map_or_else(|| pool.waiting.iter().any(is_urgent), is_urgent);
        if !urgent && self.now < pool.retry_at {
            return self.dial_later(id, pool.retry_at);
        }
        let candidates = self.candidates(id);
        if candidates.is_empty() {
            let cause = Cause::Dropped("every upstream is out of rotation".into());
            return self.cannot_dial(id, owner, &cause);
        }
        let role = owner.map_or(Role::Awaited, Role::Private);
        let authenticated = if owner.is_none() { self.take_authenticated_link(id) } else { None };
        if let Some(link) = authenticated.or_else(|| self.take_greeting_link(&candidates)) {
            self.assign(link, id, role);
            return Dial::Started;
        }
        let (upstream, probing) = match self.healthiest(id, &candidates) {
            Some(upstream) if owner.is_some() && self.health_of(&upstream).dials >= MOST_DIALS => {
                return self.dial_later(id, self.now + GATE_POLL);
            }
            Some(upstream) => (upstream, false),
            None => match self.due_probe(id, &candidates, urgent) {
                Ok(upstream) => (upstream, true),
                Err(due) => return self.dial_later(id, due),
            },
        };
        if !self.make_room_for_link() {
            if probing {
                upstream.leave_gate();
            }
            let closing_soon = self
                .links
                .values()
                .any(|link| link.role == Role::Retiring && link.state == LinkState::Open && !link.blocked);
            if closing_soon {
                return self.dial_later(id, self.now + GATE_POLL);
            }
            let detail = format!(
                "the proxy has {} broker connections, the most that limits.links allows",
                self.settings.limits.links
            );
            return self.cannot_dial(id, owner, &Cause::Closed(Notice::general(code::RESOURCE_ERROR, detail).reply));
        }
        let link = self.start_dial(upstream, probing);
        self.assign(link, id, role);
        if !probing {
            self.probe_in_background(id, &candidates, IDLE_PROBE_GAP);
        }
        Dial::Started
    }

    fn dial_later(&mut self, pool: PoolId, at: Time) -> Dial {
        self.timers.arm(Timer::Pool(pool), at);
        Dial::Later
    }

    fn cannot_dial(&mut self, pool: PoolId, owner: Option<ClientId>, cause: &Cause) -> Dial {
        self.turn_away(pool, owner, "", cause, true);
        let still_waits = owner.is_none_or(|client| self.census.clients[client].wait.private);
        if still_waits {
            self.dial_later(pool, self.pools[pool].retry_at.max(self.now + GATE_POLL))
        } else {
            Dial::Never
        }
    }

    fn healthiest(&self, pool: PoolId, candidates: &[Arc<Upstream>]) -> Option<Arc<Upstream>> {
        let pool = &self.pools[pool];
        let rank = |upstream: &&Arc<Upstream>| {
            let name = Some(&upstream.name);
            let avoided = pool.avoid.as_ref() == name && pool.crowded_until > self.now;
            (avoided, pool.prefer.as_ref() != name, upstream.links.load(Relaxed) + self.health_of(upstream).dials)
        };
        candidates.iter().filter(|upstream| !upstream.down.load(Relaxed)).min_by_key(rank).cloned()
    }

    /// Enters the gate of a failed upstream whose turn has come, or says when to ask again.
    fn due_probe(&self, pool: PoolId, candidates: &[Arc<Upstream>], urgent: bool) -> Result<Arc<Upstream>, Time> {
        let due = |upstream: &Upstream| {
            let health = self.health_of(upstream);
            if urgent { health.failed_at.map_or(Time::ZERO, |at| at + URGENT_PROBE_GAP) } else { health.retry_at }
        };
        let mut ready: Vec<_> = candidates.iter().filter(|upstream| due(upstream) <= self.now).collect();
        ready.sort_by_key(|upstream| {
            (self.pools[pool].prefer.as_ref() != Some(&upstream.name), self.health_of(upstream).failed_at)
        });
        // Another worker's probe may succeed first, so the wait is never long.
        let soonest = candidates.iter().map(|upstream| due(upstream)).min().unwrap_or_default();
        let again = if soonest > self.now { soonest.min(self.now + URGENT_PROBE_GAP) } else { self.now + GATE_POLL };
        ready.into_iter().find(|upstream| upstream.enter_gate()).cloned().ok_or(again)
    }

    /// Brings a failed upstream back into use without making anyone wait for it.
    fn probe_in_background(&mut self, pool: PoolId, candidates: &[Arc<Upstream>], gap: Duration) {
        for upstream in candidates.iter().filter(|upstream| upstream.down.load(Relaxed)) {
            let health = self.health_of(upstream);
            if self.now < health.retry_at.max(health.failed_at.map_or(Time::ZERO, |at| at + gap))
                || !upstream.enter_gate()
            {
                continue;
            }
            if self.reserve_link() {
                let link = self.start_dial(upstream.clone(), true);
                self.assign(link, pool, Role::Spare);
            } else {
                upstream.leave_gate();
            }
        }
    }

    /// The dial that clients wait for may hang on a silent upstream while another has come back.
    pub(super) fn probe_the_others(&mut self, pool: PoolId) {
        let candidates = self.candidates(pool);
        if candidates.len() > 1 && self.is_all_down(pool) {
            self.probe_in_background(pool, &candidates, URGENT_PROBE_GAP);
            self.dial_later(pool, self.now + GATE_POLL);
        }
    }

    pub(super) fn dial_spare(&mut self, pool: PoolId) {
        if let Some(upstream) = self.healthiest(pool, &self.candidates(pool)).filter(|_| self.reserve_link()) {
            let link = self.start_dial(upstream, false);
            self.assign(link, pool, Role::Awaited);
        }
    }

    pub(super) fn reserve_link(&self) -> bool {
        let one_more = |count| (count < self.settings.limits.links).then_some(count + 1);
        self.shared.links.fetch_update(Relaxed, Relaxed, one_more).is_ok()
    }

    /// Reserves a link, closing an unused one if that is what it takes.
    fn make_room_for_link(&mut self) -> bool {
        if self.reserve_link() {
            return true;
        }
        let unused = |link: &Link| (link.role == Role::Idle && link.state == LinkState::Open) || link.is_parked();
        let Some((id, _)) = self.links.iter().find(|(_, link)| unused(link)) else { return false };
        self.close_link(id);
        self.reserve_link()
    }

    /// The caller has reserved the link, and for a probe has entered the gate.
    pub(super) fn start_dial(&mut self, upstream: Arc<Upstream>, probing: bool) -> LinkId {
        self.health(&upstream).dials += 1;
        let (serial, deadline) =
            (self.shared.last_id.fetch_add(1, Relaxed) + 1, self.after(self.settings.pool.connect_timeout));
        let id = self.links.insert_with_key(|id| {
            Link::new(serial, Socket::new(Endpoint::Link(id), MIN_FRAME_MAX), upstream.clone(), self.now, deadline)
        });
        self.links[id].probing = probing;
        self.timers.arm(Timer::Link(id), deadline);
        self.actions.push_back(Action::Dial(id, upstream));
        id
    }

    fn assign(&mut self, id: LinkId, pool: PoolId, role: Role) {
        self.pools[pool].links += 1;
        self.pools[pool].dialling |= role == Role::Awaited;
        if let Role::Private(client) = role {
            self.links[id].label = self.label_for(client);
            let client = &mut self.census.clients[client];
            (client.private, client.wait.private) = (Some(id), false);
        }
        let link = &mut self.links[id];
        (link.pool, link.role) = (Some(pool), role);
        if link.is_parked() {
            link.deadline = self.now.saturating_add(self.settings.pool.connect_timeout);
            self.send_login(id);
            self.send_open(id);
        }
    }

    /// A checker's dial has done its job. The link is kept for the login to go on with.
    pub(crate) fn password_accepted(&mut self, link: LinkId, checker: PoolId) {
        self.links[link].role = Role::Spare;
        self.pools[checker].dialling = false;
        self.pools[checker].authenticated.push(link);
        self.set_verified(checker, true);
        self.wake_waiting(checker);
    }

    fn take_authenticated_link(&mut self, pool: PoolId) -> Option<LinkId> {
        let checker = self.pools[pool].checker?;
        let link = self.pools[checker].authenticated.pop()?;
        self.pools[checker].links -= 1;
        Some(link)
    }

    /// The broker has sent connection.start, so it is there, whatever it says to the login.
    pub(crate) fn upstream_answered(&mut self, id: LinkId) {
        let upstream = self.links[id].upstream.clone();
        let health = self.health(&upstream);
        *health = Health { dials: health.dials, ..Health::default() };
        if upstream.down.swap(false, Relaxed) {
            tracing::info!(upstream = upstream.name, "the broker answers again");
        }
        self.leave_gate(id);
    }

    fn leave_gate(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if std::mem::take(&mut link.probing) {
            link.upstream.leave_gate();
        }
    }

    /// Runs once for each dial, however it ends.
    pub(crate) fn dial_ended(&mut self, id: LinkId, outcome: &str) {
        self.leave_gate(id);
        let upstream = self.links[id].upstream.clone();
        let health = self.health(&upstream);
        health.dials = health.dials.saturating_sub(1);
        self.shared.metrics.dials.with_label_values(&[outcome]).inc();
        let link = &self.links[id];
        let Some(pool) = link.pool else { return };
        self.pools[pool].dialling &= link.role != Role::Awaited;
        self.work.push_back(Work::Pool(pool));
        if let (Role::Private(client), "opened") = (link.role, outcome) {
            let waited = self.now - self.census.clients[client].wait.since;
            self.shared.metrics.waits.with_label_values(&["private_link"]).observe(waited.as_secs_f64());
        }
    }
}

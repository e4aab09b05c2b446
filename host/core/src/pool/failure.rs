//! What becomes of the clients that wait for a dial which fails.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::client::Notice;
use crate::frame::code;
use crate::link::Role;
use crate::policy::{Cause, DialFailure, DialPlan, DialVerdict};
use crate::timers::Timer;
use crate::{ClientId, Core, LinkId, Policy, PoolId, Work};

/// After a failed dial, for how long an existing link beats another try.
const CROWDED_FOR: Duration = Duration::from_secs(1);
/// The backoff when no plugin has an opinion.
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// No plugin can make the proxy dial in a tight loop.
const LEAST_RETRY: Duration = Duration::from_millis(10);

impl<P: Policy> Core<P> {
    /// Puts a dial's owner back at the head of the queue.
    fn requeue_owner(&mut self, id: LinkId) -> Option<ClientId> {
        let client = self.take_owner(id)?;
        self.census.clients[client].wait.private = true;
        self.pools[self.links[id].pool?].waiting_for_private.push_front(client);
        Some(client)
    }

    fn waiters(&mut self, pool: PoolId, private_too: bool) -> Vec<ClientId> {
        let (pool, clients) = (&mut self.pools[pool], &self.census.clients);
        pool.waiting.retain(|&id| clients.get(id).is_some_and(|client| client.wait.shared));
        pool.waiting_for_private.retain(|&id| clients.get(id).is_some_and(|client| client.wait.private));
        let private = pool.waiting_for_private.iter().filter(|&&id| private_too && !clients[id].wait.shared);
        pool.waiting.iter().chain(private).copied().collect()
    }

    /// Wakes the client if an existing link can serve it after all.
    fn fall_back(&mut self, pool: PoolId, id: ClientId) -> bool {
        let client = &self.census.clients[id];
        let shared = match client.handshake {
            Some(_) => self.pools[pool].admits(self.now),
            None => self.best_shared(pool, client.wait.class).is_some(),
        };
        let served = (!client.wait.shared || shared) && (!client.wait.private || self.best_idle(pool, None).is_some());
        if served {
            self.census.clients[id].wait.shared = false;
            self.wake(id);
            self.work.push_back(Work::Pool(pool));
        }
        served
    }

    pub(super) fn is_all_down(&self, pool: PoolId) -> bool {
        self.candidates(pool).iter().all(|upstream| upstream.down.load(Relaxed))
    }

    /// No broker answered. That concerns every pool which uses the upstream.
    pub(crate) fn upstream_unreachable(&mut self, id: LinkId, cause: &Cause) {
        self.requeue_owner(id);
        let (upstream, now) = (self.links[id].upstream.clone(), self.now);
        upstream.down.store(true, Relaxed);
        let health = self.health(&upstream);
        (health.failures, health.failed_at) = (health.failures.saturating_add(1), Some(now));
        health.retry_at = now + RETRY_AFTER;
        let attempt = health.failures;
        if attempt == 1 && !self.stopping {
            tracing::warn!(upstream = upstream.name, reason = %cause, "cannot reach the broker");
        }
        let mut held = Vec::new();
        for pool in self.pools.keys().collect::<Vec<_>>() {
            let (waiters, candidates) = (self.waiters(pool, true), self.candidates(pool));
            if waiters.is_empty() || !candidates.iter().any(|known| known.name == upstream.name) {
                continue;
            }
            self.work.push_back(Work::Pool(pool));
            let all_down = self.is_all_down(pool);
            if all_down {
                self.pools[pool].crowded_until = now + CROWDED_FOR;
            }
            let mut stranded = Vec::new();
            for id in waiters {
                if all_down && self.fall_back(pool, id) {
                    continue;
                }
                let client = &mut self.census.clients[id];
                client.wait.failed_dials += 1;
                if client.recovery.is_some() {
                    held.push((pool, id));
                } else if all_down && client.wait.failed_dials >= candidates.len() {
                    stranded.push(id);
                }
            }
            self.strand(&stranded, &upstream.name, cause);
        }
        if let Some(plan) = self.ask_about_dial(&held, &upstream.name, cause, attempt, false) {
            self.health(&upstream).retry_at = now + plan.after;
        }
    }

    /// The broker is there and did not take this login. That concerns its pool alone.
    pub(crate) fn login_refused(&mut self, id: LinkId, cause: &Cause) {
        let link = &self.links[id];
        let (Some(pool_id), role, upstream) = (link.pool, link.role, link.upstream.clone()) else { return };
        self.pools[pool_id].avoid = Some(upstream.name.clone());
        let refusal = if let Cause::Closed(reply) = cause { Some(reply) } else { None };
        match refusal.filter(|_| !link.uses_secret) {
            // The broker counts connections only after it has accepted the password.
            Some(reply) if reply.code == code::NOT_ALLOWED && reply.text.contains("connection limit") => {
                self.set_verified(pool_id, true);
            }
            Some(reply) if reply.code == code::ACCESS_REFUSED => self.set_verified(pool_id, false),
            Some(_) => self.pools[pool_id].verified_until = None,
            None => {}
        }
        let owner = self.requeue_owner(id);
        if let Some(secret) = owner.and_then(|client| self.census.clients[client].secret.as_mut())
            && refusal.is_some_and(|reply| reply.code == code::ACCESS_REFUSED)
            && secret.refusals == 0
        {
            (secret.dials, secret.refusals) = (!secret.dials, 1);
            return;
        }
        if role != Role::Spare {
            let is_final = refusal.is_some_and(|reply| matches!(reply.code, code::ACCESS_REFUSED | code::NOT_ALLOWED));
            self.turn_away(pool_id, owner, &upstream.name, cause, is_final);
        }
    }

    /// For `owner`, or for all who wait for a shared link. `is_final` if no other upstream would do better.
    pub(super) fn turn_away(
        &mut self,
        pool_id: PoolId,
        owner: Option<ClientId>,
        upstream: &str,
        cause: &Cause,
        is_final: bool,
    ) {
        let pool = &mut self.pools[pool_id];
        (pool.crowded_until, pool.retry_at) = (self.now + CROWDED_FOR, self.now + RETRY_AFTER);
        pool.refusals = pool.refusals.saturating_add(1);
        let (attempt, tries) = (pool.refusals, self.candidates(pool_id).len());
        let (mut held, mut stranded) = (Vec::new(), Vec::new());
        for id in owner.map_or_else(|| self.waiters(pool_id, false), |owner| vec![owner]) {
            if self.fall_back(pool_id, id) {
                continue;
            }
            let client = &mut self.census.clients[id];
            client.wait.failed_dials += 1;
            match cause {
                _ if client.recovery.is_some() => held.push((pool_id, id)),
                _ if !is_final && client.wait.failed_dials < tries => {}
                Cause::Closed(reply) if is_final || client.handshake.is_some() => {
                    self.give_up(id, &Notice::of(reply.clone()))
                }
                _ => stranded.push(id),
            }
        }
        self.strand(&stranded, upstream, cause);
        if let Some(plan) = self.ask_about_dial(&held, upstream, cause, attempt, true) {
            self.pools[pool_id].retry_at = self.now + plan.after;
        }
    }

    /// Lets the policy decide about the held clients, and returns its plan for the next dial.
    fn ask_about_dial(
        &mut self,
        held: &[(PoolId, ClientId)],
        upstream: &str,
        cause: &Cause,
        attempt: u32,
        of_one_login: bool,
    ) -> Option<DialPlan> {
        let candidates = self.candidates(held.first()?.0);
        let candidates = candidates.iter().map(|upstream| upstream.name.as_str()).collect();
        let login = of_one_login.then(|| &self.census.clients[held[0].1].info);
        let (user, vhost) = login.map(|info| (&*info.user, &*info.vhost)).unzip();
        let failure = DialFailure { upstream, candidates, user, vhost, cause, attempt, held: held.len() as u32 };
        match self.policy.dial_failed(&failure) {
            DialVerdict::Pass => None,
            DialVerdict::Retry(plan) => {
                held.iter().for_each(|&(pool, _)| self.pools[pool].prefer.clone_from(&plan.prefer));
                Some(DialPlan { after: plan.after.max(LEAST_RETRY).min(self.settings.limits.max_hold), prefer: None })
            }
            DialVerdict::GiveUp => {
                for &(_, id) in held {
                    let reason = match (cause, &self.census.clients[id].recovery) {
                        (Cause::Closed(reply), _) => reply.clone(),
                        (_, Some(recovery)) => recovery.reason.clone(),
                        (_, None) => continue,
                    };
                    self.give_up(id, &Notice::of(reason));
                }
                None
            }
        }
    }

    /// Bounds the wait of a client whose upstreams are all being probed by someone else.
    pub(crate) fn check_wait(&mut self, id: ClientId) {
        let client = &self.census.clients[id];
        let Some(pool) = client.pool.filter(|_| client.wait.is_waiting() && client.recovery.is_none()) else { return };
        let candidates = self.candidates(pool);
        let patience = self.settings.pool.connect_timeout.saturating_mul(candidates.len() as u32);
        let deadline = client.wait.since.saturating_add(patience);
        if self.now >= deadline && self.is_all_down(pool) {
            let upstream = candidates.first().map_or("", |upstream| &upstream.name);
            self.strand(&[id], upstream, &Cause::Dropped("no answer within pool.connect_timeout".into()));
        } else {
            self.timers.arm(Timer::Client(id), if self.now < deadline { deadline } else { self.now + CROWDED_FOR });
        }
    }
}

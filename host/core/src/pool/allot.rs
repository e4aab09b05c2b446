//! Hands out links, and queues the clients for which there is none yet.

use std::sync::atomic::Ordering::Relaxed;

use super::dial::Dial;
use crate::channel::Pin;
use crate::client::Notice;
use crate::frame::{MethodId, code};
use crate::journal::Name;
use crate::link::{Class, Link, LinkState, Role};
use crate::timers::Timer;
use crate::{ClientId, Core, LinkId, Policy, PoolId, Work};

/// Past this many saturated links the broker is the bottleneck, and another link helps nobody.
const MOST_SATURATED: usize = 4;
const LONGEST_LABEL: usize = 255;

impl<P: Policy> Core<P> {
    /// A shared link with room for a lane. With None, the client is woken when there is one.
    pub(crate) fn shared_link(&mut self, client: ClientId, class: Class) -> Option<LinkId> {
        let pool = self.census.clients[client].pool?;
        let Some(id) = self.best_shared(pool, class) else {
            self.census.clients[client].wait.class = class;
            self.wait_for_shared(client);
            return None;
        };
        if self.links[id].role == Role::Idle {
            self.take_idle(pool, id, Role::Shared(class));
            self.pools[pool].shared[class as usize].push(id);
        }
        Some(id)
    }

    fn with_room(&self, pool: PoolId, class: Class) -> impl Iterator<Item = (LinkId, &Link)> {
        let links = self.pools[pool].shared[class as usize].iter().rev().map(|&id| (id, &self.links[id]));
        links.filter(move |(_, link)| link.has_room(self.settings.pool.max_channels) && self.is_usable(pool, link))
    }

    /// A link to an upstream that has just failed is probably dead too, so a dial comes first.
    fn is_usable(&self, pool: PoolId, link: &Link) -> bool {
        !link.blocked && (!link.upstream.down.load(Relaxed) || self.pools[pool].crowded_until > self.now)
    }

    pub(super) fn best_shared(&self, pool: PoolId, class: Class) -> Option<LinkId> {
        let calm = self.with_room(pool, class).find(|(_, link)| link.is_calm(self.now)).map(|(id, _)| id);
        calm.or_else(|| self.best_idle(pool, None)).or_else(|| {
            let least_used = self.with_room(pool, class).min_by_key(|(_, link)| link.lane_count)?.0;
            (!self.may_spread(pool, class)).then_some(least_used)
        })
    }

    fn may_spread(&self, pool: PoolId, class: Class) -> bool {
        self.pools[pool].crowded_until <= self.now && self.with_room(pool, class).count() < MOST_SATURATED
    }

    pub(crate) fn has_calmer_link(&self, pool: PoolId) -> bool {
        self.may_spread(pool, Class::Publishers)
            || self.with_room(pool, Class::Publishers).any(|(_, link)| link.is_calm(self.now))
    }

    /// A link keeps the name that it was dialled with, so it is reused under that name if possible.
    pub(super) fn best_idle(&self, pool: PoolId, label: Option<&[u8]>) -> Option<LinkId> {
        let any_name = self.pools[pool].crowded_until > self.now;
        let suits = |link: &Link| self.is_usable(pool, link) && (any_name || link.label.as_deref() == label);
        self.pools[pool].idle.iter().rev().copied().find(|&id| suits(&self.links[id]))
    }

    fn take_idle(&mut self, pool: PoolId, id: LinkId, role: Role) {
        let idle = &mut self.pools[pool].idle;
        idle.iter().rposition(|&other| other == id).map(|at| idle.remove(at));
        self.links[id].role = role;
    }

    /// The client's own name, if it is going to keep its link for long.
    pub(super) fn label_for(&self, client: ClientId) -> Option<Name> {
        let client = &self.census.clients[client];
        let name = client.name().filter(|name| name.len() <= LONGEST_LABEL)?;
        let stays =
            client.channels.iter().any(|&(_, channel)| self.census.channels[channel].pin.is_some_and(Pin::lasts));
        stays.then(|| name.into())
    }

    /// The client's open private link. With None, it is woken when there is one.
    pub(crate) fn private_link(&mut self, id: ClientId) -> Option<LinkId> {
        let client = &self.census.clients[id];
        let pool = client.pool?;
        if client.private.is_none() && !client.wait.private {
            let first_in_line = self.pools[pool].waiting_for_private.is_empty();
            if !(first_in_line && self.claim_idle(pool, id)) {
                self.start_waiting(id);
                self.census.clients[id].wait.private = true;
                self.pools[pool].waiting_for_private.push_back(id);
            }
        }
        self.census.clients[id]
            .private
            .filter(|&link| self.links[link].state == LinkState::Open && !self.links[link].draining)
    }

    pub(crate) fn room_on_private_link(&mut self, client: ClientId) -> Option<LinkId> {
        let id = self.private_link(client)?;
        let link = &self.links[id];
        if link.has_room(u16::MAX) {
            return Some(id);
        }
        let closing = |&lane: &_| self.lanes[lane].state != crate::link::LaneState::Open;
        if !link.lane_ids().iter().any(closing) {
            let detail =
                format!("number of channels opened has reached the broker's channel_max ({})", link.channel_max);
            self.give_up(client, &Notice::error(code::NOT_ALLOWED, MethodId::CHANNEL_OPEN, detail));
        }
        None
    }

    fn claim_idle(&mut self, pool: PoolId, client: ClientId) -> bool {
        let Some(id) = self.best_idle(pool, self.label_for(client).as_deref()) else { return false };
        self.take_idle(pool, id, Role::Private(client));
        self.census.clients[client].private = Some(id);
        self.private_link_ready(client);
        true
    }

    pub(crate) fn private_link_ready(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        client.wait.private = false;
        if let Some(secret) = &mut client.secret {
            secret.refusals = 0;
        }
        self.advance_secret(id);
        self.wake(id);
    }

    /// Gives back a private link that its client no longer needs.
    pub(crate) fn review_private_link(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        let departed = client.channels.is_empty() && !client.is_present();
        let (Some(link_id), Some(pool)) = (client.private, client.pool) else { return };
        let link = &self.links[link_id];
        match link.state {
            _ if link.is_dialling() && departed => drop(self.take_owner(link_id)),
            // The client's close-ok waits for this close, which is what deletes its exclusive queues.
            LinkState::Open if link.tainted && departed && link.lane_count == 0 => {
                self.pools[pool].wants_spare = link.label.is_none();
                self.close_link(link_id);
                self.work.push_back(Work::Pool(pool));
            }
            LinkState::Open if !link.tainted && link.owned_lanes == 0 && client.errand.is_none() => {
                let (full, draining) = (!link.has_room(u16::MAX), link.draining);
                self.take_owner(link_id);
                if self.links[link_id].lane_count == 0 {
                    self.make_idle(link_id);
                }
                // Its channels may have been waiting for this link.
                if full || draining {
                    self.wake(id);
                }
            }
            _ => {}
        }
    }

    pub(crate) fn wait_for_shared(&mut self, id: ClientId) {
        if let Some(pool) = self.census.clients[id].pool.filter(|_| !self.census.clients[id].wait.shared) {
            self.start_waiting(id);
            self.census.clients[id].wait.shared = true;
            self.pools[pool].waiting.push_back(id);
        }
    }

    fn start_waiting(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        if !client.wait.is_waiting() {
            (client.wait.since, client.wait.failed_dials) = (self.now, 0);
        }
        self.timers.arm(Timer::Client(id), self.now.saturating_add(self.settings.pool.connect_timeout));
        self.work.extend(client.pool.map(Work::Pool));
    }

    /// Lets those who wait for a shared link try again, ahead of those who want a private one.
    pub(crate) fn wake_waiting(&mut self, pool: PoolId) {
        for id in std::mem::take(&mut self.pools[pool].waiting) {
            if let Some(client) = self.census.clients.get_mut(id).filter(|client| client.wait.shared) {
                client.wait.shared = false;
                let (waited, what) =
                    (self.now - client.wait.since, if client.handshake.is_some() { "login" } else { "shared_link" });
                self.shared.metrics.waits.with_label_values(&[what]).observe(waited.as_secs_f64());
                self.wake(id);
            }
        }
        self.work.push_back(Work::Pool(pool));
    }

    pub(crate) fn review_pool(&mut self, id: PoolId) {
        let Some(pool) = self.pools.get_mut(id) else { return };
        while pool
            .waiting
            .pop_front_if(|&mut id| self.census.clients.get(id).is_none_or(|client| !client.wait.shared))
            .is_some()
        {}
        if !pool.waiting.is_empty() {
            if !pool.dialling {
                self.dial_for(id, None);
            }
            self.probe_the_others(id);
        }
        while let Some(&client) = self.pools[id].waiting_for_private.front() {
            let waits = self.census.clients.get(client).is_some_and(|client| client.wait.private);
            let since = self.census.clients.get(client).map_or(self.now, |client| client.wait.since);
            if waits && self.claim_idle(id, client) {
                self.shared
                    .metrics
                    .waits
                    .with_label_values(&["private_link"])
                    .observe((self.now - since).as_secs_f64());
            } else if waits && self.dial_for(id, Some(client)) == Dial::Later {
                break;
            }
            self.pools[id].waiting_for_private.pop_front_if(|first| *first == client);
        }
        let pool = &mut self.pools[id];
        if std::mem::take(&mut pool.wants_spare) && pool.idle.is_empty() && !pool.dialling && !self.stopping {
            self.dial_spare(id);
        }
        if self.stopping && self.pools[id].clients == 0 {
            let unused = |link: &Link| link.pool == Some(id) && (link.role == Role::Idle || link.is_dialling());
            let unused: Vec<_> = self.links.iter().filter(|(_, link)| unused(link)).map(|(id, _)| id).collect();
            unused.into_iter().for_each(|link| self.close_link(link));
        }
        let pool = &self.pools[id];
        if pool.clients == 0 && pool.links == 0 {
            self.pool_index.remove(&pool.key);
            if let Some(checker) = self.pools.remove(id).and_then(|pool| pool.checker) {
                self.leave_pool(checker);
            }
            self.timers.cancel(Timer::Pool(id));
        }
    }
}

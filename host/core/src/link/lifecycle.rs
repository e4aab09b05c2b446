//! A link from open to gone: idling, draining, closing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Class, LaneState, LinkState, Role};
use crate::client::Notice;
use crate::frame::{Method, MethodId, code};
use crate::policy::Cause;
use crate::timers::Timer;
use crate::{Action, Core, Endpoint, LinkId, Policy, Time, Work};

/// Half intervals: the two missed heartbeats of the specification.
const SILENT_TICKS: u8 = 5;
const CLOSE_WAIT: Duration = Duration::from_secs(3);
/// For answers in flight on a link that is being drained.
const DRAIN_WAIT: Duration = Duration::from_secs(5);
/// For a client to read on, while no-ack deliveries are still on their way over such a link.
const READER_WAIT: Duration = Duration::from_secs(60);
const DRAIN_POLL: Duration = Duration::from_millis(10);

impl<P: Policy> Core<P> {
    pub(super) fn link_opened(&mut self, id: LinkId) {
        self.dial_ended(id, "opened");
        let link = &mut self.links[id];
        let Some(pool_id) = link.pool else { return };
        (link.state, link.deadline) = (LinkState::Open, Time::MAX);
        link.tainted |= link.uses_secret;
        link.upstream.links.fetch_add(1, Relaxed);
        self.shared.metrics.links.inc();
        self.timers.cancel(Timer::Link(id));
        self.timers.arm(Timer::Link(id), link.socket.next_tick());
        tracing::debug!(link = link.serial, upstream = link.upstream.name, "link open");
        let pool = &mut self.pools[pool_id];
        pool.open_links += 1;
        (pool.refusals, pool.retry_at) = (0, Time::ZERO);
        if !link.uses_secret {
            self.set_verified(pool_id, true);
        }
        match self.links[id].role {
            Role::Private(client) => self.private_link_ready(client),
            _ => self.make_idle(id),
        }
        self.wake_waiting(pool_id);
        if self.is_out_of_rotation(id) {
            self.drain_link(id);
        }
    }

    /// For a link with no lanes and no owner.
    pub(crate) fn make_idle(&mut self, id: LinkId) {
        self.unlist_link(id);
        let link = &mut self.links[id];
        link.role = Role::Idle;
        let Some(pool) = link.pool.filter(|_| !link.tainted && !link.draining) else { return self.close_link(id) };
        link.deadline = self.now.saturating_add(self.settings.pool.idle_timeout);
        self.timers.arm(Timer::Link(id), link.deadline);
        self.pools[pool].idle.push_back(id);
        self.wake_waiting(pool);
    }

    pub(super) fn lane_freed(&mut self, id: LinkId, was_full: bool) {
        let link = &self.links[id];
        match (link.role, link.pool) {
            (Role::Private(client), _) if was_full => self.wake(client),
            (Role::Private(client), _) => self.work.push_back(Work::Client(client)),
            (Role::Shared(_) | Role::Retiring, _) if link.lane_count == 0 => self.make_idle(id),
            (Role::Shared(_), Some(pool)) if was_full => self.wake_waiting(pool),
            _ => {}
        }
    }

    /// Takes the link off its pool's lists, so that no newcomer finds it.
    pub(crate) fn unlist_link(&mut self, id: LinkId) {
        let link = &self.links[id];
        let Some(pool) = link.pool.map(|pool| &mut self.pools[pool]) else { return };
        match link.role {
            Role::Idle => drop(pool.idle.iter().position(|&other| other == id).map(|at| pool.idle.remove(at))),
            Role::Shared(class) => pool.shared[class as usize].retain(|&other| other != id),
            _ => {}
        }
    }

    /// Stops counting a link as open or dialling. Runs once, whoever ends it first.
    fn withdraw_link(&mut self, id: LinkId, next: LinkState) {
        let link = &self.links[id];
        if link.state == LinkState::Open {
            link.upstream.links.fetch_sub(1, Relaxed);
            self.shared.metrics.links.dec();
            link.pool.into_iter().for_each(|pool| self.pools[pool].open_links -= 1);
            self.unlist_link(id);
            self.link_unblocked(id);
        }
        let link = &mut self.links[id];
        if !matches!(std::mem::replace(&mut link.state, next), LinkState::Closing | LinkState::Ended) {
            self.shared.links.fetch_sub(1, Relaxed);
        }
        link.deadline = self.now + CLOSE_WAIT;
        self.timers.arm(Timer::Link(id), link.deadline);
        self.release_stalled(id);
    }

    /// Closes a link in good order. Closing it again does nothing.
    pub(crate) fn close_link(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if link.is_dialling() {
            self.dial_ended(id, "abandoned");
            self.withdraw_link(id, LinkState::Closing);
            self.drop_link(id, &Cause::Drained);
        } else if link.state == LinkState::Open {
            link.send(
                &mut self.actions,
                0,
                &Method::ConnectionClose { code: code::SUCCESS, text: b"OK", class: 0, method: 0 },
            );
            self.withdraw_link(id, LinkState::Closing);
        }
    }

    pub(super) fn broker_closes_link(&mut self, id: LinkId, notice: &Notice) {
        self.links[id].socket.send(&mut self.actions, 0, &Method::ConnectionCloseOk {});
        self.end_link(id, &Cause::Closed(notice.reply.clone()), notice.about);
        if self.links[id].socket.outbox.is_empty() {
            self.drop_link(id, &Cause::Drained);
        }
    }

    /// Ends the link and closes its socket.
    pub(crate) fn drop_link(&mut self, id: LinkId, cause: &Cause) {
        self.actions.push_back(Action::Close(Endpoint::Link(id)));
        self.link_disconnected(id, cause);
    }

    pub(crate) fn link_disconnected(&mut self, id: LinkId, cause: &Cause) {
        self.end_link(id, cause, MethodId::default());
        self.timers.cancel(Timer::Link(id));
        self.links.remove(id);
    }

    /// Deals with whoever depended on the link. A second report of the same end does nothing.
    fn end_link(&mut self, id: LinkId, cause: &Cause, about: MethodId) {
        let before = self.links[id].state;
        if self.links[id].is_dialling() {
            let outcome = match (before, cause) {
                (LinkState::Parked | LinkState::Authenticated, _) => "abandoned",
                (_, Cause::Closed(_)) => "refused",
                _ => "failed",
            };
            self.dial_ended(id, outcome);
        }
        self.withdraw_link(id, LinkState::Ended);
        let link = &self.links[id];
        let in_use = link.owned_lanes > 0
            || matches!(link.role, Role::Private(client) if self.census.clients[client].is_present());
        match before {
            LinkState::Ended => return,
            LinkState::Open => self.lose_link(id, cause, about),
            LinkState::Closing if link.draining && in_use => self.lose_link(id, &Cause::Drained, about),
            LinkState::Closing | LinkState::Parked | LinkState::Authenticated => {}
            LinkState::Connecting | LinkState::AwaitingStart => self.upstream_unreachable(id, cause),
            LinkState::AwaitingTune | LinkState::AwaitingOpenOk => self.login_refused(id, cause),
        }
        self.links[id].lane_ids().into_iter().for_each(|lane| self.free_lane(lane));
        if let Some(client) = self.take_owner(id) {
            self.wake(client);
        }
        self.greeting_dial_ended(id);
        if let Some(pool) = self.links[id].pool.take() {
            self.pools[pool].links -= 1;
            self.pools[pool].authenticated.retain(|&other| other != id);
            self.work.push_back(Work::Pool(pool));
        }
    }

    /// Parts a private link from its client.
    pub(crate) fn take_owner(&mut self, id: LinkId) -> Option<crate::ClientId> {
        let link = &mut self.links[id];
        let Role::Private(client) = link.role else { return None };
        link.role = if link.is_dialling() { Role::Spare } else { Role::Retiring };
        link.socket.resume(&mut self.actions);
        self.census.clients[client].private = None;
        Some(client)
    }

    pub(crate) fn is_out_of_rotation(&self, id: LinkId) -> bool {
        let link = &self.links[id];
        link.pool.is_some_and(|pool| {
            !self.candidates(pool).iter().any(|known| std::sync::Arc::ptr_eq(known, &link.upstream))
        })
    }

    /// Channels leave a shared link by themselves. Any other falls quiet, closes and is recovered.
    pub(crate) fn drain_link(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if link.state != LinkState::Open || std::mem::replace(&mut link.draining, true) {
            return;
        }
        if link.role == Role::Idle {
            return self.close_link(id);
        }
        link.deadline = self.now + DRAIN_WAIT;
        self.timers.arm(Timer::Link(id), self.now);
        let channels = link.lane_ids().into_iter().filter_map(|lane| self.lanes[lane].channel());
        self.work.extend(channels.map(Work::Channel));
        self.unlist_link(id);
    }

    fn advance_drain(&mut self, id: LinkId) {
        let mut quiet = true;
        for lane in self.links[id].lane_ids() {
            self.fence(lane);
            let state = &self.lanes[lane];
            quiet &= state.state == LaneState::Open
                && state.pending.is_empty()
                && !self.may_buffer_publishes(lane)
                && state.channel().is_none_or(|channel| !self.has_publishes_in_flight(channel, lane));
        }
        let link = &mut self.links[id];
        // The broker needs its time after an alarm, when it reads what has piled up.
        if link.blocked {
            link.deadline = self.now + DRAIN_WAIT;
        }
        if (quiet || self.now >= link.deadline) && !self.awaits_last_deliveries(id) {
            self.close_link(id);
        } else {
            self.timers.arm(Timer::Link(id), self.now + DRAIN_POLL);
        }
    }

    fn awaits_last_deliveries(&mut self, id: LinkId) -> bool {
        let mut delivering = false;
        for lane in self.links[id].lane_ids() {
            if let (Some(channel), LaneState::Open) = (self.lanes[lane].channel(), self.lanes[lane].state) {
                delivering |= self.suspend_no_ack_consumers(channel, lane);
            }
        }
        delivering && self.now < self.links[id].heard_at + READER_WAIT
    }

    pub(crate) fn link_timer(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(id) else { return };
        if link.state != LinkState::Open {
            if self.now < link.deadline {
                return self.timers.arm(Timer::Link(id), link.deadline);
            }
            return self.drop_link(id, &Cause::Dropped("no answer within pool.connect_timeout".into()));
        }
        link.socket.tick(&mut self.actions, self.now);
        if link.socket.silent_ticks >= SILENT_TICKS {
            return self.drop_link(id, &Cause::Silent);
        }
        self.timers.arm(Timer::Link(id), link.socket.next_tick());
        match link.role {
            Role::Private(_) | Role::Shared(Class::Consumers) if link.draining => self.advance_drain(id),
            Role::Idle if self.now < link.deadline => self.timers.arm(Timer::Link(id), link.deadline),
            // The last link shows us a deleted user or a lost broker, and outlives a changed password.
            Role::Idle
                if link.pool.is_some_and(|pool| self.pools[pool].open_links == 1 && self.pools[pool].clients > 0) =>
            {
                link.deadline = self.now.saturating_add(self.settings.pool.idle_timeout.max(Duration::from_secs(1)));
                self.timers.arm(Timer::Link(id), link.deadline);
            }
            Role::Idle => self.close_link(id),
            _ => {}
        }
    }
}

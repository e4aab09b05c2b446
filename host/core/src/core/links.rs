//! Sees lanes and links to their end.

use std::time::Duration;

use super::{Core, Policy};
use crate::channel::handlers::{lane_loss, moves};
use crate::client::handover::{self, Drain};
use crate::client::restore;
use crate::close_reason::CloseReason;
use crate::frame::MethodId;
use crate::id::{ClientId, Endpoint, LaneId, LinkId, Task};
use crate::link::{Closed, Owner, Timeout};
use crate::policy::{Cause, CloseOrigin};
use crate::pool::Pool;
use crate::pool::lifecycle::{self, Ending};
use crate::socket::Action;

const DRAIN_POLL: Duration = Duration::from_millis(10);

impl<P: Policy> Core<P> {
    pub(super) fn review_lane(&mut self, id: LaneId) {
        self.run_delayed(id);
        if let Some(channel) = self.pools.links()[id].channel() {
            self.with_channel(channel, |channel, env| lane_loss::leave_if_blocked(channel, id, env));
        }
        let (awaits_confirms, is_scarce) = (self.awaits_confirms(id), self.has_met_channel_limit(id));
        let closed = self.pools.links_mut().advance_close(id, awaits_confirms, is_scarce, &mut self.cx);
        self.lane_closed(id, closed);
    }

    fn awaits_confirms(&self, id: LaneId) -> bool {
        self.pools.links()[id].channel().is_some_and(|it| self.clients.channels()[it].publishes().awaits_confirms())
    }

    pub(super) fn has_publishes_in_flight(&self, id: LaneId) -> bool {
        let links = self.pools.links();
        links[id].channel().is_some_and(|channel| self.clients.channels()[channel].has_publishes_in_flight(id, links))
    }

    fn has_met_channel_limit(&self, id: LaneId) -> bool {
        self.pools.of_link(self.pools.links()[id].link()).is_some_and(Pool::has_met_channel_limit)
    }

    /// For a close that we began.
    pub(super) fn lane_closed(&mut self, id: LaneId, closed: Closed) {
        match closed {
            Closed::NotYet => {}
            Closed::ForOwner => self.detach_lane(id),
            Closed::Fully => {
                let (lane, allows_spare) = (&self.pools.links()[id], !self.has_met_channel_limit(id));
                let (link, was_owned) = (lane.link(), lane.owner().is_some());
                self.pools.links_mut()[id].end();
                self.run_delayed(id);
                self.free_lane(id);
                if was_owned {
                    self.pools.links_mut().keep_spare(link, allows_spare, &mut self.cx);
                }
            }
        }
    }

    pub(super) fn broker_closes_lane(&mut self, id: LaneId, reason: Box<CloseReason>) {
        let lane = &mut self.pools.links_mut()[id];
        if lane.is_crossed() {
            return;
        }
        let crossed_ours = lane.awaits_close_ok();
        lane.end();
        self.run_delayed(id);
        let lane = &self.pools.links()[id];
        match (lane.owner(), lane.pending().attaching().filter(|_| reason.about == MethodId::BASIC_CONSUME)) {
            (Some(Owner::Channel(channel)), Some(consumer))
                if !self.clients.channels()[channel].closing().is_released() =>
            {
                self.with_client(self.clients.channels()[channel].client(), |client, env| {
                    restore::attach_refused(client, (channel, consumer), id, &reason.reply, env);
                });
            }
            (Some(Owner::Channel(channel)), _) => {
                self.with_channel(channel, |channel, env| lane_loss::closed_by_broker(channel, id, reason, env));
            }
            (Some(Owner::Parked(channel)), _) => self.with_channel(channel, |channel, env| {
                if moves::lose_parked(channel, id, env) {
                    channel.fail(reason, CloseOrigin::Broker, env);
                }
            }),
            (Some(Owner::Replay(client)), _) => {
                self.with_client(client, |it, env| restore::refused(it, &reason.reply, env))
            }
            (None, _) => {}
        }
        self.detach_lane(id);
        if self.pools.links_mut().answer_close(id, crossed_ours, &mut self.cx) == Closed::Fully {
            self.free_lane(id);
        }
    }

    pub(super) fn detach_lane(&mut self, id: LaneId) {
        if let Some(client) = self.clients.owner_of(&self.pools.links()[id]) {
            self.with_client(client, |client, env| client.detach_lane(id, env));
        }
    }

    fn free_lane(&mut self, id: LaneId) {
        self.detach_lane(id);
        lifecycle::free_lane(&mut self.pools, id, &mut self.clients, &mut self.cx);
    }

    pub(super) fn link_timer(&mut self, id: LinkId) {
        match self.pools.links_mut()[id].run_timer(&mut self.cx) {
            None => {}
            Some(Timeout::NoAnswer) => self.drop_link(id, &Cause::timed_out()),
            Some(Timeout::Silent) => self.drop_link(id, &Cause::Silent),
            Some(Timeout::Idle) => lifecycle::idle_timed_out(&mut self.pools, id, &mut self.clients, &mut self.cx),
            Some(Timeout::Draining(owner)) => self.advance_drain(id, owner),
        }
    }

    fn advance_drain(&mut self, id: LinkId, owner: ClientId) {
        match self.with_client(owner, |client, env| handover::advance(client, id, env)) {
            Drain::Wait => self.cx.timers.arm(Task::Link(id), self.cx.now + DRAIN_POLL),
            Drain::CloseLink => lifecycle::close_link(&mut self.pools, id, &mut self.clients, &mut self.cx),
            Drain::Leave(lanes) => self.go_on_without(id, &lanes, &Cause::Drained, MethodId::default()),
        }
    }

    /// Ends the link and closes its socket.
    pub(super) fn drop_link(&mut self, id: LinkId, cause: &Cause) {
        self.cx.actions.push_back(Action::Close(Endpoint::Link(id)));
        self.link_disconnected(id, cause);
    }

    pub(super) fn link_disconnected(&mut self, id: LinkId, cause: &Cause) {
        self.end_link(id, cause, MethodId::default());
        self.pools.links_mut().remove(id, &mut self.cx);
    }

    /// Deals with whoever depended on the link.
    pub(super) fn end_link(&mut self, id: LinkId, cause: &Cause, about: MethodId) {
        match lifecycle::end_link(&mut self.pools, id, cause, &mut self.clients, &mut self.cx) {
            None => return,
            Some(Ending::Harmless) => {}
            Some(Ending::Lost(cause)) => self.link_lost(id, &cause, about),
            Some(Ending::Unanswered) => self.close_unanswered(id, cause),
            Some(Ending::Unreachable) => self.upstream_unreachable(id, cause),
            Some(Ending::Refused) => self.login_refused(id, cause),
        }
        self.pools.links()[id].lanes().ids().into_iter().for_each(|lane| self.free_lane(lane));
        lifecycle::release_link(&mut self.pools, id, &mut self.clients, &mut self.cx);
    }
}

//! Closing a lane without losing what was sent on it.
//!
//! A RabbitMQ channel buffers a burst of publishes or acks for a quorum queue, and drops that buffer
//! when it closes. No answer shows that the buffer is empty, so after a burst the lane is left open
//! for a while. Its client waits for that only if the close has something to requeue or delete,
//! or the broker allows few channels.

use std::time::Duration;

use super::lane::BURST_GAP;
use super::{Awaited, LaneState, LinkState, Owner};
use crate::channel::Mode;
use crate::client::Notice;
use crate::frame::{Method, MethodId, code};
use crate::journal::Name;
use crate::policy::CloseOrigin;
use crate::timers::Timer;
use crate::{Core, LaneId, Policy, Work};

const LINGER: Duration = Duration::from_secs(1);
/// While a client waits. A pause of 100 ms was enough for acks on RabbitMQ 3.10 and 4.2.
const SHORT_LINGER: Duration = Duration::from_millis(250);
/// The broker begins to buffer at 32 unapplied commands.
const SAFE_SETTLEMENTS: u32 = 16;
/// For answers before a close, and for the broker's close-ok after a crossing.
const ANSWER_WAIT: Duration = Duration::from_secs(30);

impl<P: Policy> Core<P> {
    /// Starts the lane's one close. Its owner, if it has one, keeps it until the broker has let go.
    pub(crate) fn retire_lane(&mut self, id: LaneId, consumer_tags: Vec<Name>, holds_deliveries: bool) {
        let lane = &mut self.lanes[id];
        if lane.state == LaneState::Open {
            lane.state = LaneState::Settling(self.now + ANSWER_WAIT);
            lane.consumer_tags = consumer_tags;
            lane.holds_deliveries |= holds_deliveries;
            self.work.push_back(Work::Lane(id));
        }
    }

    pub(crate) fn review_lane(&mut self, id: LaneId) {
        if self.lanes.contains_key(id) {
            self.run_parked(id);
            self.free_owner_if_blocked(id);
            self.advance_retirement(id);
        }
    }

    fn advance_retirement(&mut self, id: LaneId) {
        let lane = &self.lanes[id];
        let asking = lane.pending.iter().any(|pending| pending.awaited != Awaited::Routine);
        match lane.state {
            LaneState::Settling(until) if asking && self.now < until => self.timers.arm(Timer::Lane(id), until),
            LaneState::Settling(_) if asking || !self.had_burst(id) => self.send_close(id),
            LaneState::Settling(_) => {
                // A cancel also makes the broker flush that consumer's acks.
                for tag in std::mem::take(&mut self.lanes[id].consumer_tags) {
                    self.send_request(id, &Method::BasicCancel { tag: &tag, flags: 0 }, Awaited::Routine);
                }
                self.send_fence(id);
                self.lanes[id].state = LaneState::Fencing(self.now + ANSWER_WAIT);
                self.timers.arm(Timer::Lane(id), self.now + ANSWER_WAIT);
            }
            LaneState::Fencing(_) if lane.pending.is_empty() => {
                let link = &self.links[lane.link];
                let is_scarce = link.pool.is_some_and(|pool| self.pools[pool].has_met_channel_limit());
                let awaited = lane.holds_deliveries || link.tainted || is_scarce;
                let until = self.now + if awaited { SHORT_LINGER } else { LINGER };
                self.lanes[id].state = LaneState::Lingering(until);
                self.timers.arm(Timer::Lane(id), until);
                if !awaited {
                    self.disown_lane(id);
                }
            }
            // A slow broker gets as long as it needs for publishes; heartbeats bound that wait.
            LaneState::Fencing(_) if lane.unfenced() > 0 => {}
            LaneState::Fencing(until) | LaneState::Lingering(until) | LaneState::Crossed(until) if self.now < until => {
                self.timers.arm(Timer::Lane(id), until);
            }
            LaneState::Fencing(_) | LaneState::Lingering(_) => self.send_close(id),
            LaneState::Crossed(_) if self.links[lane.link].blocked => {
                self.timers.arm(Timer::Lane(id), self.now + LINGER)
            }
            LaneState::Crossed(_) => self.lane_closed(id),
            LaneState::Open | LaneState::Closing | LaneState::Ended => {}
        }
    }

    pub(super) fn may_buffer_publishes(&self, id: LaneId) -> bool {
        let lane = &self.lanes[id];
        let all_confirmed = lane.mode == Mode::Confirm
            && lane.channel().is_none_or(|channel| self.census.channels[channel].confirms.is_empty());
        // A broker that was slow or blocked has only just handled what was sent long ago.
        let recent = lane.unfenced() > 0 || self.now < (lane.published_at + LINGER).max(lane.fenced_at + SHORT_LINGER);
        lane.mode != Mode::Transaction && lane.published > 1 && !all_confirmed && recent
    }

    fn had_burst(&self, id: LaneId) -> bool {
        let lane = &self.lanes[id];
        let settlements = lane.settlement_burst > SAFE_SETTLEMENTS && self.now < lane.settled_at + BURST_GAP;
        self.may_buffer_publishes(id) || (lane.mode != Mode::Transaction && settlements)
    }

    fn send_close(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        lane.state = LaneState::Closing;
        let close = Method::ChannelClose { code: code::SUCCESS, text: b"OK", class: 0, method: 0 };
        self.links[lane.link].send(&mut self.actions, lane.number, &close);
    }

    /// The broker's channel.close-ok.
    pub(super) fn lane_closed(&mut self, id: LaneId) {
        let lane = &self.lanes[id];
        match lane.state {
            LaneState::Crossed(_) => {
                self.links[lane.link].send(&mut self.actions, lane.number, &Method::ChannelCloseOk {})
            }
            LaneState::Closing => {}
            _ => return,
        }
        let (link, was_owned) = (lane.link, lane.owner.is_some());
        self.end_lane(id);
        self.free_lane(id);
        if was_owned {
            self.keep_spare(link);
        }
    }

    /// Stops all sending on the lane, and passes on what was held back.
    pub(crate) fn end_lane(&mut self, id: LaneId) {
        self.lanes[id].state = LaneState::Ended;
        self.run_parked(id);
    }

    /// The broker's channel.close.
    pub(super) fn broker_closes_lane(&mut self, id: LaneId, notice: Box<Notice>) {
        let before = self.lanes[id].state;
        if matches!(before, LaneState::Crossed(_)) {
            return;
        }
        self.end_lane(id);
        let lane = &self.lanes[id];
        let restoring = lane.pending.iter().find_map(|pending| match pending.awaited {
            Awaited::Consume(consumer) if notice.about == MethodId::BASIC_CONSUME => Some(consumer),
            _ => None,
        });
        match (lane.owner, restoring) {
            (Some(Owner::Channel(channel)), Some(consumer)) if !self.census.channels[channel].ending.releasing => {
                self.attach_failed(channel, id, consumer, notice.reply);
            }
            (Some(Owner::Channel(channel)), _) => {
                if !self.retry_if_locked(channel, id, &notice.reply) {
                    self.fail_channel(channel, notice, CloseOrigin::Broker);
                }
            }
            (Some(Owner::Errand(client)), _) => self.errand_failed(client, &notice.reply),
            (None, _) => {}
        }
        self.disown_lane(id);
        let lane = &mut self.lanes[id];
        let link = &mut self.links[lane.link];
        if before == LaneState::Closing && link.state == LinkState::Open {
            // If our close and close-ok reach it together, the broker may lose its own close-ok.
            lane.state = LaneState::Crossed(self.now + ANSWER_WAIT);
            self.timers.arm(Timer::Lane(id), self.now + ANSWER_WAIT);
        } else {
            link.send(&mut self.actions, lane.number, &Method::ChannelCloseOk {});
            self.free_lane(id);
        }
    }
}

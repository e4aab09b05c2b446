//! A client's acks, nacks and rejects.

use std::collections::VecDeque;

use super::Mode;
use crate::client::Notice;
use crate::frame::{Method, MethodId, code, flag};
use crate::ledger::{Run, Side};
use crate::policy::{CloseOrigin, Direction};
use crate::{ChannelId, Core, Policy};

#[derive(Clone, Copy, Debug)]
pub struct Settlement {
    id: MethodId,
    tag: u64,
    flags: u8,
    /// The last tag that the client had been given when it sent this, which is as far as tag 0 reaches.
    horizon: u64,
}

impl Settlement {
    pub fn of(method: Method) -> Option<Self> {
        match method {
            Method::BasicAck { delivery_tag: tag, flags }
            | Method::BasicNack { delivery_tag: tag, flags }
            | Method::BasicReject { delivery_tag: tag, flags } => {
                Some(Self { id: method.id(), tag, flags, horizon: u64::MAX })
            }
            _ => None,
        }
    }

    pub fn sent_after(self, horizon: u64) -> Self {
        Self { horizon, ..self }
    }

    fn with_tag(self, delivery_tag: u64) -> Method<'static> {
        let flags = self.flags;
        match self.id {
            MethodId::BASIC_ACK => Method::BasicAck { delivery_tag, flags },
            MethodId::BASIC_NACK => Method::BasicNack { delivery_tag, flags },
            _ => Method::BasicReject { delivery_tag, flags },
        }
    }

    fn is_multiple(self) -> bool {
        self.id != MethodId::BASIC_REJECT && self.flags & flag::MULTIPLE != 0
    }
}

impl<P: Policy> Core<P> {
    /// Returns the settlement if it has to wait.
    pub(super) fn settle(&mut self, id: ChannelId, settlement: Settlement) -> Option<Settlement> {
        if self.census.channels[id].side_lane.is_some() && !self.main_lane_is_fenced(id) {
            return Some(settlement);
        }
        if self.interests.wants(Direction::ToBroker, settlement.id)
            && self.is_refused(id, Direction::ToBroker, &settlement.with_tag(settlement.tag).to_vec())
        {
            return None;
        }
        if settlement.id != MethodId::BASIC_ACK && self.shares_a_stream(id) {
            // After the move its tag is a stale one.
            self.unshare_stream(id);
        }
        let (channel, multiple) = (&mut self.census.channels[id], settlement.is_multiple());
        let everything = multiple && settlement.tag == 0;
        let in_transaction = channel.mode == Mode::Transaction;
        let tag = if everything { settlement.horizon } else { settlement.tag };
        let is_open = everything || channel.unacked.contains(Side::Client, tag);
        let is_stale = !is_open && (1..=channel.stale_tags).contains(&tag);
        let covers_lost = multiple && channel.lost_up_to > 0 && tag >= channel.lost_up_to;
        // A transaction that lost one of its acks must not be committed without it.
        let detail = match (is_open || is_stale, in_transaction && (is_stale || covers_lost)) {
            (false, _) => Some(format!("unknown delivery tag {tag}")),
            (_, true) => Some("a delivery was requeued and cannot be part of a transaction".into()),
            (true, false) => None,
        };
        if let Some(detail) = detail {
            self.fail_channel(id, Notice::error(code::PRECONDITION_FAILED, settlement.id, detail), CloseOrigin::Broker);
            return None;
        }
        if covers_lost || tag == channel.lost_up_to {
            channel.lost_up_to = 0;
        }
        let highest = channel.unacked.settle(Side::Client, tag, multiple, |run| {
            if in_transaction {
                channel.tx_settled.push(run);
            }
            if let Some(consumer) = run.consumer.and_then(|consumer| self.census.consumers.get_mut(consumer)) {
                // Until the commit it still keeps them from other consumers.
                consumer.unacked = consumer.unacked.saturating_sub(if in_transaction { 0 } else { run.len });
                consumer.settled += run.len;
                consumer.progress_at = self.now;
            }
        })?;
        channel.tx_dirty |= in_transaction;
        let lane = channel.consuming_lane()?;
        self.send_settlement(lane, &settlement.with_tag(highest.last(Side::Broker)));
        None
    }

    fn shares_a_stream(&self, id: ChannelId) -> bool {
        let channel = &self.census.channels[id];
        channel.side_lane.is_some() && channel.consumers.values().any(|&id| self.census.consumers[id].traits.stream)
    }

    pub(super) fn commit(&mut self, id: ChannelId) {
        let channel = &mut self.census.channels[id];
        channel.tx_dirty = false;
        for run in std::mem::take(&mut channel.tx_settled) {
            if let Some(consumer) = run.consumer.and_then(|consumer| self.census.consumers.get_mut(consumer)) {
                (consumer.unacked, consumer.progress_at) = (consumer.unacked.saturating_sub(run.len), self.now);
            }
        }
    }

    pub(super) fn roll_back(&mut self, id: ChannelId) {
        let channel = &mut self.census.channels[id];
        channel.tx_dirty = false;
        channel.unacked.restore(std::mem::take(&mut channel.tx_settled));
    }

    /// The broker has requeued all that the channel held.
    pub(crate) fn forget_unacked(&mut self, id: ChannelId) {
        let channel = &mut self.census.channels[id];
        channel.unacked.take_all();
        channel.stale_tags = channel.unacked.last;
        for &consumer in channel.consumers.values() {
            self.census.consumers[consumer].unacked = 0;
        }
    }

    /// Takes deliveries from the client and gives them back to their queue.
    pub(super) fn requeue(&mut self, id: ChannelId, runs: VecDeque<Run>, stream: bool) {
        let channel = &mut self.census.channels[id];
        channel.stale_tags = channel.stale_tags.max(runs.back().map_or(0, |run| run.last(Side::Client)));
        let Some(lane) = channel.consuming_lane() else { return };
        for delivery_tag in runs.iter().flat_map(|run| run.tags(Side::Broker)) {
            // A stream keeps its messages anyway, and on 3.10 a reject there closes the connection.
            let method = match stream {
                true => Method::BasicAck { delivery_tag, flags: 0 },
                false => Method::BasicReject { delivery_tag, flags: flag::REQUEUE },
            };
            self.send_settlement(lane, &method);
        }
    }
}

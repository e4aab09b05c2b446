//! Broker alarms. The broker stops reading any connection that publishes during one.

use super::{LaneState, Role};
use crate::frame::Method;
use crate::{ClientId, Core, LaneId, LinkId, Policy, Work};

impl<P: Policy> Core<P> {
    pub(super) fn link_blocked(&mut self, id: LinkId, reason: &[u8]) {
        let link = &mut self.links[id];
        let Some(pool) = link.pool.filter(|_| !link.blocked).map(|pool| &mut self.pools[pool]) else { return };
        link.blocked = true;
        if self.blocked_links == 0 {
            tracing::warn!(upstream = link.upstream.name, reason = %String::from_utf8_lossy(reason), "the broker blocks publishers");
        }
        self.blocked_links += 1;
        self.shared.metrics.blocked_links.inc();
        // Its client can keep us from reading the all-clear, so nobody else may wait for that.
        if let Role::Private(client) = link.role {
            link.blocks_only = Some(client);
            return self.tell_blocked(client, reason);
        }
        pool.blocked_links += 1;
        pool.alarm_reason = reason.into();
        for lane in link.lane_ids() {
            match self.lanes[lane].channel() {
                Some(channel) if self.has_publishes_in_flight(channel, lane) => {
                    self.await_all_clear(self.census.channels[channel].client);
                }
                _ => self.work.push_back(Work::Lane(lane)),
            }
        }
    }

    /// Frees a channel whose request or close is stuck behind a neighbour's publish. Any request on
    /// a shared link can be made twice.
    pub(super) fn free_owner_if_blocked(&mut self, id: LaneId) {
        let lane = &self.lanes[id];
        let link = &self.links[lane.link];
        let Some(channel) = lane.channel().filter(|_| link.blocked && matches!(link.role, Role::Shared(_))) else {
            return;
        };
        let stuck = lane.state != LaneState::Open || self.census.channels[channel].request.is_some();
        if stuck && self.census.channels[channel].lane == Some(id) && !self.has_publishes_in_flight(channel, id) {
            self.strip_lane(channel, id, false);
            self.retire_lane(id, Vec::new(), false);
        }
    }

    pub(super) fn link_unblocked(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let Some(pool_id) = link.pool.filter(|_| link.blocked) else { return };
        link.blocked = false;
        self.blocked_links -= 1;
        self.shared.metrics.blocked_links.dec();
        let pool = &mut self.pools[pool_id];
        if let Some(client) = link.blocks_only.take() {
            self.all_clear(client);
            return self.wake_waiting(pool_id);
        }
        pool.blocked_links -= 1;
        if pool.blocked_links > 0 {
            return;
        }
        for id in std::mem::take(&mut pool.awaiting_all_clear) {
            if let Some(client) = self.census.clients.get_mut(id) {
                client.awaits_all_clear = false;
                self.all_clear(id);
            }
        }
        self.wake_waiting(pool_id);
    }

    fn all_clear(&mut self, id: ClientId) {
        if let Some(client) = self.census.clients.get_mut(id) {
            client.resumed_at = self.now;
            self.tell_unblocked(id);
            self.wake(id);
        }
    }

    pub(crate) fn await_all_clear(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        let Some(pool) = client.pool.filter(|_| !client.awaits_all_clear).map(|pool| &mut self.pools[pool]) else {
            return;
        };
        client.awaits_all_clear = true;
        pool.awaiting_all_clear.push(id);
        let reason = pool.alarm_reason.clone();
        self.tell_blocked(id, &reason);
    }

    /// A publish has to wait, which is worth telling the client if the reason is an outage.
    #[inline]
    pub(crate) fn note_waiting_publish(&mut self, id: ClientId) {
        if self.census.clients[id].recovery.is_some() {
            self.tell_blocked(id, b"the proxy is reconnecting to the broker");
        }
    }

    fn tell_blocked(&mut self, id: ClientId, reason: &[u8]) {
        let client = &mut self.census.clients[id];
        if !std::mem::replace(&mut client.blocked, true) && client.understands_blocked && client.is_present() {
            self.send_to_client(id, 0, &Method::ConnectionBlocked { reason });
        }
    }

    pub(crate) fn tell_unblocked(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        let own_link_blocked = client.private.is_some_and(|link| self.links[link].blocked);
        let free = !client.awaits_all_clear && !own_link_blocked && client.recovery.is_none();
        if free && std::mem::take(&mut client.blocked) && client.understands_blocked && client.is_present() {
            self.send_to_client(id, 0, &Method::ConnectionUnblocked {});
        }
    }
}

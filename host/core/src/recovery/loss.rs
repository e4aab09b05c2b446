//! The loss of a link: what was at risk, whom the policy holds, and what each channel is told.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::channel::{Command, ConsumerState, Mode, Pin};
use crate::client::{Client, Notice, Phase};
use crate::frame::{MethodId, code};
use crate::link::{Awaited, LaneState, LinkState, Owner};
use crate::policy::{Cause, ClientInfo, CloseOrigin, DialPlan, Exposure, Loss, Reply};
use crate::toll::Harm;
use crate::{ChannelId, ClientId, Core, LaneId, LinkId, Policy, PoolId, Time, Work};

/// A request that is in flight at this many losses is taken to be their cause.
const MOST_LOSSES: u8 = 5;
/// How long a pool keeps new channels off shared links after it met the broker's channel limit.
const CAUTIOUS_FOR: Duration = Duration::from_secs(300);

type Exposures = BTreeMap<ClientId, Exposure>;

impl<P: Policy> Core<P> {
    pub(crate) fn lose_link(&mut self, id: LinkId, cause: &Cause, about: MethodId) {
        let (lanes, upstream) = (self.links[id].lane_ids(), self.links[id].upstream.clone());
        let Some(pool) = self.links[id].pool else { return };
        lanes.iter().for_each(|&lane| self.lanes[lane].state = LaneState::Ended);
        lanes.iter().for_each(|&lane| self.end_lane(lane));
        let mistake = match cause {
            Cause::Closed(reply) if reply.code != code::CONNECTION_FORCED => Some(reply),
            _ => None,
        };
        let mut exposures = self.exposures(&lanes);
        let owner = self.take_owner(id);
        // One that is leaving may have waited for nothing but this link.
        self.work.extend(owner.map(Work::Client));
        exposures
            .extend(owner.filter(|client| !exposures.contains_key(client)).map(|client| (client, Exposure::default())));
        let mut doubtful = BTreeSet::new();
        if mistake.is_none() && *cause != Cause::Drained {
            if self.pools[pool].open_links == 0 {
                // Clients without a lane have lost their broker too, and perhaps what they declared.
                for (client, _) in self.present_clients(pool) {
                    exposures.entry(client).or_default();
                }
            } else {
                doubtful = self.may_have_missed_a_restart(id, pool);
                doubtful.retain(|client| !exposures.contains_key(client));
                exposures.extend(doubtful.iter().map(|&client| (client, Exposure::default())));
            }
        }
        self.note_loss(id, pool, cause, mistake, owner.is_some());
        if let Some(client) = owner {
            // 541 also comes from a node that fails under an innocent channel.
            let provoked = lanes.iter().any(|&lane| self.lanes[lane].risky || self.lanes[lane].awaits(Awaited::Client));
            if let Some(reply) = mistake.filter(|reply| reply.code != code::INTERNAL_ERROR || provoked) {
                self.dismiss(client, &Notice { reply: reply.clone(), about });
                self.strip_lanes(&lanes, None);
                return self.give_up(client, &Notice::of(reply.clone()));
            }
            let client = &mut self.census.clients[client];
            client.journal.iter_mut().for_each(|journal| journal.lose_exclusive_queues());
            client.secret.iter_mut().for_each(|secret| secret.link_lost());
        }
        let suspect = mistake.map(|_| Pin::Suspect);
        if let Some(plan) =
            self.decide(exposures, &doubtful, &upstream.name, cause, |core| core.strip_lanes(&lanes, suspect))
        {
            let retry_at = self.after(plan.after.min(self.settings.limits.max_hold));
            if mistake.is_none() && self.health(&upstream).failures == 0 {
                self.health(&upstream).retry_at = retry_at;
            }
            self.pools[pool].prefer = plan.prefer;
        }
    }

    fn present_clients(&self, pool: PoolId) -> impl Iterator<Item = (ClientId, &Client)> {
        self.census.clients.iter().filter(move |(_, client)| client.pool == Some(pool) && client.is_present())
    }

    /// After a silent restart, new links are open by the time that the last dead one is found. Then no
    /// link has been with that broker since the lost one last heard from it, and none vouches for what
    /// was declared before the oldest opened. A private link speaks for its own client.
    fn may_have_missed_a_restart(&self, lost: LinkId, pool: PoolId) -> BTreeSet<ClientId> {
        let (lost, mut oldest) = (&self.links[lost], Time::MAX);
        for link in self.links.values().filter(|link| link.state == LinkState::Open && link.pool == Some(pool)) {
            if Arc::ptr_eq(&link.upstream, &lost.upstream) {
                oldest = oldest.min(link.since);
            }
            if oldest <= lost.heard_at {
                return BTreeSet::new();
            }
        }
        let is_doubtful = |client: &Client| {
            client.journal.as_ref().is_some_and(|journal| journal.since < oldest) && client.private.is_none()
        };
        self.present_clients(pool).filter(|(_, client)| is_doubtful(client)).map(|(id, _)| id).collect()
    }

    fn note_loss(&mut self, id: LinkId, pool: PoolId, cause: &Cause, mistake: Option<&Reply>, private: bool) {
        let (upstream, pool) = (&self.links[id].upstream, &mut self.pools[pool]);
        let label = match cause {
            Cause::Closed(_) if mistake.is_some() => "mistake",
            Cause::Closed(_) => "closed",
            Cause::Dropped(_) => "dropped",
            Cause::Silent => "silent",
            Cause::Drained => "drained",
        };
        self.shared.metrics.links_lost.with_label_values(&[label]).inc();
        let is_news = match mistake {
            Some(reply) => {
                if !private {
                    pool.forget_shapes();
                }
                if reply.code == code::NOT_ALLOWED && reply.text.contains("channels opened") {
                    pool.cautious_until = self.now + CAUTIOUS_FOR;
                }
                !private
            }
            None if *cause == Cause::Drained => false,
            None => {
                pool.verified_until = None;
                !upstream.down.swap(true, Relaxed)
            }
        };
        // One outage ends many links, and is logged for the first.
        if is_news && !self.stopping {
            tracing::warn!(upstream = upstream.name, reason = %cause, "lost a link to the broker");
        }
    }

    fn exposures(&self, lanes: &[LaneId]) -> Exposures {
        let mut exposures = Exposures::new();
        for &id in lanes {
            let lane = &self.lanes[id];
            let channel = match lane.owner {
                Some(Owner::Channel(channel)) => &self.census.channels[channel],
                Some(Owner::Errand(_)) | None => continue,
            };
            let exposure = exposures.entry(channel.client).or_default();
            if channel.lane == Some(id) {
                exposure.unconfirmed += if lane.mode == Mode::Plain { lane.unfenced() } else { 0 };
                exposure.awaiting_confirm += channel.confirms.open();
                exposure.transactions += u32::from(channel.tx_dirty);
            }
            if channel.consuming_lane() == Some(id) {
                exposure.unacked += channel.unacked.open();
                exposure.consumers += channel.consumers.len() as u32;
            }
        }
        exposures
    }

    /// For clients that need a link when no broker answers.
    pub(crate) fn strand(&mut self, clients: &[ClientId], upstream: &str, cause: &Cause) {
        let place = if upstream.is_empty() { "a broker" } else { upstream };
        let notice = Notice::general(code::CONNECTION_FORCED, format_args!("cannot reach {place}: {cause}"));
        let mut exposures = Exposures::new();
        for &id in clients {
            if self.census.clients[id].phase == Phase::Handshake {
                self.refuse_login(id, &notice);
            } else {
                exposures.insert(id, Exposure::default());
            }
        }
        self.decide(exposures, &BTreeSet::new(), upstream, cause, |_| ());
    }

    /// Holds the clients that the policy wants held and closes the rest, but for the `doubtful`, who
    /// may have lost nothing. `strip` runs when they are closed, so that they hear of nothing else first.
    fn decide(
        &mut self,
        exposures: Exposures,
        doubtful: &BTreeSet<ClientId>,
        upstream: &str,
        cause: &Cause,
        strip: impl FnOnce(&mut Self),
    ) -> Option<DialPlan> {
        let reason = match cause {
            Cause::Closed(reply) if reply.code == code::CONNECTION_FORCED => reply.clone(),
            _ => Notice::general(code::CONNECTION_FORCED, format_args!("lost the broker {upstream}: {cause}")).reply,
        };
        let notice = Notice::of(reason.clone());
        let mut candidates = Vec::new();
        for (id, mut exposure) in exposures {
            if self.census.clients[id].phase == Phase::Leaving && exposure.unconfirmed + exposure.awaiting_confirm > 0 {
                // Its close-ok would say that the broker has everything.
                self.dismiss(id, &notice);
            }
            let client = &self.census.clients[id];
            if !client.is_present() {
                exposure = Exposure::default();
            }
            (exposure.client, exposure.held) = (client.info.id, client.recovery.is_some());
            if client.is_present() || client.wait.is_waiting() || self.has_work_left(id) {
                candidates.push((id, exposure));
            }
        }
        let offered: Vec<_> = candidates.iter().map(|&(_, exposure)| exposure).collect();
        let mut plan = candidates.first().filter(|_| !self.stopping).and_then(|&(first, _)| {
            let ClientInfo { user, vhost, .. } = &*self.census.clients[first].info;
            self.policy.link_lost(&Loss { upstream, user, vhost, cause, clients: &offered })
        });
        plan.iter_mut().for_each(|plan| plan.hold.sort_unstable());
        let (held, mut closed): (Vec<_>, Vec<_>) = candidates.iter().map(|&(id, _)| id).partition(|&id| {
            let client = &self.census.clients[id];
            plan.as_ref().is_some_and(|plan| plan.hold.binary_search(&client.info.id).is_ok())
                && client.journal.as_ref().is_none_or(|journal| !journal.overflowed)
        });
        closed.retain(|id| !doubtful.contains(id));
        closed.iter().for_each(|&id| self.dismiss(id, &notice));
        strip(self);
        closed.iter().for_each(|&id| self.give_up(id, &notice));
        let plan = plan?;
        for id in held {
            // A private link that is still open shows that the broker has forgotten nothing.
            let client = &self.census.clients[id];
            let needs_replay = (client.is_present() || self.has_waiting_publishes(id))
                && client.private.is_none_or(|link| self.links[link].is_dialling());
            self.hold(id, &reason, plan.give_up_after, true, needs_replay);
        }
        Some(plan.dial)
    }

    fn has_work_left(&self, id: ClientId) -> bool {
        self.census.clients[id].channels.iter().any(|&(_, channel)| {
            let channel = &self.census.channels[channel];
            !channel.ending.releasing && (channel.request.is_some() || channel.backlog.len() > 1)
        })
    }

    fn strip_lanes(&mut self, lanes: &[LaneId], suspect: Option<Pin>) {
        for &lane in lanes {
            if let Some(channel) = self.lanes[lane].channel() {
                if let Some(pin) = suspect
                    .filter(|_| self.lanes[lane].awaits(Awaited::Client) || self.has_publishes_in_flight(channel, lane))
                {
                    self.pin(channel, pin);
                }
                self.strip_lane(channel, lane, true);
            }
            self.disown_lane(lane);
        }
    }

    /// Lets a channel go on without one of its lanes, settling all that was in flight on it.
    pub(crate) fn strip_lane(&mut self, id: ChannelId, lane: LaneId, lost: bool) {
        let channel = &self.census.channels[id];
        let (main, consuming) = (channel.lane == Some(lane), channel.consuming_lane() == Some(lane));
        let state = &self.lanes[lane];
        let requested = state.awaits(Awaited::Client) || (channel.request.is_some() && channel.lanes().count() == 1);
        self.disown_lane(lane);
        if main {
            self.nack_unconfirmed(id);
        }
        if consuming {
            self.detach_consumers(id);
        }
        let channel = &mut self.census.channels[id];
        let request = channel.request.take_if(|_| requested);
        let failure = match request {
            _ if channel.ending.releasing => None,
            _ if main && channel.tx_dirty => {
                Some((MethodId::TX_COMMIT, "the link to the broker was lost during a transaction"))
            }
            Some(mut request) if request.is_repeatable() && request.losses < MOST_LOSSES => {
                request.losses += u8::from(lost);
                if request.losses > 1 {
                    self.pin(id, Pin::Suspect);
                }
                let wanted =
                    self.census.clients[self.census.channels[id].client].is_present() || !request.takes_messages();
                if wanted {
                    self.put_back(id, Command::Request(*request));
                }
                None
            }
            Some(request) => {
                Some((request.id(), "the link to the broker was lost, and the outcome of this request is unknown"))
            }
            None => None,
        };
        if let Some((about, detail)) = failure {
            // A client that is leaving hears of no channel error, and close-ok would vouch for what is dropped.
            let client = self.census.channels[id].client;
            if self.census.clients[client].phase == Phase::Leaving {
                self.dismiss(client, &Notice::general(code::CONNECTION_FORCED, detail));
            }
            self.fail_channel(id, Notice::error(code::PRECONDITION_FAILED, about, detail), CloseOrigin::Broker);
        }
    }

    fn detach_consumers(&mut self, id: ChannelId) {
        let channel = &mut self.census.channels[id];
        channel.lost_up_to = channel.unacked.highest_open().unwrap_or(channel.lost_up_to);
        channel.busy = false;
        self.forget_unacked(id);
        for consumer in self.consumers_of(id) {
            let Some(state) = self.census.consumers.get(consumer) else { continue };
            match state.state {
                ConsumerState::Live => {
                    if state.no_ack() && state.troubled_since.is_none() {
                        self.shared.metrics.no_ack_gaps.inc();
                        let client = self.census.clients[self.census.channels[id].client].info.id;
                        self.toll.add(Harm::NoAckGap, 1, client, "its broker-side channel ended");
                    }
                    self.set_consumer_state(consumer, ConsumerState::Detached);
                }
                ConsumerState::Reaping | ConsumerState::Stopping => self.consumer_cancelled(consumer, true),
                ConsumerState::Detached | ConsumerState::Held(_) => {}
            }
        }
    }
}

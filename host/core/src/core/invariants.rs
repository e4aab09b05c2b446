//! What must hold of a core whenever a call into it has returned. The simulator checks it after every step.

use std::sync::atomic::Ordering::Relaxed;

use super::{Core, Policy};
use crate::channel::Consumer;
use crate::channel::{Channel, ConsumerState};
use crate::charge::{self, Held};
use crate::client::Client;
use crate::id::{ChannelId, ClientId, LinkId, Task, Time};
use crate::link::{Link, LinkState, Owner, Role};
use crate::message::Unfinished;
use crate::policy::ChannelMode;
use crate::session::{Phase, Wait};

impl<P: Policy> Core<P> {
    pub(crate) fn policy(&self) -> &P {
        &self.cx.policy
    }

    pub(crate) fn channel_count(&self) -> usize {
        self.clients.channels().iter().count()
    }

    pub(crate) fn check_invariants(&self) {
        assert!(!self.cx.has_tasks(), "tasks were left undone");
        assert!(self.cx.timers.tasks().all(|task| self.exists(task)), "a timer outlives its owner");
        assert_eq!(self.clients.after(0).count(), self.clients.len(), "the index of clients is wrong");
        self.check_memory();
        let channels = self.clients.channels();
        let consumers: usize =
            channels.iter().map(|(_, channel)| channel.consumers().len() + channel.consumers().count_holders()).sum();
        assert_eq!(channels.indexed_consumers(), consumers, "the index of consumers is wrong");
        self.clients.iter().for_each(|(id, client)| self.check_client(id, client));
        channels.iter().for_each(|(id, channel)| self.check_channel(id, channel));
        self.pools.links().iter().for_each(|(id, link)| self.check_link(id, link));
        let pools: Vec<_> = self.clients.iter().filter_map(|(_, it)| it.session().membership().pool()).collect();
        self.pools.check(self.cx.has_deferred_tasks(), |id| pools.iter().filter(|&&pool| pool == id).count());
        let listed: usize = self.pools.links().iter().map(|(_, link)| link.lanes().iter().count()).sum();
        assert_eq!(listed, self.pools.links().lanes().count(), "a lane is on no link");
    }

    /// The charges add up to what everything that can be reached holds.
    fn check_memory(&self) {
        let (channels, links) = (self.clients.channels(), self.pools.links());
        let mut found = Held {
            buffers: self.lines.reserved(),
            state: self.pools.recount(),
            to_broker: self.lines.reserved_for_publishes(),
        };
        for (_, client) in self.clients.iter() {
            found.buffers += client.recount();
            found.to_broker += client.session().socket().weight_to_broker();
            found.state += client.state_weight(channels);
        }
        for (_, channel) in channels.iter() {
            found.buffers += channel.recount();
            found.to_broker += channel.backlog().weight() + channel.publishes().arriving().map_or(0, |it| it.recount());
        }
        for (id, link) in links.iter() {
            found.buffers += link.socket().recount();
            found.state += Link::WEIGHT;
            found.to_broker += link.socket().weight_to_broker();
            let mut arriving = Unfinished::default();
            link.lanes().iter().filter_map(|lane| links[lane].assembly()).for_each(|it| arriving.add(it.unfinished()));
            assert_eq!(
                links[id].unfinished(),
                link.socket().unfinished(arriving),
                "a link's count of what arrives is off"
            );
        }
        for (_, lane) in links.lanes() {
            found.buffers += lane.delayed().recount() + lane.assembly().map_or(0, |assembly| assembly.recount());
            found.state += lane.state_weight();
        }
        assert_eq!(charge::held(), found, "the budget is not what is held");
    }

    fn check_client(&self, id: ClientId, client: &Client) {
        let (session, links) = (client.session(), self.pools.links());
        let channels = || self.clients.channels().of(session);
        assert_eq!(client.is_in_handshake(), session.phase() == Phase::Handshake, "a handshake is out of its phase");
        assert!(client.is_connected() || session.phase() == Phase::Done, "a client without a socket goes on");
        assert!(channels().all(|channel| channel.client() == id), "a client has another's channel");
        assert!(
            session.phase().has_live_channels() || channels().all(|channel| !channel.closing().is_open()),
            "a channel outlives its connection"
        );
        let usage = session.usage();
        let backlog: usize = channels().map(|channel| channel.backlog().weight()).sum();
        let mut unfinished = Unfinished::default();
        channels().filter_map(|it| it.publishes().arriving()).for_each(|it| unfinished.add(it.unfinished()));
        let delayed: usize =
            channels().flat_map(|it| it.placement().lanes()).map(|it| links[it].delayed().weight()).sum();
        assert_eq!(
            (usage.backlog(), usage.unfinished(), usage.delayed()),
            (backlog, unfinished, delayed),
            "usage is off"
        );
        let pinned = channels().filter(|channel| channel.placement().has_lasting_pin()).count();
        assert_eq!(session.channels().lasting_pins() as usize, pinned, "the count of lasting pins is off");
        let membership = session.membership();
        if let Some(link) = membership.private_link() {
            assert_eq!(
                (links[link].owner(), links[link].pool()),
                (Some(id), membership.pool()),
                "not its private link"
            );
        }
        for wait in [Wait::Shared, Wait::Private].into_iter().filter(|&wait| membership.waits_for(wait)) {
            assert!(self.pools.of(session).is_some_and(|pool| pool.is_queued(wait, id)), "a client waits in no queue");
        }
        let has_deadline = session.is_held() || (client.is_connected() && session.deadline() != Time::MAX);
        assert!(
            !has_deadline || self.cx.has_deferred_tasks() || self.cx.timers.is_armed(Task::Client(id)),
            "a client's deadline has no timer"
        );
    }

    fn check_channel(&self, id: ChannelId, channel: &Channel) {
        let (session, links, placement) =
            (self.clients[channel.client()].session(), self.pools.links(), channel.placement());
        let has_number = session.channels().get(channel.number()) == Some(id);
        assert_eq!(has_number, !channel.is_kept(), "a channel is not in its client's table");
        for lane in placement.lanes() {
            assert_eq!(links[lane].channel(), Some(id), "a channel has another's lane");
            assert_eq!(links[lane].is_open(), !channel.closing().is_released(), "a lane and its channel close apart");
            let link = links.link_of(lane);
            assert_eq!(link.pool(), Some(channel.pool()), "a channel is on another login's link");
            assert!(
                link.owner().is_none_or(|owner| owner == channel.client()),
                "a channel is on another's private link"
            );
        }
        for &lane in placement.parked() {
            assert_eq!(links[lane].parked_for(), Some(id), "a channel has parked another's lane");
            let is_needed = channel.deliveries().has_carried_on(lane) && !channel.closing().is_released();
            assert!(links[lane].is_open() || !is_needed, "a parked lane closes while its client holds deliveries");
        }
        let lane_mode = placement.lane().map(|lane| links[lane].mode());
        assert!(lane_mode.is_none_or(|mode| mode == channel.publishes().mode()), "a lane is in another mode");
        if channel.closing().is_released() {
            return assert!(channel.backlog().is_empty(), "commands wait on a channel that is released");
        }
        let awaits_confirms = channel.publishes().awaits_confirms();
        assert!(!awaits_confirms || lane_mode == Some(ChannelMode::Confirm), "confirms are awaited from no lane");
        let (has_lane, unacked) = (placement.delivery_lane().is_some(), channel.deliveries().unacked());
        let carried = || channel.deliveries().carryover().into_iter().flat_map(|carryover| carryover.held());
        assert!(has_lane || unacked == carried().count() as u64, "deliveries are held from no lane");
        let is_own = |lane| placement.delivery_lane() == Some(lane) || placement.parked().contains(&lane);
        assert!(
            carried().all(|it| it.at.is_none_or(|(lane, _)| is_own(lane))),
            "a delivery is held on a lane that is gone"
        );
        assert!(has_lane || channel.backlog().in_flight().is_none(), "a request is in flight on no lane");
        let consumers = || channel.consumers().iter().map(|(_, consumer)| consumer);
        assert!(has_lane || consumers().all(|it| it.state() != ConsumerState::Live), "a live consumer has no lane");
        let held: u64 = consumers().map(|consumer| consumer.unacked()).sum();
        assert!(held <= unacked || channel.is_transactional(), "consumers hold more than their channel");
        let is_due = |state| !matches!(state, ConsumerState::Live | ConsumerState::Full | ConsumerState::Held(_));
        let is_left = |it: &Consumer| it.may_stay_behind() && channel.placement().has_parked();
        assert!(
            channel.closing().is_released() || consumers().all(|it| it.state() != ConsumerState::Full || is_left(it)),
            "a consumer with room stays away"
        );
        assert!(
            channel.consumers().has_changes() || !consumers().any(|consumer| is_due(consumer.state())),
            "a change to a consumer has been forgotten"
        );
    }

    fn check_link(&self, id: LinkId, link: &Link) {
        let (links, table) = (self.pools.links(), link.lanes());
        for lane in table.iter() {
            assert_eq!((links[lane].link(), table.get(links[lane].number())), (id, Some(lane)), "a lane is misfiled");
            match links[lane].owner() {
                Some(Owner::Channel(channel)) => {
                    let placement = self.clients.channels()[channel].placement();
                    assert!(placement.lanes().any(|it| it == lane), "a lane's channel does not know it");
                }
                Some(Owner::Parked(channel)) => {
                    let placement = self.clients.channels()[channel].placement();
                    assert!(placement.parked().contains(&lane), "a parked lane's channel does not know it");
                }
                Some(Owner::Replay(client)) => {
                    assert!(
                        self.clients[client].is_replaying() && link.owner().is_none_or(|owner| owner == client),
                        "a stray replay lane"
                    );
                }
                None => assert!(!links[lane].is_open() || table.spare() == Some(lane), "an open lane has no owner"),
            }
        }
        let owned = table.iter().filter(|&lane| links[lane].owner().is_some()).count();
        let used = table.iter().filter(|&lane| table.spare() != Some(lane)).count();
        assert_eq!((table.owned(), table.used()), (owned, used), "a link's count of lanes is off");
        assert!(table.iter().count() <= link.channel_max().into(), "a link has more lanes than the broker allows");
        match link.role() {
            Role::Private(client) => {
                assert_eq!(
                    self.clients[client].session().membership().private_link(),
                    Some(id),
                    "a link's owner has none"
                );
            }
            Role::Shared(_) | Role::Idle if link.is_open() => {
                assert!(!link.is_dedicated(), "a dedicated link is shared")
            }
            _ => {}
        }
        let parked = table.iter().filter(|&lane| links[lane].parked_for().is_some()).count();
        let may_have = match link.role() {
            Role::Private(_) | Role::Shared(_) => owned,
            Role::Retiring => parked,
            _ => 0,
        };
        assert_eq!(owned, may_have, "a link in no use has users");
        assert!(link.is_open() || self.cx.timers.is_armed(Task::Link(id)), "a dial or a close has no deadline");
        assert!(link.state() != LinkState::Ended || link.pool().is_none(), "a link that has ended is in a pool");
    }

    /// Counts that are all 0 once every client of every worker has gone.
    pub(crate) fn leftovers(&self) -> Vec<(&'static str, usize)> {
        let (shared, metrics, links) = (&self.cx.shared, self.cx.metrics(), self.pools.links());
        let upstreams = || self.cx.settings.upstreams();
        vec![
            ("clients", self.clients.len()),
            ("channels", self.channel_count()),
            ("callers", self.callers.entries()),
            ("indexed consumers", self.clients.channels().indexed_consumers()),
            ("lanes", links.lanes().count()),
            ("links", links.iter().count()),
            ("pools", self.pools.ids().len()),
            ("indexed pools and blocked links", self.pools.leftovers()),
            ("timers", self.next_deadline().iter().count()),
            ("held bytes", charge::held().buffers + charge::held().state),
            ("sockets that wait for memory", self.lines.endpoints().len()),
            ("counted clients", shared.clients.load(Relaxed)),
            ("counted links", shared.links.load(Relaxed)),
            ("counted bytes", shared.memory.held().buffers + shared.memory.held().state),
            ("on the memory gauge", metrics.memory_bytes.get() as usize),
            ("counted replays", shared.pending_replays.load(Relaxed)),
            ("links counted for upstreams", upstreams().map(|upstream| upstream.links.load(Relaxed)).sum()),
            ("probes", upstreams().filter(|upstream| upstream.is_being_probed()).count()),
            ("on the clients gauge", metrics.clients.get() as usize),
            ("on the links gauge", metrics.links.get() as usize),
            ("on the channels gauge", metrics.channels.get() as usize),
            ("on the consumers gauge", metrics.consumers.get() as usize),
            ("on the held clients gauge", metrics.held_clients.get() as usize),
            ("on the blocked links gauge", metrics.blocked_links.get() as usize),
            ("on the buffered bytes gauge", metrics.buffered_bytes.get() as usize),
        ]
    }
}

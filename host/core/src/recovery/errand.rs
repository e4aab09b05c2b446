//! The proxy's own requests for a client, on a lane of their own so that a refusal closes no channel.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use crate::channel::{Command, ConsumerState, REPLY_TO};
use crate::frame::{Method, Table, code, flag};
use crate::journal::Entry;
use crate::link::{Awaited, Owner};
use crate::policy::Reply;
use crate::shared::Fate;
use crate::timers::Timer;
use crate::toll::Harm;
use crate::{ChannelId, ClientId, ConsumerId, Core, LaneId, Policy, Time, Work};

/// For a queue that is still being deleted, or that another client is about to declare again.
const SHORT_PATIENCE: Duration = Duration::from_secs(2);
/// For a broker to notice that the old link is dead (three heartbeats), or to elect a queue's leader.
const LONG_PATIENCE: Duration = Duration::from_secs(45);
/// What is left of a recovery's time when one stubborn item is given up to save the rest.
const LAST_MOMENT: Duration = Duration::from_secs(1);
const RETRY_GAP: (Duration, Duration) = (Duration::from_millis(25), Duration::from_millis(500));

#[derive(Clone, Debug)]
enum Step {
    Declare(Entry),
    /// Looks for a consumer's queue.
    Probe(ConsumerId),
}

#[derive(Default)]
pub struct Errand {
    pub lane: Option<LaneId>,
    steps: VecDeque<Step>,
    in_flight: bool,
    not_before: Time,
    /// Part of a recovery, which retries what fails.
    insists: bool,
    /// Since when a step has been failing, and how many steps were left at it. After a step is
    /// given up there is no count, and the next failure inherits the time.
    trouble: Option<(Time, Option<usize>)>,
}

impl Errand {
    pub fn lose_lane(&mut self) {
        (self.lane, self.in_flight) = (None, false);
    }
}

impl<P: Policy> Core<P> {
    fn client_consumers(&self, id: ClientId) -> Vec<ConsumerId> {
        self.census.clients[id].channels.iter().flat_map(|&(_, channel)| self.consumers_of(channel)).collect()
    }

    /// The journal, then a look for the queue of each consumer that has failed to attach.
    fn replay_steps(&self, id: ClientId) -> VecDeque<Step> {
        let entries = self.census.clients[id].journal.iter().flat_map(|journal| journal.entries());
        let doubtful = self.client_consumers(id).into_iter().filter(|&consumer| {
            let consumer = &self.census.consumers[consumer];
            consumer.state == ConsumerState::Detached
                && consumer.troubled_since.is_some()
                && !consumer.queue.starts_with(REPLY_TO)
        });
        entries.map(Step::Declare).chain(doubtful.map(Step::Probe)).collect()
    }

    /// What another client has removed is not to come back, nor a binding of another's queue that this
    /// one does not consume.
    fn prune_journal(&mut self, id: ClientId) {
        let consumers = self.client_consumers(id);
        let client = &mut self.census.clients[id];
        let (Some(journal), Some(pool)) = (&mut client.journal, client.pool) else { return };
        let waiting = client.channels.iter().flat_map(|&(_, channel)| &self.census.channels[channel].backlog);
        let wanted = waiting.filter_map(|command| match command {
            Command::Request(request) if request.takes_messages() => request.method()?.queue(),
            _ => None,
        });
        let used: BTreeSet<_> = consumers.iter().map(|&id| &*self.census.consumers[id].queue).chain(wanted).collect();
        journal.prune_borrowed(|queue| used.contains(queue));
        let place = (&*self.pools[pool].login.group, &*client.info.vhost);
        let is_removed = |entry: &Entry| self.shared.fates.of(place, entry) == Fate::Removed;
        let removed = journal.entries().filter(|entry| is_removed(entry) || entry.ends().any(|end| is_removed(&end)));
        removed.collect::<Vec<_>>().iter().for_each(|entry| journal.forget(entry));
    }

    pub(super) fn start_replay(&mut self, id: ClientId) {
        self.prune_journal(id);
        let troubles =
            self.client_consumers(id).into_iter().filter_map(|consumer| self.census.consumers[consumer].troubled_since);
        let not_before = troubles.min().map_or(Time::ZERO, |since| self.next_try(since));
        let errand = Errand { steps: self.replay_steps(id), not_before, insists: true, ..Errand::default() };
        self.census.clients[id].errand = Some(Box::new(errand));
    }

    fn next_try(&self, troubled_since: Time) -> Time {
        self.now + ((self.now - troubled_since) / 2).clamp(RETRY_GAP.0, RETRY_GAP.1)
    }

    fn is_held_consumer(&self, id: ConsumerId) -> bool {
        self.census.consumers.get(id).is_some_and(|consumer| matches!(consumer.state, ConsumerState::Held(_)))
    }

    pub(crate) fn resubscribe(&mut self, id: ClientId, consumer: ConsumerId) {
        let held = self.is_held_consumer(consumer);
        let client = &mut self.census.clients[id];
        if held && client.is_present() && client.recovery.is_none() {
            let steps = &mut client.errand.get_or_insert_default().steps;
            if !steps.iter().any(|step| matches!(step, Step::Probe(other) if *other == consumer)) {
                steps.push_back(Step::Probe(consumer));
            }
            self.work.push_back(Work::Client(id));
        }
    }

    /// Says whether that interrupted a replay.
    pub(super) fn cancel_errand(&mut self, id: ClientId) -> bool {
        let Some(errand) = self.census.clients[id].errand.take() else { return false };
        if let Some(lane) = errand.lane {
            self.disown_lane(lane);
            self.retire_lane(lane, Vec::new(), false);
        }
        errand.insists
    }

    fn request_for(&self, id: ClientId, step: &Step) -> Option<Vec<u8>> {
        match step {
            Step::Declare(entry) => self.census.clients[id].journal.as_ref()?.request_for(entry).map(Method::to_vec),
            Step::Probe(consumer) => {
                let consumer = self.census.consumers.get(*consumer)?;
                let alias = self.broker_name(consumer.channel, &consumer.queue);
                let queue = alias.as_deref().unwrap_or(&consumer.queue);
                Some(
                    Method::QueueDeclare { ticket: 0, queue, flags: flag::PASSIVE, arguments: Table::default() }
                        .to_vec(),
                )
            }
        }
    }

    pub(crate) fn advance_errand(&mut self, id: ClientId) {
        let payload = loop {
            let Some(errand) = self.census.clients[id].errand.as_ref().filter(|errand| !errand.in_flight) else {
                return;
            };
            if self.now < errand.not_before {
                return self.timers.arm(Timer::Client(id), errand.not_before);
            }
            let Some(step) = errand.steps.front() else {
                self.cancel_errand(id);
                return;
            };
            match self.request_for(id, step) {
                Some(payload) => break payload,
                None => drop(self.take_step(id)),
            }
        };
        let lane = self.census.clients[id].errand.as_ref().and_then(|errand| errand.lane);
        let Some(lane) =
            lane.or_else(|| self.room_on_private_link(id).map(|link| self.open_lane(link, Owner::Errand(id))))
        else {
            return;
        };
        let (Some(errand), Ok(method)) = (&mut self.census.clients[id].errand, Method::parse(&payload)) else { return };
        (errand.lane, errand.in_flight) = (Some(lane), true);
        if matches!(method, Method::QueueDeclare { flags, .. } if flags & flag::QUEUE_EXCLUSIVE != 0) {
            self.links[self.lanes[lane].link].tainted = true;
        }
        self.send_request(lane, &method, Awaited::Errand);
    }

    fn take_step(&mut self, id: ClientId) -> Option<Step> {
        self.census.clients[id].errand.as_mut()?.steps.pop_front()
    }

    pub(crate) fn errand_answered(&mut self, id: ClientId, answer: Method) {
        self.work.push_back(Work::Client(id));
        self.census.clients[id].errand.iter_mut().for_each(|errand| errand.in_flight = false);
        match (self.take_step(id), answer) {
            (Some(Step::Declare(Entry::Queue(name))), Method::QueueDeclareOk { queue, .. }) => {
                self.census.clients[id].journal.iter_mut().for_each(|journal| journal.redeclared(&name, queue));
            }
            (Some(Step::Probe(consumer)), _) if self.is_held_consumer(consumer) => {
                self.set_consumer_state(consumer, ConsumerState::Detached);
            }
            _ => {}
        }
    }

    pub(crate) fn errand_failed(&mut self, id: ClientId, reply: &Reply) {
        let client = &mut self.census.clients[id];
        let Some(errand) = client.errand.as_mut().filter(|errand| errand.in_flight) else { return };
        if !errand.insists {
            errand.steps.pop_front();
            return;
        }
        if let (Some(Step::Declare(Entry::Queue(name))), Some(journal)) = (errand.steps.front(), &mut client.journal)
            && journal.lose_server_named(name)
        {
            return;
        }
        let left = errand.steps.len();
        let since =
            errand.trouble.filter(|(_, at)| at.is_none_or(|at| at == left)).map_or(self.now, |(since, _)| since);
        // An earlier step may have found a queue that has been deleted since, so all are done again.
        let retry = self.is_worth_retrying(id, reply, since).then(|| (self.replay_steps(id), self.next_try(since)));
        let Some(errand) = &mut self.census.clients[id].errand else { return };
        errand.trouble = Some((since, retry.is_some().then_some(left)));
        match retry {
            Some(retry) => (errand.steps, errand.not_before) = retry,
            None => self.give_up_step(id, reply),
        }
    }

    fn give_up_step(&mut self, id: ClientId, reply: &Reply) {
        let entry = match self.take_step(id) {
            Some(Step::Declare(entry)) => entry,
            Some(Step::Probe(consumer)) => return self.lose_consumer(consumer, reply),
            None => return,
        };
        let client = &mut self.census.clients[id];
        self.toll.add(Harm::Declaration, 1, client.info.id, &reply.text);
        client.journal.iter_mut().for_each(|journal| journal.forget(&entry));
        // A consumer whose queue has lost a binding would wait in silence for messages that never come.
        let queue = match &entry {
            Entry::Binding(binding) if binding.to_queue => &binding.destination,
            Entry::Queue(name) if reply.code == code::RESOURCE_LOCKED => name,
            _ => return,
        };
        for consumer in self.client_consumers(id) {
            let state =
                self.census.consumers.get(consumer).filter(|consumer| consumer.queue == *queue).map(|it| it.state);
            if state == Some(ConsumerState::Detached) {
                self.lose_consumer(consumer, reply);
            }
        }
    }

    fn is_worth_retrying(&self, id: ClientId, reply: &Reply, since: Time) -> bool {
        let is_missing = reply.text.contains("no queue") || reply.text.contains("no exchange");
        let passing = is_lock(reply) || (reply.code == code::NOT_FOUND && !is_missing);
        let deadline = self.census.clients[id].recovery.as_ref().map_or(Time::MAX, |recovery| recovery.deadline);
        self.now < since + if passing { LONG_PATIENCE } else { SHORT_PATIENCE } && self.now + LAST_MOMENT < deadline
    }

    /// A request that is sent again after a loss can be locked out by its own first copy, until the
    /// broker notices that the old link is dead. True if it will be tried once more.
    pub(crate) fn retry_if_locked(&mut self, id: ChannelId, lane: LaneId, reply: &Reply) -> bool {
        let channel = &mut self.census.channels[id];
        // Each try ends the lane, and would have the deliveries of its consumers come again.
        let may_wait = is_lock(reply)
            && channel.consumers.is_empty()
            && !channel.ending.sealed
            && self.lanes[lane].awaits(Awaited::Client);
        let Some(request) =
            channel.request.as_mut().filter(|request| may_wait && request.losses > 0 && request.is_exclusive())
        else {
            return false;
        };
        let since = *request.locked_since.get_or_insert(self.now);
        if self.now >= since + LONG_PATIENCE {
            return false;
        }
        let next_try = self.next_try(since);
        self.census.channels[id].held_until = next_try;
        self.timers.arm(Timer::Channel(id), next_try);
        self.strip_lane(id, lane, false);
        true
    }

    /// The broker has closed a lane because it would not take one of the channel's consumers back.
    pub(crate) fn attach_failed(&mut self, channel: ChannelId, lane: LaneId, consumer: ConsumerId, reply: Reply) {
        let client = self.census.channels[channel].client;
        let since = self.census.consumers.get_mut(consumer).map(|consumer| {
            if reply.code == code::PRECONDITION_FAILED {
                consumer.doubt_offset();
            }
            *consumer.troubled_since.get_or_insert(self.now)
        });
        self.strip_lane(channel, lane, false);
        if !self.census.clients[client].is_present() {
            return;
        }
        self.hold(client, &reply, 2 * LONG_PATIENCE, false, true);
        if since.is_some_and(|since| !self.is_worth_retrying(client, &reply, since)) {
            self.lose_consumer(consumer, &reply);
        }
    }
}

/// Another connection has the queue, or its only consumer.
fn is_lock(reply: &Reply) -> bool {
    reply.code == code::RESOURCE_LOCKED || (reply.code == code::ACCESS_REFUSED && reply.text.contains("exclusive use"))
}

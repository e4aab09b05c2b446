//! The only reasons for which a client may lose something. Each names what must have happened first.

use std::time::Duration;

use super::{App, Channel, Consumer, Queue, State};
use crate::Time;
use crate::frame::{MethodId, code, flag};
use crate::sim::faults::Fault;
use crate::sim::oracle::Oracle;
use crate::sim::scenario::Holding;

impl App {
    pub(super) fn excuses_dismissal(&self, code: u16, text: &str, oracle: &Oracle) -> bool {
        let scenario = &oracle.scenario;
        match code {
            _ if self.mistake == Some(code) || text == "by policy" => true,
            code::CONNECTION_FORCED if text.contains("proxy is shutting down") => oracle.had(&[Fault::Shutdown]),
            code::CONNECTION_FORCED if text.contains("operator") => oracle.had(&[Fault::Eviction]),
            code::CONNECTION_FORCED if text.contains("limit") => scenario.cramped,
            code::CONNECTION_FORCED => {
                let is_held = scenario.holding == Holding::Faithful
                    && self.state == State::Open
                    && !oracle.let_go.borrow().contains(&self.index);
                oracle.lost_a_link() && (!is_held || oracle.had(&[Fault::Shutdown]) || scenario.cramped)
            }
            // The policy's close made its stray close-ok a proper one, and the next one stray.
            code::CHANNEL_ERROR => scenario.meddles && self.mistake == Some(code::COMMAND_INVALID),
            code::ACCESS_REFUSED => !self.knows_password,
            code::RESOURCE_ERROR => scenario.cramped || (scenario.bulky && scenario.shares_consumers),
            code::NOT_ALLOWED => scenario.cramped && (text.contains("channel_max") || text.contains("limit")),
            code::INTERNAL_ERROR => oracle.had(&[Fault::InternalError]),
            _ => false,
        }
    }

    /// For one answer. An alarm excuses a wait only for a client that publishes.
    pub(super) fn longest_wait(&self, oracle: &Oracle) -> Option<Duration> {
        let scenario = &oracle.scenario;
        let is_slow = oracle.had(&[Fault::Delay, Fault::Silence, Fault::Outage, Fault::Drain, Fault::Shutdown])
            || (oracle.had(&[Fault::Alarm]) && (self.has_published || oracle.lost_a_link()))
            || scenario.dawdles
            || scenario.meddles
            || scenario.cramped;
        let retries = oracle.lost_a_link() || oracle.had(&[Fault::QueueDeleted]);
        (!is_slow).then_some(Duration::from_millis(if retries { 6000 } else { 800 }))
    }

    /// A client that does not read can be dropped before it has seen why.
    pub(super) fn excuses_hang_up(&self, oracle: &Oracle) -> bool {
        let is_unborn = self.state == State::Expecting(MethodId::CONNECTION_START);
        let may_be_closed = !oracle.is_peaceful() || oracle.scenario.reaps || self.mistake.is_some();
        (self.deaf_until > Time::ZERO && may_be_closed)
            || (is_unborn && oracle.had(&[Fault::Shutdown, Fault::Eviction]))
            || (oracle.scenario.cramped && oracle.scenario.bulky)
    }

    pub(super) fn excuses_channel_close(
        &self,
        channel: &Channel,
        code: u16,
        text: &str,
        about: MethodId,
        oracle: &Oracle,
    ) -> bool {
        let scenario = &oracle.scenario;
        let says = |words| text.contains(words);
        match code {
            _ if channel.slipped || text == "by policy" => true,
            code::PRECONDITION_FAILED if says("plugin's") => scenario.meddles,
            code::PRECONDITION_FAILED if says("timed out") => says(&format!("ticket {} ", channel.ticket)),
            code::PRECONDITION_FAILED if says("was lost") => oracle.lost_a_link(),
            code::PRECONDITION_FAILED if says("only a close returns") => scenario.reaps,
            code::PRECONDITION_FAILED if says("transaction") => oracle.may_have_requeued() || channel.recovered,
            code::NOT_FOUND if says("did not come back") => scenario.resubscribes,
            code::NOT_FOUND if says("'work-") => oracle.had(&[Fault::QueueDeleted]),
            // A recovery that is short of time gives up a queue to save the rest.
            code::NOT_FOUND | code::RESOURCE_LOCKED if scenario.holding == Holding::Fickle && oracle.lost_a_link() => {
                true
            }
            // A restart can go unseen by a login that has no link just then, and an old link's end can
            // take an auto-delete queue with it at any time.
            code::NOT_FOUND => {
                let was_wiped = scenario.nodes == 1 && oracle.had(&[Fault::Outage]) && !says("'own");
                was_wiped || (oracle.may_have_requeued() && (says("'auto") || says("'amq.gen")))
            }
            // The declare was sent again, and the lost link has the queue.
            code::RESOURCE_LOCKED => about == MethodId::QUEUE_DECLARE && oracle.lost_a_link(),
            _ => false,
        }
    }

    pub(super) fn excuses_cancel(&self, consumer: &Consumer, oracle: &Oracle) -> bool {
        let scenario = &oracle.scenario;
        let is_shared = consumer.queue.starts_with(b"work-") || consumer.queue.is_empty();
        consumer.ending
            || scenario.reaps
            || scenario.meddles
            || (is_shared && oracle.had(&[Fault::QueueDeleted]))
            || (scenario.holding == Holding::Fickle && oracle.lost_a_link())
    }

    pub(super) fn may_have_lost(&self, queue: &Queue, oracle: &Oracle) -> bool {
        let was_wiped = oracle.scenario.nodes == 1 && oracle.had(&[Fault::Outage]);
        (was_wiped && queue.flags & flag::QUEUE_EXCLUSIVE == 0)
            || (oracle.scenario.holding == Holding::Fickle && oracle.lost_a_link())
    }

    /// The loss of a consumer can cost a channel, and with it what the client sends before it knows.
    pub(super) fn may_lose_channels(&self, oracle: &Oracle) -> bool {
        oracle.scenario.reaps || (oracle.scenario.resubscribes && !self.has_capabilities)
    }

    /// A client that is leaving hears of no channel error, as from the broker.
    pub(super) fn excuses_lost_publishes(&self, oracle: &Oracle) -> bool {
        let scenario = &oracle.scenario;
        let may_have_failed =
            oracle.channel_failed || self.slipped || scenario.meddles || self.may_lose_channels(oracle);
        (scenario.holding == Holding::Fickle && oracle.lost_a_link())
            || (self.state == State::Leaving && (may_have_failed || scenario.cramped || self.mistake.is_some()))
    }

    /// Whether its close-ok must mean that the broker has let go of everything.
    pub(super) fn owes_nothing_after_close(&self, oracle: &Oracle) -> bool {
        !oracle.lost_a_link() && !oracle.had(&[Fault::Alarm])
    }
}

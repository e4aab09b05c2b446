//! The only reasons for which a client may lose something. Each needs an incident that touched this
//! client, or this part of it, at the time. `at` is always when the core acted, not when the client saw it.

use std::time::Duration;

use super::mistakes::SPARE;
use super::{App, Channel, Consumer, Mode, Queue, State};
use crate::Time;
use crate::frame::{MethodId, code, flag};
use crate::sim::faults::LONGEST_DELAY;
use crate::sim::incidents::Cause::{self, *};
use crate::sim::incidents::{Period, Scope};

use crate::sim::oracle::{Oracle, Ticket};
use crate::sim::scenario::{Telling, exchange_shape, is_auto_delete};
use crate::sim::topology::{Effect, Item};

const LONGEST_WAIT: Duration = Duration::from_millis(800);
/// With a recovery's backoffs and retries in it.
const LONGEST_WAIT_IN_RECOVERY: Duration = Duration::from_secs(6);
/// The longest that the core keeps the socket of a client that it has closed.
const LINGER: Duration = Duration::from_secs(7);
/// A replay that meets a missing queue or exchange.
const RETRIED_FOR: Duration = Duration::from_secs(2);
/// An unconfirmed publish counts as in flight until the next fence.
const FENCED_WITHIN: Duration = Duration::from_secs(1);

/// What leaves a client without the link that it needs.
const CUT_OFF: [Cause; 4] = [LinkLost, PoolLost, DialFailed, NoUpstream];
/// What ends a channel, and with it whatever the client sends before it knows.
const CHANNEL_ENDS: [Cause; 4] = [ChannelFailed, Refused, MessageRejected, Reaped];
/// What gives a channel's deliveries back to their queues behind its back.
const REQUEUES: [Cause; 6] = [LinkLost, HandedOver, Reaped, MessageRejected, ConsumersMoved, ChannelFailed];

/// A broker can lose it without anyone asking.
fn is_transient(item: &Item, oracle: &Oracle) -> bool {
    match item {
        _ if oracle.scenario.restarts_empty => true,
        Item::Exchange(name) => exchange_shape(name).1 != flag::DURABLE,
        Item::Queue(label) => !label.starts_with(b"work-") && !label.starts_with(b"durable"),
        Item::Binding { .. } => item.ends().iter().any(|end| is_transient(end, oracle)),
    }
}

impl App {
    /// Any part of it.
    pub(super) fn had(&self, causes: &[Cause], period: Period, oracle: &Oracle) -> bool {
        oracle.incidents.find(self.index, causes, period, |_| true)
    }

    fn connection_had(&self, causes: &[Cause], period: Period, oracle: &Oracle) -> bool {
        oracle.incidents.find(self.index, causes, period, |scope| *scope == Scope::Connection)
    }

    pub(super) fn excuses_connection_close(&self, code: u16, text: &str, at: Time, oracle: &Oracle) -> bool {
        let had = |causes: &[Cause]| self.had(causes, at..=at, oracle);
        let says = |words| text.contains(words);
        match code {
            _ if self.mistake == Some(code) => true,
            _ if text == "by policy" => self.connection_had(&[Refused], at..=at, oracle),
            code::CONNECTION_FORCED if says("proxy is shutting down") => had(&[Shutdown]),
            code::CONNECTION_FORCED if says("operator") => had(&[Evicted]),
            // A login hears of a failed dial only once it has named its vhost.
            code::CONNECTION_FORCED if matches!(self.state, State::Expecting(_)) => {
                had(&CUT_OFF) || self.had(&[DialFailed, NoUpstream], self.connected_at..=at, oracle)
            }
            code::CONNECTION_FORCED => {
                had(&[GivenUp])
                    || (says("cannot restore") && had(&[HoldEnding]))
                    || (self.may_be_admitted_unchecked(at, oracle) && had(&[NotHeld]))
                    || self.has_waited_to_end(at, oracle)
// There was no memory for its journal.
|| (had(&CUT_OFF) && self.had(&[BufferLimit], self.connected_at..=at, oracle))
                    || (had(&CUT_OFF) && (self.state == State::Leaving || had(&[NotHeld, Shutdown])))
            }
            // The policy's close made its stray close-ok a proper one, and the next one stray.
            code::CHANNEL_ERROR => self.mistake == Some(code::COMMAND_INVALID) && self.spare_had(&[Refused], oracle),
            code::ACCESS_REFUSED => !self.knows_password,
            code::RESOURCE_ERROR if says("limits.clients") => had(&[ClientLimit]),
            code::RESOURCE_ERROR if says("limits.links") => had(&[LinkLimit]),
            code::RESOURCE_ERROR if says("limits.buffer_total") => had(&[BufferLimit]),
            code::RESOURCE_ERROR if says("unread deliveries") => self.is_overrun(oracle),
            code::RESOURCE_ERROR if says("unfinished messages") => {
                self.most_unfinished > oracle.limits.message_size.min(oracle.limits.buffer_total as u64 / 2)
            }
            code::NOT_ALLOWED if says("channel_max") || says("channels opened") => self.met_channel_max(oracle),
            code::NOT_ALLOWED => says("limit") && had(&[BrokerLimit]),
            code::INTERNAL_ERROR => had(&[InternalError]),
            _ => false,
        }
    }

    /// It was held for all of `limits.close_wait` after it had sent a close, a cancel, or a request that
    /// `auth.admit_in_outage` does not answer.
    fn has_waited_to_end(&self, at: Time, oracle: &Oracle) -> bool {
        let Some(since) = at.checked_sub(oracle.limits.close_wait) else { return false };
        let is_unanswered = oracle.scenario.admits_in_outage
            && self.channels.values().any(|it| !it.awaited.is_empty() || it.has_asked_without_waiting);
        (is_unanswered || (self.is_ending() && self.ending_since <= since))
            && self.had(&[Held], since..=since, oracle)
            && self.had(&[Held], at..=at, oracle)
    }

    /// A link that consumers share cannot be paused for one that falls behind.
    fn is_overrun(&self, oracle: &Oracle) -> bool {
        let unread = oracle.deliveries.iter().filter(|it| oracle.app_of(it.to) == self.index && !it.received);
        let sent_unread = unread.map(|it| oracle.messages[it.message].size + 100).sum::<usize>();
        oracle.scenario.shares_consumers && sent_unread + self.wire.most_unread > oracle.limits.buffer_per_client
    }

    /// A recovery takes one lane more than the client has channels.
    fn met_channel_max(&self, oracle: &Oracle) -> bool {
        let extra = usize::from(self.had(&[Held, ConsumerHeld, PossibleRestart], Time::ZERO..=oracle.now, oracle));
        self.most_channels > oracle.limits.channels_per_client.into()
            || self.most_channels + extra > oracle.channel_max.into()
    }

    /// A client that does not read can be dropped before it has seen why.
    pub(super) fn excuses_hang_up(&self, oracle: &Oracle) -> bool {
        let at = self.wire.closed_at;
        let before = at.saturating_sub(LINGER)..=at;
        let was_closed = self.mistake.is_some()
            || self.connection_had(&[Refused, Evicted, Shutdown, NotHeld, GivenUp], before.clone(), oracle)
            || self.had(&[InternalError, BrokerLimit, LinkLimit, BufferLimit], before.clone(), oracle)
            || (self.state == State::Leaving && self.had(&CUT_OFF, before.clone(), oracle))
            || (self.is_ending() && self.had(&[Held], before.clone(), oracle))
            || self.met_channel_max(oracle)
            || self.is_overrun(oracle);
        let is_new = self.state == State::Expecting(MethodId::CONNECTION_START);
        (self.reads_from > *before.start() && was_closed)
            || (is_new && self.had(&[Shutdown, Evicted, BufferLimit], at..=at, oracle))
            || (self.wire.most_unread > 0 && self.had(&[BufferLimit], at..=at, oracle))
    }

    fn spare_had(&self, causes: &[Cause], oracle: &Oracle) -> bool {
        oracle
            .last_ticket(self.index, SPARE)
            .is_some_and(|ticket| oracle.channel_had(ticket, causes, Time::ZERO..=Time::MAX))
    }

    /// A mistake goes unseen if its channel ends first.
    pub(super) fn excuses_unseen_mistake(&self, oracle: &Oracle) -> bool {
        let spare = oracle.last_ticket(self.index, SPARE);
        let was_absorbed = |(message, it): (usize, &crate::sim::oracle::Message)| {
            Some(it.author) == spare && oracle.was_absorbed(message)
        };
        self.spare_had(&CHANNEL_ENDS, oracle)
            || self.spare_had(&[LinkLost, OwnError], oracle)
            || oracle.messages.iter().enumerate().any(was_absorbed)
    }

    /// How much too long the client has waited for one answer.
    pub(super) fn lateness(&self, since: Time, oracle: &Oracle) -> Option<Duration> {
        let period = since..=oracle.now;
        let waits = [Delayed, SlowWire, Alarm, NoUpstream, LinkLimit, BufferLimit, Shutdown];
        let excused = oracle.incidents.covered(self.index, &waits, period.clone());
        let retries = self.had(&[LinkLost, Held, DialFailed, LinkLimit, ConsumerHeld], period, oracle);
        let longest = if retries { LONGEST_WAIT_IN_RECOVERY } else { LONGEST_WAIT };
        oracle.now.checked_sub(since + excused + longest)
    }

    /// A recovery waits for each missing queue in turn. The longest wait allows for only the first.
    pub(super) fn note_lost_consumer(&mut self, at: Time, oracle: &Oracle) {
        if self.had(&[Held], at..=at, oracle)
            && let Some(last) = self.consumer_lost_at.replace(at)
            && at <= last + RETRIED_FOR + Duration::from_secs(1)
        {
            oracle.incidents.record_period(self.index, Scope::Connection, Delayed, last..=at);
        }
    }

    /// An alarm holds up only a client that publishes during it, or had a publish in flight at its start.
    pub fn is_publishing(&self, alarm_since: Time, oracle: &Oracle) -> bool {
        let mut messages =
            self.channels.values().flat_map(|channel| &channel.published).map(|&it| &oracle.messages[it]);
        self.published_at.is_some_and(|at| at + FENCED_WITHIN >= alarm_since)
            || messages.any(|message| message.stored_at.is_none_or(|at| at + FENCED_WITHIN >= alarm_since))
    }

    pub(super) fn excuses_channel_close(
        &self,
        channel: &Channel,
        (code, text, about): (u16, &str, MethodId),
        at: Time,
        oracle: &Oracle,
    ) -> bool {
        let had = |causes: &[Cause]| oracle.channel_had(channel.ticket, causes, Time::ZERO..=at);
        let (says, life) = (|words| text.contains(words), oracle.opened_at(channel.ticket)..=at);
        let name = text.split('\'').nth(1).unwrap_or_default().as_bytes();
        match code {
            _ if had(&[OwnError]) => true,
            _ if text == "by policy" => had(&[Refused, MessageRejected, Reaped]),
            code::PRECONDITION_FAILED if says("took a delivery over") => {
                channel.mode == Mode::Transaction && self.had(&[Absorbed], life, oracle)
            }
            code::PRECONDITION_FAILED if says("plugin's") => had(&[Refused, MessageRejected]),
            code::PRECONDITION_FAILED if says("timed out") => says(&format!("ticket {} ", channel.ticket)),
            code::PRECONDITION_FAILED if says("was lost") => had(&[LinkLost]),
            code::PRECONDITION_FAILED if says("only a close returns") => had(&[Reaped]),
            code::PRECONDITION_FAILED if says("transaction") => had(&REQUEUES) || channel.recovered,
            code::NOT_FOUND if says("did not come back") => had(&[ConsumerHeld]),
            code::NOT_FOUND if says("'work-") => oracle.was_deleted(name, life),
            code::NOT_FOUND | code::RESOURCE_LOCKED if self.had(&[HoldEnding], Time::ZERO..=at, oracle) => true,
            code::NOT_FOUND if says("no exchange") => self.excuses_missing_exchange(name, life, oracle),
            // An old link's end can take an auto-delete queue with it at any time.
            code::NOT_FOUND => {
                (!says("'own") && self.missed_a_restart(life, oracle))
                    || (had(&REQUEUES) && (says("'auto") || says("'amq.gen")))
            }
            code::RESOURCE_LOCKED if self.had(&[LockTaken], at..=at, oracle) => true,
            // The declare was sent again, and the lost link has the queue.
            code::RESOURCE_LOCKED => about == MethodId::QUEUE_DECLARE && had(&[LinkLost]),
            _ => false,
        }
    }

    fn excuses_missing_exchange(&self, name: &[u8], life: Period, oracle: &Oracle) -> bool {
        let (item, topology, at) = (Item::Exchange(name.to_vec()), &oracle.topology, *life.end());
        // Each client gets back only what it declared itself.
        let expired_since = if is_auto_delete(name) {
            Some(*life.start())
        } else {
            topology.promised_since(&item, self.index).is_none().then_some(Time::ZERO)
        };
        topology.happened(&item, Effect::Removes, life.clone())
            || expired_since.is_some_and(|since| topology.happened(&item, Effect::Expires, since..=at))
            || (is_transient(&item, oracle) && self.missed_a_restart(life.clone(), oracle))
            || self.gave_up_a_binding(life, oracle)
    }

    /// The core gives up what fails in the last second of a hold, unless the policy has the client told.
    fn had_to_give_up(&self, period: Period, oracle: &Oracle) -> bool {
        oracle.scenario.telling != Telling::Always && self.had(&[HoldEnding], period, oracle)
    }

    /// The core waits for the other end of a binding, and then cancels the consumers of its queue.
    fn gave_up_a_binding(&self, period: Period, oracle: &Oracle) -> bool {
        if oracle.scenario.telling == Telling::Always {
            return false;
        }
        let refusals = oracle.incidents.times(self.index, BindingEndMissing);
        let period = period.start().saturating_sub(LONGEST_DELAY)..=*period.end();
        refusals.first().is_some_and(|&first| {
            refusals.iter().any(|at| period.contains(at) && *at + LONGEST_DELAY >= first + RETRIED_FOR)
        })
    }

    /// For an exchange or a binding.
    pub(super) fn may_have_lost_item(&self, item: &Item, since: Time, oracle: &Oracle) -> bool {
        let life = since..=oracle.now;
        is_transient(item, oracle)
            && (self.had(&[UnseenRestart], life.clone(), oracle)
                || self.had_to_give_up(life.clone(), oracle)
                || (matches!(item, Item::Binding { .. }) && self.gave_up_a_binding(life, oracle)))
    }

    /// What is transient may be missing in `period` without the proxy knowing.
    pub(super) fn missed_a_restart(&self, period: Period, oracle: &Oracle) -> bool {
        self.had(&[UnseenRestart], Time::ZERO..=*period.end(), oracle) || self.had(&[Restart], period, oracle)
    }

    pub(super) fn excuses_cancel(&self, consumer: &Consumer, at: Time, oracle: &Oracle) -> bool {
        consumer.ending
            || oracle.was_reaped(&consumer.tag)
            || oracle.was_deleted(&consumer.queue, consumer.since..=at)
            || self.had_to_give_up(at..=at, oracle)
            || self.gave_up_a_binding(at..=at, oracle)
    }

    /// A client without the capability is told nothing of a deleted queue, as by the broker.
    pub(super) fn excuses_silent_cancel(&self, consumer: &Consumer, oracle: &Oracle) -> bool {
        !self.has_capabilities && oracle.was_deleted(&consumer.queue, consumer.since..=oracle.now)
    }

    pub(super) fn may_have_lost(&self, queue: &Queue, oracle: &Oracle) -> bool {
        let is_lasting = queue.flags & flag::DURABLE != 0 && !oracle.scenario.restarts_empty;
        let (life, is_shareable) = (queue.since..=oracle.now, queue.flags & flag::QUEUE_EXCLUSIVE == 0 && !is_lasting);
        (is_shareable && self.had(&[UnseenRestart], life.clone(), oracle)) || self.had_to_give_up(life, oracle)
    }

    pub(super) fn excuses_nack(&self, channel: &Channel, message: usize, at: Time, oracle: &Oracle) -> bool {
        let is_resent = oracle.scenario.terms.resend_confirmed && self.has_copies(channel.ticket, oracle);
        let is_ending = channel.closes > 0 || self.state == State::Leaving || self.ended_before(message, oracle);
        oracle.was_rejected(message)
            || (oracle.channel_had(channel.ticket, &[LinkLost], at..=at) && (is_ending || !is_resent))
    }

    /// There was room for them, and they were not in flight at loss after loss.
    fn has_copies(&self, channel: Ticket, oracle: &Oracle) -> bool {
        let losses =
            oracle.incidents.times(self.index, LinkLost).into_iter().filter(|&at| at >= oracle.opened_at(channel));
        !oracle.scenario.tight_limits && losses.count() <= 5
    }

    /// Close-ok came while the broker lacks the message.
    pub(super) fn excuses_early_close_ok(&self, message: usize, mode: Mode, at: Time, oracle: &Oracle) -> bool {
        let sent = &oracle.messages[message];
        // The policy may hold a client whose publishes were at risk.
        let was_risked =
            oracle.channel_had(sent.author, &[LinkLost], sent.sent_at..=at) && oracle.scenario.holds_anyone();
        let is_resent = oracle.scenario.terms.resend_unconfirmed && oracle.scenario.telling == Telling::Always;
        let was_risked = was_risked && !(is_resent && mode == Mode::Plain);
        // A client that is leaving hears of no channel error, as from the broker.
        was_risked || (self.state == State::Leaving && self.ended_before(message, oracle))
    }

    /// Its channel ended before the message's turn.
    fn ended_before(&self, message: usize, oracle: &Oracle) -> bool {
        let sent = &oracle.messages[message];
        // Without the capability, a consumer that does not come back costs the channel.
        let lost_consumer = oracle.channel_had(sent.author, &[ConsumerHeld, LinkLost], Time::ZERO..=Time::MAX);
        // A channel that is kept through an outage runs after its number has been used again.
        oracle.channel_had(sent.author, &CHANNEL_ENDS, Time::ZERO..=Time::MAX)
            || (oracle.scenario.admits_in_outage
                && self.had(&CHANNEL_ENDS, sent.sent_at..=Time::MAX, oracle)
                && self.had(&[Held], sent.sent_at..=Time::MAX, oracle))
            || (lost_consumer && !self.has_capabilities)
            || oracle.channel_had(sent.author, &[OwnError], Time::ZERO..=sent.sent_at)
    }

    /// The core read all of the message at `read_at`, and the broker never got it.
    pub(super) fn excuses_lost_publish(&self, message: usize, read_at: Time, mode: Mode, oracle: &Oracle) -> bool {
        let author = oracle.messages[message].author;
        // With no link to be had, what waits for one is dropped.
        let no_link = [Abandoned, MistakeAtBroker, InternalError, BrokerLimit, LinkLimit];
        // A client that is closed without its confirm knows to send again.
        let was_told = self.had(&[NotHeld, GivenUp], read_at..=Time::MAX, oracle)
            || ((self.ending_since < Time::MAX || oracle.scenario.admits_in_outage)
                && self.had(&[Held], read_at..=Time::MAX, oracle));
        self.ended_before(message, oracle)
            || (was_told && mode != Mode::Plain)
            || oracle.channel_had(author, &[LinkLost], read_at..=Time::MAX)
            || self.had(&no_link, read_at..=Time::MAX, oracle)
            || (self.had(&[Shutdown], read_at..=Time::MAX, oracle)
                && self.had(&[Held, PoolLost, LinkLost, DialFailed, NoUpstream], read_at..=Time::MAX, oracle))
            || self.met_channel_max(oracle)
            || self.closed_at.is_some_and(|at| at <= read_at)
            || self.connection_had(
                &[Refused, Evicted, OwnError, NotHeld, GivenUp, Shutdown],
                Time::ZERO..=read_at,
                oracle,
            )
    }

    /// Close-ok came while the delivery had not been settled as the client said.
    pub(super) fn excuses_lost_settlement(&self, channel: &Channel, serial: usize, at: Time, oracle: &Oracle) -> bool {
        let delivery = &oracle.deliveries[serial];
        let had = |causes: &[Cause]| oracle.channel_had(delivery.to, causes, delivery.at..=at);
        let ever_had = |causes: &[Cause]| oracle.channel_had(delivery.to, causes, Time::ZERO..=at);
        had(&[LinkLost, ChannelFailed])
            || ever_had(&[OwnError])
            || (channel.streams && ever_had(&[ConsumersMoved]))
            || oracle.was_reaped(&delivery.consumer)
            || oracle.was_withheld(serial)
            || (self.state == State::Leaving && ever_had(&CHANNEL_ENDS))
    }

    /// Cancel-ok came, and a no-ack delivery did not.
    pub(super) fn excuses_lost_delivery(&self, serial: usize, oracle: &Oracle) -> bool {
        let delivery = &oracle.deliveries[serial];
        oracle.channel_had(delivery.to, &[LinkLost], delivery.at..=oracle.now) || oracle.was_withheld(serial)
    }

    /// Its close-ok came while the broker still has one of its exclusive queues.
    pub(super) fn excuses_exclusive_queue(&self, queue: &Queue, oracle: &Oracle) -> bool {
        self.had(&[LinkLost], queue.since..=oracle.now, oracle) || self.had(&[Alarm], self.left_at..=oracle.now, oracle)
    }
}

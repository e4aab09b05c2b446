//! What the broker must have done for a client by a close-ok, after the faults, and at the end.

use super::{App, Channel, Mode, State};
use crate::Time;
use crate::sim::broker::{BUILT_IN_EXCHANGE, Broker, WORK_QUEUES};
use crate::sim::faults::LONGEST_DELAY;
use crate::sim::incidents::Cause;
use crate::sim::oracle::{Oracle, Outcome};
use crate::sim::scenario::is_auto_delete;
use crate::sim::topology::{Effect, Item};
use crate::sim::wire::text;

impl App {
    /// Says what it is still waiting for.
    pub fn audit(&self, broker: &Broker, oracle: &Oracle) -> Result<(), String> {
        let lacks = |what: String| Err(format!("client {} {what}", self.index));
        match self.state {
            State::Gone => return Ok(()),
            State::Open if self.blocked => return lacks("is still blocked".into()),
            State::Open if self.secrets_awaited > 0 => return lacks("awaits update-secret-ok".into()),
            State::Open if self.mistake.is_some() && !self.excuses_unseen_mistake(oracle) => {
                return lacks("was not closed for its mistake".into());
            }
            State::Open => {}
            state => return lacks(format!("is still {state:?}")),
        }
        for (number, channel) in &self.channels {
            if let Some((answer, _)) = channel.awaited.front() {
                return lacks(format!("awaits {answer} on channel {number}"));
            } else if channel.closes > 0 || !channel.unconfirmed.is_empty() {
                return lacks(format!("awaits a close-ok or confirms {:?} on channel {number}", channel.unconfirmed));
            }
            for consumer in channel.consumers.iter().filter(|consumer| !consumer.ending) {
                let count = broker.consumer_tags().filter(|&tag| tag == consumer.tag).count();
                if count != 1 && !self.excuses_silent_cancel(consumer, oracle) {
                    return lacks(format!("has consumer {}, which the broker has {count} times", text(&consumer.tag)));
                }
            }
            if let Some(what) = self.audit_holdings(channel, oracle) {
                return lacks(what);
            }
        }
        match self.promised(oracle).find(|(item, _)| !broker.has(item)) {
            Some((item, _)) => lacks(format!("lacks its {item}")),
            None => Ok(()),
        }
    }

    /// What it declared or bound that must exist now, and since when.
    pub fn promised(&self, oracle: &Oracle) -> impl Iterator<Item = (Item, Time)> {
        let topology = &oracle.topology;
        let consumers = self.channels.values().flat_map(|channel| &channel.consumers).filter(|it| !it.ending);
        let queues: Vec<_> = self.queues.iter().chain(consumers.filter_map(|it| it.own_queue.as_ref())).collect();
        let has_queue =
            move |label: &[u8]| queues.iter().any(|queue| queue.label == label && !self.may_have_lost(queue, oracle));
        let is_promised = move |item: &Item, since: Time| match item {
            Item::Queue(label) => has_queue(label),
            // With a binding, an auto-delete exchange is checked as the source of that.
            Item::Exchange(name) if is_auto_delete(name) && topology.requests(item, Effect::Uses).next().is_some() => {
                false
            }
            Item::Exchange(_) => !self.may_have_lost_item(item, since, oracle),
            Item::Binding { .. } => {
                let is_known = |end: &Item| match end {
                    Item::Queue(label) => WORK_QUEUES.contains(&&label[..]) || has_queue(label),
                    end => {
                        *end == Item::Exchange(BUILT_IN_EXCHANGE.to_vec())
                            || topology
                                .standing(end)
                                .iter()
                                .any(|it| it.answered <= since || (it.client == Some(self.index) && it.asked <= since))
                    }
                };
                item.ends().iter().all(is_known) && !self.may_have_lost_item(item, since, oracle)
            }
        };
        let asked = topology
            .items()
            .filter(|_| self.state == State::Open)
            .filter_map(|item| Some((item, topology.promised_since(item, self.index)?)));
        asked.filter(move |&(item, since)| is_promised(item, since)).map(|(item, since)| (item.clone(), since))
    }

    /// However it left, the whole messages that the proxy read from it have reached the broker.
    pub fn check_forwarded(&self, oracle: &mut Oracle) {
        for &(message, end, mode) in &self.sent_whole {
            let sent = &oracle.messages[message];
            let was_kept =
                sent.stored_at.zip(self.closed_at).is_some_and(|(stored, closed)| stored > closed + LONGEST_DELAY);
            if let Some(read_at) = self.wire.read_at(end).filter(|_| !sent.is_stored() && !sent.refused) {
                assert!(
                    oracle.was_absorbed(message) || self.excuses_lost_publish(message, read_at, mode, oracle),
                    "message {message} of client {} vanished",
                    self.index
                );
            }
            if was_kept {
                oracle.saw("publish outlived its client");
            }
        }
    }

    /// At a close-ok.
    pub(super) fn check_closed(&self, channel: &Channel, at: Time, oracle: &mut Oracle) {
        for &message in channel.published.iter().filter(|_| channel.mode != Mode::Transaction) {
            let sent = &oracle.messages[message];
            if sent.is_stored() || sent.refused || oracle.was_absorbed(message) {
                oracle.saw("close vouched for a publish");
            } else if oracle.scenario.admits_in_outage && self.had(&[Cause::Held], at..=at, oracle) {
                oracle.saw("close answered in an outage");
            } else {
                assert!(
                    self.excuses_early_close_ok(message, channel.mode, at, oracle),
                    "close-ok came while the broker lacks message {message}"
                );
            }
        }
        for (serial, delivery) in oracle.deliveries.iter().enumerate().filter(|(_, it)| it.to == channel.ticket) {
            let wanted = delivery.asked.last().copied().unwrap_or(Outcome::Requeued);
            let is_exact = !delivery.no_ack && !channel.recovered && channel.mode != Mode::Transaction;
            let stands_in =
                (!delivery.received && delivery.is_settled_as_asked) || oracle.was_settled_by_policy(serial);
            let fits = delivery.outcome.is_some_and(|outcome| outcome == wanted || !is_exact || stands_in);
            assert!(
                fits || self.excuses_lost_settlement(channel, serial, at, oracle),
                "close-ok came while delivery {serial} is {:?} and not {wanted:?}",
                delivery.outcome
            );
        }
    }
}

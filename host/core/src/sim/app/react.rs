//! What a client makes of each thing that it is sent.

use std::time::Duration;

use super::{App, Detail, Queue, State};
use crate::Time;
use crate::frame::{Method, MethodId, TableBuilder, Value, code, flag};
use crate::sim::broker::{Broker, PASSWORD, STREAM_OFFSET};
use crate::sim::oracle::{Oracle, serial_of, user_of};
use crate::sim::scenario::one_in;
use crate::sim::topology::{Effect, Item};
use crate::sim::wire::{Unit, show, text};

impl App {
    fn unexpected(&self, unit: &Unit, why: &str) -> ! {
        panic!("{why}: {} for client {} on channel {}", show(&unit.method()), self.index, unit.channel)
    }

    pub(super) fn react(&mut self, unit: &Unit, sent_at: Time, broker: &Broker, oracle: &mut Oracle) {
        match (self.state, unit.method()) {
            (State::Open | State::Leaving, _) if unit.channel != 0 => self.channel_unit(unit, sent_at, oracle),
            (_, Method::ConnectionClose { code, text: reason, .. }) => {
                if !self.excuses_connection_close(code, &text(reason), sent_at, oracle) {
                    self.unexpected(unit, "closed without cause");
                }
                self.closed_at = Some(sent_at);
                if code == code::RESOURCE_ERROR {
                    oracle.saw("closed at a limit");
                }
                if self.mistake == Some(code) {
                    oracle.saw("mistake refused");
                }
                if !one_in(&mut oracle.rng, 4) {
                    self.send(0, Method::ConnectionCloseOk {});
                }
                self.hang_up();
            }
            (State::Expecting(wanted), method) if wanted == method.id() => self.handshake(method, oracle),
            (State::Leaving, Method::ConnectionCloseOk {}) => {
                let channels = self.channels.values().filter(|channel| !channel.crossed);
                channels.for_each(|channel| self.check_closed(channel, sent_at, oracle));
                let mut exclusive = self.queues.iter().filter(|queue| queue.flags & flag::QUEUE_EXCLUSIVE != 0);
                let remains = |queue: &Queue| broker.queues.labelled(&queue.label).next().is_some();
                let outlives = exclusive.any(|queue| remains(queue) && !self.excuses_exclusive_queue(queue, oracle));
                assert!(!outlives, "an exclusive queue outlives its owner");
                self.hang_up();
            }
            (State::Open | State::Leaving, Method::ConnectionBlocked { .. })
                if self.has_capabilities && !self.blocked =>
            {
                oracle.saw("client blocked");
                self.blocked = true;
            }
            (_, Method::ConnectionUnblocked {}) if self.blocked => self.blocked = false,
            (_, Method::UpdateSecretOk {}) if self.secrets_awaited > 0 => {
                oracle.saw("secret updated");
                self.secrets_awaited -= 1;
            }
            _ => self.unexpected(unit, "out of place"),
        }
    }

    fn handshake(&mut self, method: Method, oracle: &mut Oracle) {
        match method {
            Method::ConnectionStart { .. } => {
                let can = Value::Bool(self.has_capabilities);
                let all = TableBuilder::default().with("consumer_cancel_notify", can).with("connection.blocked", can);
                let name = if one_in(&mut oracle.rng, 4) { &b"named"[..] } else { b"" };
                let properties = TableBuilder::default()
                    .with("app", Value::Int(self.index as i64))
                    .with("connection_name", Value::Text(name))
                    .with("capabilities", Value::Table(all.table()));
                let password = if self.knows_password { PASSWORD } else { b"guess" };
                let (properties, response) = (properties.table(), &[b"", user_of(self.index), password].join(&0));
                self.send(0, Method::ConnectionStartOk { properties, mechanism: b"PLAIN", response, locale: b"" });
                self.state = State::Expecting(MethodId::CONNECTION_TUNE);
            }
            Method::ConnectionTune { channel_max, .. } => {
                let (frame_max, heartbeat) = (self.frame_max, self.heartbeat);
                self.send(0, Method::ConnectionTuneOk { channel_max, frame_max, heartbeat });
                self.send(0, Method::ConnectionOpen { vhost: b"/", reserved: &[], flags: 0 });
                if heartbeat > 0 {
                    self.next_beat = oracle.now + Duration::from_secs(heartbeat.into());
                }
                self.state = State::Expecting(MethodId::CONNECTION_OPEN_OK);
            }
            _ => {
                assert!(self.knows_password, "a wrong password was admitted");
                (self.state, self.opened_at) = (State::Open, oracle.now);
            }
        }
    }

    fn channel_unit(&mut self, unit: &Unit, sent_at: Time, oracle: &mut Oracle) {
        let number = unit.channel;
        let Some(channel) = self.channels.get(&number) else { self.unexpected(unit, "on a closed channel") };
        match unit.method() {
            Method::ChannelCloseOk {} if channel.closes > 0 => self.closed(unit, sent_at, oracle),
            _ if channel.crossed => self.unexpected(unit, "after a close"),
            Method::ChannelClose { code, text: reason, class, method } => {
                if !self.excuses_channel_close(channel, (code, &text(reason), MethodId(class, method)), sent_at, oracle)
                {
                    self.unexpected(unit, "closed without cause");
                }
                if self.state == State::Open {
                    self.send(number, Method::ChannelCloseOk {});
                }
                self.channel(number).crossed = true;
                match self.channel(number).closes {
                    0 => drop(self.channels.remove(&number)),
                    _ => oracle.saw("closes crossed at a client"),
                }
            }
            Method::BasicAck { delivery_tag, flags } | Method::BasicNack { delivery_tag, flags } => {
                self.confirmed(unit, delivery_tag, flags & flag::MULTIPLE != 0, sent_at, oracle);
            }
            Method::BasicReturn { .. } if channel.published.contains(&oracle.identify(unit)) => {
                oracle.saw("publish returned");
            }
            Method::BasicDeliver { tag, delivery_tag, routing_key, .. } => {
                let Some(at) = channel.consumers.iter().position(|consumer| consumer.tag == tag) else {
                    self.unexpected(unit, "for no consumer")
                };
                let queue = &channel.consumers[at].queue;
                if !queue.is_empty() && queue != routing_key && !channel.consumers[at].ending {
                    self.unexpected(unit, "under a name that the client does not know");
                }
                let serial = self.receive(unit, delivery_tag, oracle);
                let consumer = &mut self.channel(number).consumers[at];
                if let Some(offset) = unit.properties().headers.and_then(|headers| headers.get(STREAM_OFFSET)) {
                    assert_eq!(offset, Value::Int(consumer.received), "a stream did not go on where it had stopped");
                    oracle.saw("stream read");
                }
                consumer.received += 1;
                let before = consumer.last_delivery.replace(serial);
                assert!(before < Some(serial) && oracle.deliveries[serial].consumer == tag, "deliveries were mixed up");
            }
            Method::BasicCancel { tag, .. } if self.has_capabilities => {
                let Some(consumer) = channel.consumers.iter().find(|consumer| consumer.tag == tag) else {
                    self.unexpected(unit, "for no consumer")
                };
                if !self.excuses_cancel(consumer, sent_at, oracle) {
                    self.unexpected(unit, "cancelled without cause");
                }
                oracle.saw("consumer cancelled");
                self.note_lost_consumer(sent_at, oracle);
                self.channel(number).has_lost_consumer = true;
                self.channel(number).consumers.retain(|consumer| consumer.tag != tag);
            }
            _ => self.answered(unit, sent_at, oracle),
        }
    }

    /// Catches a client that is held up by a neighbour, and a lost wake-up that some timer makes good.
    fn check_prompt(&mut self, unit: &Unit, oracle: &Oracle) {
        let channel = self.channel(unit.channel);
        let (since, is_repeat) = (std::mem::replace(&mut channel.progress_at, oracle.now), channel.crossed);
        if let Some(late) = self.lateness(since.max(self.reads_from), oracle).filter(|_| !is_repeat) {
            self.unexpected(unit, &format!("late by {}ms", late.as_millis()));
        }
    }

    fn closed(&mut self, unit: &Unit, sent_at: Time, oracle: &mut Oracle) {
        self.check_prompt(unit, oracle);
        let channel = &self.channels[&unit.channel];
        if !channel.crossed {
            if self.state == State::Open && !channel.awaited.is_empty() {
                self.unexpected(unit, "in place of an answer");
            }
            self.check_closed(channel, sent_at, oracle);
        }
        let channel = self.channel(unit.channel);
        (channel.closes, channel.crossed) = (channel.closes - 1, true);
        match channel.closes {
            0 => drop(self.channels.remove(&unit.channel)),
            _ => oracle.saw("repeated close answered"),
        }
    }

    fn confirmed(&mut self, unit: &Unit, tag: u64, multiple: bool, sent_at: Time, oracle: &mut Oracle) {
        if !self.channel(unit.channel).unconfirmed.contains_key(&tag) {
            self.unexpected(unit, "for no open publish");
        }
        let first = if multiple { 0 } else { tag };
        let settled: Vec<_> = self.channel(unit.channel).unconfirmed.extract_if(first..=tag, |_, _| true).collect();
        for (_, message) in settled {
            if unit.id() == MethodId::BASIC_ACK {
                let is_safe = oracle.messages[message].is_stored() || oracle.was_absorbed(message);
                assert!(is_safe, "message {message} was acked, and the broker lacks it");
                oracle.saw("publish acked");
            } else {
                let by_broker = std::mem::replace(&mut oracle.messages[message].refused, true);
                assert!(
                    by_broker || self.excuses_nack(&self.channels[&unit.channel], message, sent_at, oracle),
                    "message {message} was nacked without cause"
                );
                oracle.saw("publish nacked");
            }
        }
    }

    /// Returns the delivery's serial number.
    fn receive(&mut self, unit: &Unit, tag: u64, oracle: &mut Oracle) -> usize {
        let (message, serial) = (oracle.identify(unit), serial_of(unit.properties()));
        self.check_delivery(&self.channels[&unit.channel], serial, oracle);
        let (delivery, channel) = (&mut oracle.deliveries[serial], self.channel(unit.channel));
        trace!("    that is delivery {serial}, of message {message}");
        assert!(delivery.to == channel.ticket && delivery.message == message, "a delivery reached the wrong channel");
        assert!(!std::mem::replace(&mut delivery.received, true), "delivery {serial} arrived twice");
        channel.last_tag += 1;
        assert_eq!(tag, channel.last_tag, "delivery tags do not rise by one");
        channel.unacked.extend((!delivery.no_ack).then_some((tag, serial)));
        serial
    }

    fn answered(&mut self, unit: &Unit, sent_at: Time, oracle: &mut Oracle) {
        self.check_prompt(unit, oracle);
        let id = if unit.id() == MethodId::BASIC_GET_EMPTY { MethodId::BASIC_GET_OK } else { unit.id() };
        let (index, leaving) = (self.index, self.state == State::Leaving);
        let channel = self.channel(unit.channel);
        // The proxy takes no more messages for a client that has said goodbye.
        let is_dropped = |awaited: MethodId| matches!(awaited, MethodId::BASIC_CONSUME_OK | MethodId::BASIC_GET_OK);
        while channel.awaited.pop_front_if(|(awaited, _)| leaving && *awaited != id && is_dropped(*awaited)).is_some() {
        }
        let ticket = u32::from(channel.ticket);
        let Some((_, detail)) = channel.awaited.pop_front_if(|(awaited, _)| *awaited == id) else {
            self.unexpected(unit, "not the next answer")
        };
        match (unit.method(), detail) {
            (_, Detail::Forbidden) => self.unexpected(unit, "in place of an error"),
            (
                Method::QueueDeclareOk { messages, .. }
                | Method::QueuePurgeOk { messages }
                | Method::QueueDeleteOk { messages },
                _,
            ) if messages != ticket => self.unexpected(unit, "another channel's answer"),
            (Method::QueueDeclareOk { queue: name, .. }, Detail::Declared(mut queue)) => {
                assert!(queue.name.is_empty() || queue.name == name, "declare-ok names another queue");
                queue.name = name.to_vec();
                oracle.topology.record(
                    &Item::Queue(queue.label.clone()),
                    Some(index),
                    Effect::Creates,
                    queue.since..=sent_at,
                );
                self.queues.push(queue);
            }
            (
                Method::QueueDeclareOk { queue: name, .. } | Method::BasicCancelOk { tag: name },
                Detail::Named(asked),
            ) if name != asked => self.unexpected(unit, "under a name that the client does not know"),
            (_, Detail::Change(item, asked)) => oracle.topology.answer(&item, index, asked, sent_at),
            (Method::BasicConsumeOk { tag }, Detail::Consumer(mut consumer)) => {
                assert!(consumer.tag.is_empty() || consumer.tag == tag, "consume-ok names another consumer");
                consumer.tag = tag.to_vec();
                channel.consumers.push(consumer);
            }
            (Method::BasicCancelOk { tag }, _) => {
                for queue in channel.consumers.extract_if(.., |it| it.tag == tag).filter_map(|it| it.own_queue) {
                    oracle.topology.record(&Item::Queue(queue.label), Some(index), Effect::Removes, sent_at..=sent_at);
                }
                let is_listening = !leaving && channel.closes == 0;
                let mut lost = oracle
                    .deliveries
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| it.consumer == tag && it.no_ack && !it.received);
                assert!(
                    !is_listening
                        || lost.all(|(serial, _)| oracle.was_settled_by_policy(serial)
                            || self.excuses_lost_delivery(serial, oracle)),
                    "a no-ack delivery was lost before cancel-ok"
                );
            }
            (Method::BasicGetOk { delivery_tag, .. }, Detail::Get { no_ack }) => {
                let serial = self.receive(unit, delivery_tag, oracle);
                assert!(leaving || oracle.deliveries[serial].no_ack == no_ack, "a get changed its mode");
            }
            (Method::BasicRecoverOk {}, _) => channel.unacked.clear(),
            (Method::TxCommitOk {}, Detail::Committed(messages)) => {
                assert!(
                    messages.iter().all(|&it| oracle.messages[it].is_stored() || oracle.was_absorbed(it)),
                    "commit-ok for part of a transaction"
                );
                oracle.saw("transaction committed");
            }
            _ => {}
        }
    }
}

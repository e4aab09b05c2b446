//! What a client gets wrong: errors that close a channel, and mistakes that close the connection.

use super::{App, Channel, Detail, Mode};
use crate::frame::{Kind, Method, Properties, Table, TableBuilder, Value, code, flag};
use crate::sim::broker::{BAD_SECRET, WORK_QUEUES};
use crate::sim::incidents::{Cause, Scope};
use crate::sim::oracle::Oracle;
use crate::sim::wire::{content, frame};

/// Used for nothing else, so that no channel error gets ahead of the mistake.
pub const SPARE: u16 = 9;

impl App {
    pub(super) fn close_twice(&mut self, number: u16, oracle: &mut Oracle) {
        // The second close may also be for a channel whose first one has been answered.
        let closed = (1..number).find(|closed| !self.channels.contains_key(closed));
        match closed {
            Some(closed) => drop(self.channels.insert(closed, Channel { crossed: true, ..Channel::default() })),
            None => self.close(number),
        }
        self.close(closed.unwrap_or(number));
        if !oracle.scenario.dedups {
            (self.mistake, self.actions_left) = (Some(code::CHANNEL_ERROR), 0);
            oracle.incidents.record(self.index, Scope::Connection, Cause::OwnError);
        }
    }

    pub(super) fn make_channel_error(&mut self, number: u16, oracle: &mut Oracle) {
        let channel = self.channel(number);
        oracle.record(channel.ticket, Cause::OwnError);
        let (ticket, mode, arguments) = (channel.ticket, channel.mode, Table::default());
        let look_for = |queue| Method::QueueDeclare { ticket, queue, flags: flag::PASSIVE, arguments };
        let neighbours = format!("own{}.{}", (self.index + 1) % oracle.scenario.apps.max(2), oracle.rng.u8(..3));
        match oracle.rng.u8(..5) {
            0 => self.ask(number, look_for(b"missing"), Detail::Forbidden),
            1 => self.ask(number, look_for(neighbours.as_bytes()), Detail::Forbidden),
            2 => self.send(number, Method::BasicAck { delivery_tag: 1 << 40, flags: oracle.rng.bool().into() }),
            3 if mode == Mode::Confirm => self.ask(number, Method::TxSelect {}, Detail::Forbidden),
            3 if mode == Mode::Plain => self.ask(number, Method::TxCommit {}, Detail::Forbidden),
            _ => self.publish(number, b"missing", b"", oracle),
        }
    }

    pub(super) fn make_mistake(&mut self, oracle: &mut Oracle) {
        self.stop_acting();
        self.open(SPARE, oracle);
        let (ticket, queue, arguments) = (self.channel(SPARE).ticket, WORK_QUEUES[0], Table::default());
        let on = |channel, method: Method| frame(Kind::Method, channel, &method.to_vec());
        let publish = |flags| on(SPARE, Method::BasicPublish { ticket, exchange: b"", routing_key: queue, flags });
        let flow = |flags| Method::ChannelFlow { flags };
        let offset = TableBuilder::default().with("x-stream-offset", Value::Void);
        let not_a_number = TableBuilder::default().with("x", Value::Float(f64::NAN));
        let bad_headers = Properties { headers: Some(not_a_number.table()), ..Properties::default() };
        let (code, bytes) = match oracle.rng.u8(..20) {
            0 => (code::CHANNEL_ERROR, on(SPARE + 1, flow(1))),
            1 => (code::CHANNEL_ERROR, on(SPARE, Method::ChannelOpen { reserved: &[] })),
            2 => (code::CHANNEL_ERROR, on(0, flow(1))),
            3 => (code::COMMAND_INVALID, on(SPARE, Method::BasicConsumeOk { tag: b"c" })),
            4 => (code::COMMAND_INVALID, on(SPARE, Method::ChannelCloseOk {})),
            5 => (code::UNEXPECTED_FRAME, [publish(0), on(SPARE, flow(1))].concat()),
            6 => (code::UNEXPECTED_FRAME, frame(Kind::Body, SPARE, b"stray")),
            7 => (code::UNEXPECTED_FRAME, frame(Kind::Heartbeat, SPARE, b"")),
            8 => (code::FRAME_ERROR, b"GET / HTTP/1.1\r\n".to_vec()),
            9 => (code::FRAME_ERROR, frame(Kind::Method, SPARE, &[0, 50, 0, 10, 0])),
            10 => (code::FRAME_ERROR, on(SPARE, Method::QueuePurge { ticket, queue: b"\xff", flags: 0 })),
            11 => (code::NOT_IMPLEMENTED, publish(flag::PUBLISH_IMMEDIATE)),
            12 => (code::NOT_IMPLEMENTED, on(SPARE, flow(0))),
            13 => (code::NOT_IMPLEMENTED, on(SPARE, Method::BasicQos { prefetch_size: 1, prefetch: 0, flags: 0 })),
            14 => (code::INTERNAL_ERROR, [publish(0), content(SPARE, bad_headers, b"", 4096).concat()].concat()),
            15 => (code::NOT_ALLOWED, on(0, Method::UpdateSecret { secret: BAD_SECRET, reason: b"" })),
            16 => {
                let declare = Method::ExchangeDeclare { ticket, exchange: b"x", kind: b"odd", flags: 0, arguments };
                (code::COMMAND_INVALID, on(SPARE, declare))
            }
            17 => {
                let consume = Method::BasicConsume { ticket, queue, tag: b"", flags: 0, arguments: offset.table() };
                (code::INTERNAL_ERROR, on(SPARE, consume))
            }
            18 => {
                let tag = format!("twice{}", self.index).into_bytes();
                let consume = Method::BasicConsume { ticket, queue, tag: &tag, flags: 8, arguments };
                self.channel(SPARE).consumers.push(super::Consumer {
                    tag: tag.clone(),
                    queue: queue.to_vec(),
                    since: oracle.now,
                    ..Default::default()
                });
                (code::NOT_ALLOWED, on(SPARE, consume).repeat(2))
            }
            _ => {
                self.publish(SPARE, b"", b"amq.rabbitmq.reply-to.made.up", oracle);
                self.flush(SPARE);
                (code::INTERNAL_ERROR, Vec::new())
            }
        };
        trace!("    {} earns a {code} with {}", self.wire, bytes.escape_ascii());
        self.wire.put(&bytes);
        self.mistake = Some(code);
        oracle.incidents.record(self.index, Scope::Connection, Cause::OwnError);
    }
}

//! When the core asks a policy, and when it does what the policy asks.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Core, Policy};
use crate::frame::{Method, MethodId, PROTOCOL_HEADER, Table};
use crate::id::Endpoint;
use crate::policy::*;
use crate::socket::Action;
use crate::testing::{PUBLISH, consume, frame, message, methods_in, names, settings, shared};

const CLOSE: Method = Method::ChannelClose { code: 200, text: b"", class: 0, method: 0 };

/// Closes the client at the method that it watches, and suppresses stray closes.
#[derive(Default)]
struct Watcher {
    watches: Option<(Direction, MethodId)>,
    actions: VecDeque<PluginAction>,
    /// Each with whether its verdict was asked for.
    closes: Vec<(CloseOrigin, ChannelState, bool)>,
}

impl Policy for Watcher {}

impl Hooks for Watcher {
    fn interests(&self) -> Interests {
        Interests { methods: self.watches.into_iter().collect(), ..Interests::default() }
    }

    fn method(&mut self, event: &MethodEvent, _: Resumed) -> MethodVerdict {
        let kind = ActionKind::CloseClient { reason: Reply::new(320, "seen") };
        self.actions.push_back(PluginAction { client: event.client.id, kind });
        MethodVerdict::Forward
    }

    fn close(&mut self, event: &CloseEvent) {
        self.closes.push((event.origin, event.state, false));
    }

    fn stray_close(&mut self, event: &CloseEvent) -> CloseVerdict {
        self.closes.push((event.origin, event.state, true));
        CloseVerdict::Suppress
    }

    fn next_action(&mut self) -> Option<PluginAction> {
        self.actions.pop_front()
    }
}

/// One client, whose channel 1 has confirms and a consumer that holds deliveries 1 and 2.
struct Script {
    core: Core<Watcher>,
    client: Endpoint,
    link: Endpoint,
}

impl Script {
    fn new() -> Self {
        let mut core = Core::new(Arc::new(settings()), shared(), Watcher::default(), 0);
        let client = Endpoint::Client(core.accept(Peer::default()));
        core.receive(client, PROTOCOL_HEADER);
        let Some(Action::Dial(id, _)) = core.next_action() else { panic!("no dial") };
        core.connected(id, None);
        let (link, properties, mechanism) = (Endpoint::Link(id), Table::default(), b"PLAIN");
        for (from, channel, method) in [
            (link, 0, Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms: mechanism, locales: b"" }),
            (client, 0, Method::ConnectionStartOk { properties, mechanism, response: b"\0u\0p", locale: b"" }),
            (link, 0, Method::ConnectionTune { channel_max: 0, frame_max: 0, heartbeat: 0 }),
            (client, 0, Method::ConnectionTuneOk { channel_max: 0, frame_max: 0, heartbeat: 0 }),
            (client, 0, Method::ConnectionOpen { vhost: b"/", reserved: &[], flags: 0 }),
            (link, 0, Method::ConnectionOpenOk { reserved: &[] }),
            (client, 1, Method::ChannelOpen { reserved: &[] }),
            (client, 1, consume("jobs", "t", 0)),
            (link, 1, Method::ChannelOpenOk { reserved: &[] }),
            (link, 1, Method::BasicConsumeOk { tag: b"t" }),
            (client, 1, Method::ConfirmSelect { flags: 0 }),
            (link, 1, Method::ConfirmSelectOk {}),
        ] {
            core.receive(from, &frame(channel, method));
        }
        let mut script = Self { core, client, link };
        let sent = script.pass(link, &[delivery(1), delivery(2)], client);
        assert_eq!(sent[sent.len() - 2..], ["basic.deliver", "basic.deliver"]);
        script
    }

    /// Hands the core these frames in one read, and returns the methods that it sends `to`.
    fn pass(&mut self, from: Endpoint, frames: &[Vec<u8>], to: Endpoint) -> Vec<String> {
        self.core.receive(from, &frames.concat());
        let sent = names(&methods_in(|slices| self.core.output(to, slices)));
        [self.client, self.link].into_iter().for_each(|it| self.core.sent(it, self.core.output_len(it)));
        sent
    }
}

fn delivery(delivery_tag: u64) -> Vec<u8> {
    message(1, Method::BasicDeliver { tag: b"t", delivery_tag, flags: 0, exchange: b"", routing_key: b"" })
}

#[test]
fn a_verdict_is_asked_for_only_where_it_decides_and_then_it_is_honoured() {
    use {ChannelState::*, CloseOrigin::*};
    let mut script = Script::new();
    let (client, link) = (script.client, script.link);
    let repeats = [frame(1, CLOSE), frame(1, CLOSE), frame(2, CLOSE), frame(3, Method::ChannelOpen { reserved: &[] })];
    assert_eq!(script.pass(client, &repeats, link), ["channel.close"]);
    let crossing = [frame(1, Method::ChannelClose { code: 406, text: b"", class: 0, method: 0 })];
    assert_eq!(script.pass(link, &crossing, client), ["channel.close", "channel.close-ok"]);
    script.core.ended(client, "reset");
    let expected = [
        (Client, Open, false),
        (Client, Closing, true),
        (Client, NeverOpened, true),
        (Broker, Closing, false),
        (ClientGone, Closing, false),
        (ClientGone, Open, false),
    ];
    assert_eq!(script.core.policy().closes, expected);
}

fn ack(delivery_tag: u64) -> Vec<u8> {
    frame(1, Method::BasicAck { delivery_tag, flags: 0 })
}

fn watching(direction: Direction, method: MethodId) -> Script {
    let mut script = Script::new();
    script.core.change_policy(|policy| policy.watches = Some((direction, method)));
    script
}

#[test]
fn an_action_for_a_clients_frame_comes_before_its_next_frame() {
    let open = frame(2, Method::ChannelOpen { reserved: &[] });
    for (watched, first, acks) in [(MethodId::BASIC_ACK, ack(1), 1), (MethodId::CHANNEL_OPEN, open, 0)] {
        let mut script = watching(Direction::ToBroker, watched);
        let sent = script.pass(script.client, &[first, ack(2), message(1, PUBLISH)], script.link);
        assert_eq!(sent, [&["basic.ack"][..acks], &["channel.close"]].concat());
    }
}

#[test]
fn an_action_for_a_confirm_comes_before_the_brokers_next_frame() {
    let mut script = watching(Direction::ToClient, MethodId::BASIC_ACK);
    script.pass(script.client, &[message(1, PUBLISH), message(1, PUBLISH)], script.link);
    assert_eq!(script.pass(script.link, &[ack(1), ack(2)], script.client), ["basic.ack", "connection.close"]);
}

#[test]
fn an_action_for_an_ack_that_has_waited_comes_before_the_next_command() {
    let mut script = watching(Direction::ToBroker, MethodId::BASIC_ACK);
    let get = Method::BasicGet { ticket: 0, queue: b"jobs", flags: 0 };
    let commands = [frame(1, Method::ChannelFlow { flags: 1 }), ack(1), frame(1, get)];
    assert_eq!(script.pass(script.client, &commands, script.link), ["channel.flow"]);
    let answer = [frame(1, Method::ChannelFlowOk { flags: 1 })];
    assert_eq!(script.pass(script.link, &answer, script.link), ["basic.ack", "channel.close"]);
}

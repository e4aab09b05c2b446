//! Messages, confirms and acks pass through a core in steady use without a call to the allocator.

use super::wire::{content, frame};
use crate::frame::{Kind, Method, PROTOCOL_HEADER, Properties, Table};
use crate::testing::{NoPlugins, settings, shared};
use crate::*;

const BATCH: u64 = 500;

/// One client whose channel 1 has a lane with the same number.
struct Session {
    core: Core<NoPlugins>,
    client: Endpoint,
    link: Endpoint,
}

impl Session {
    /// Ends with the client's `request` and the broker's `answer`.
    fn start(request: Method, answer: Method) -> Self {
        let mut core = Core::new(settings().into(), shared(), NoPlugins, 0);
        let client = Endpoint::Client(core.accept(Peer::default()));
        core.receive(client, PROTOCOL_HEADER);
        let Some(Action::Dial(id, _)) = core.next_action() else { panic!("no dial") };
        core.connected(id, None);
        let (link, properties) = (Endpoint::Link(id), Table::default());
        let mut session = Self { core, client, link };
        for (from, channel, method) in [
            (link, 0, Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms: b"PLAIN", locales: b"" }),
            (
                client,
                0,
                Method::ConnectionStartOk { properties, mechanism: b"PLAIN", response: b"\0u\0p", locale: b"" },
            ),
            (link, 0, Method::ConnectionTune { channel_max: 0, frame_max: 0, heartbeat: 0 }),
            (client, 0, Method::ConnectionTuneOk { channel_max: 0, frame_max: 0, heartbeat: 0 }),
            (client, 0, Method::ConnectionOpen { vhost: b"/", reserved: &[], flags: 0 }),
            (link, 0, Method::ConnectionOpenOk { reserved: &[] }),
            (client, 1, Method::ChannelOpen { reserved: &[] }),
            (client, 1, request),
            (link, 1, Method::ChannelOpenOk { reserved: &[] }),
            (link, 1, answer),
        ] {
            session.pass(from, &frame(Kind::Method, channel, &method.to_vec()));
        }
        session
    }

    /// Returns how many bytes came out.
    fn pass(&mut self, from: Endpoint, bytes: &[u8]) -> usize {
        self.core.receive(from, bytes);
        let mut written = 0;
        while let Some(action) = self.core.next_action() {
            if let Action::Write(to) = action {
                let len = self.core.output_len(to);
                self.core.sent(to, len);
                written += len;
            }
        }
        self.core.end_turn();
        written
    }

    /// Passes a batch of messages one way and their acks the other, once to warm up and once to count.
    fn allocations(&mut self, sender: Endpoint, acker: Endpoint, head: fn(u64) -> Method<'static>) -> u64 {
        let properties = Properties { content_type: Some(b"text/plain"), ..Properties::default() };
        let method = |method: Method| frame(Kind::Method, 1, &method.to_vec());
        let message = |tag| [method(head(tag)), content(1, properties, &[0; 256], 4096).concat()].concat();
        let ack = |delivery_tag| method(Method::BasicAck { delivery_tag, flags: 0 });
        let [first, counted] = [1..=BATCH, BATCH + 1..=2 * BATCH].map(|tags| {
            let messages: Vec<_> = tags.clone().flat_map(message).collect();
            let acks: Vec<_> = tags.flat_map(ack).collect();
            allocation_counter::measure(|| {
                assert!(self.pass(sender, &messages) >= messages.len());
                assert_eq!(self.pass(acker, &acks), acks.len());
            })
        });
        assert!(first.count_total > 0, "the first batch must take buffers, or nothing is being counted");
        counted.count_total
    }
}

#[test]
fn publishes_and_confirms_allocate_nothing() {
    let mut session = Session::start(Method::ConfirmSelect { flags: 0 }, Method::ConfirmSelectOk {});
    let publish = |_| Method::BasicPublish { ticket: 0, exchange: b"", routing_key: b"jobs", flags: 0 };
    assert_eq!(session.allocations(session.client, session.link, publish), 0);
}

#[test]
fn deliveries_and_acks_allocate_nothing() {
    let consume = Method::BasicConsume { ticket: 0, queue: b"jobs", tag: b"t", flags: 0, arguments: Table::default() };
    let mut session = Session::start(consume, Method::BasicConsumeOk { tag: b"t" });
    let deliver =
        |delivery_tag| Method::BasicDeliver { tag: b"t", delivery_tag, flags: 0, exchange: b"", routing_key: b"jobs" };
    assert_eq!(session.allocations(session.link, session.client, deliver), 0);
}

//! Arbitrary frames and bytes from a client and from its broker, which must not make the core panic
//! or keep anything.

use std::sync::Arc;
use std::time::Duration;

use amqplug_core::frame::{Frame, Kind, Method, PROTOCOL_HEADER, Table};
use amqplug_core::policy::{CloseEvent, CloseVerdict, DialPlan, Loss, RecoveryPlan};
use amqplug_core::*;

/// Keeps clients through lost links and repeated closes, so that more of the input counts.
struct Forgiving;

impl Policy for Forgiving {}

impl Hooks for Forgiving {
    fn stray_close(&mut self, _: &CloseEvent) -> CloseVerdict {
        CloseVerdict::Answer
    }

    fn link_lost(&mut self, loss: &Loss) -> Option<RecoveryPlan> {
        let hold = loss.clients.iter().map(|exposure| exposure.client).collect();
        Some(RecoveryPlan { hold, give_up_after: Duration::from_secs(10), dial: DialPlan::default() })
    }
}

struct Session {
    core: Core<Forgiving>,
    now: Time,
    /// The newest last.
    links: Vec<Endpoint>,
}

impl Session {
    fn frame(&mut self, from: Endpoint, kind: Kind, channel: u16, payload: &[u8]) {
        let mut bytes = Vec::new();
        Frame { kind, channel, payload }.encode(&mut bytes);
        self.core.receive(from, &bytes);
    }

    fn say(&mut self, from: Endpoint, channel: u16, method: Method) {
        self.frame(from, Kind::Method, channel, &method.to_vec());
    }

    /// Takes all output, and lets every dial succeed. The handshake waits for the core's login.
    fn settle(&mut self) {
        self.core.end_turn();
        while let Some(action) = self.core.next_action() {
            match action {
                Action::Dial(link, _) => {
                    let (from, properties) = (Endpoint::Link(link), Table::default());
                    self.core.connected(link, None);
                    self.links.push(from);
                    let (mechanisms, locales) = (b"PLAIN", b"");
                    self.say(from, 0, Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms, locales });
                }
                Action::Write(to) => self.take_output(to),
                Action::Close(endpoint) | Action::Reset(endpoint) => self.links.retain(|&link| link != endpoint),
                Action::Read(_) => {}
            }
        }
    }

    fn take_output(&mut self, to: Endpoint) {
        const START_OK: &[u8] = &[0, 10, 0, 11];
        let mut slices = [std::io::IoSlice::new(&[])];
        self.core.output(to, &mut slices);
        let output = slices[0].strip_prefix(PROTOCOL_HEADER).unwrap_or(&slices[0]);
        let logs_in = matches!(to, Endpoint::Link(_)) && output.get(7..11) == Some(START_OK);
        self.core.sent(to, self.core.output_len(to));
        if logs_in {
            self.say(to, 0, Method::ConnectionTune { channel_max: 3, frame_max: 8192, heartbeat: 0 });
            self.say(to, 0, Method::ConnectionOpenOk { reserved: &[] });
        }
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.core.advance(self.now);
        self.settle();
    }

    fn log_in(&mut self, client: Endpoint) {
        self.core.receive(client, PROTOCOL_HEADER);
        let (properties, response) = (Table::default(), b"\0user\0password");
        for (channel, method) in [
            (0, Method::ConnectionStartOk { properties, mechanism: b"PLAIN", response, locale: b"" }),
            (0, Method::ConnectionTuneOk { channel_max: 0, frame_max: 4096, heartbeat: 0 }),
            (0, Method::ConnectionOpen { vhost: b"/", reserved: &[], flags: 0 }),
            (1, Method::ChannelOpen { reserved: &[] }),
        ] {
            self.settle();
            self.say(client, channel, method);
        }
        assert_eq!(self.core.client_reports(0, 1)[0].channels, 1, "the scripted login failed");
    }
}

/// After a byte of options, the input is a series of steps: a byte for who does what on which channel,
/// a length, and that many bytes.
pub fn sessions(mut input: &[u8]) {
    let Some(&options) = input.split_off_first() else { return };
    let upstreams = vec![Arc::new(Upstream::new("broker".into(), true))];
    let groups = vec![Group { name: DEFAULT_GROUP.into(), upstreams }];
    let mut settings = Settings { groups, ..Settings::default() };
    (settings.pool.share_consumers, settings.pool.heartbeat) = (options & 1 != 0, 0);
    let shared = Arc::new(Shared::new(Metrics::register(&prometheus::Registry::new()).unwrap()));
    let core = Core::new(Arc::new(settings), shared, Forgiving, 0);
    let mut session = Session { core, now: Time::ZERO, links: Vec::new() };
    let client = Endpoint::Client(session.core.accept(Peer::default()));
    if options & 6 != 6 {
        session.log_in(client);
    }
    while let [step, len, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min(usize::from(*len)));
        let link = session.links.iter().rev().nth(usize::from(step >> 6 & 1)).filter(|_| step & 0x80 != 0);
        let (from, channel) = (link.copied().unwrap_or(client), u16::from(step >> 3 & 3));
        match step & 7 {
            0..=2 => session.frame(from, Kind::Method, channel, bytes),
            3 => session.frame(from, Kind::Header, channel, bytes),
            4 => session.frame(from, Kind::Body, channel, bytes),
            5 => session.core.receive(from, bytes),
            6 => session.wait(Duration::from_millis(10u64.pow(channel.into()))),
            _ => {
                session.core.ended(from, "reset");
                session.links.retain(|&link| link != from);
            }
        }
        session.settle();
    }
    session.core.shut_down(Duration::from_secs(5));
    session.core.ended(client, "reset");
    for _ in 0..10 {
        std::mem::take(&mut session.links).into_iter().for_each(|link| session.core.ended(link, "reset"));
        session.wait(Duration::from_secs(10));
    }
    assert!(session.core.is_finished(), "the core cannot finish");
}

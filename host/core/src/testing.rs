//! What the unit tests share.

use std::cell::Cell;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use slotmap::{Key, KeyData};

use crate::channel::{ConsumerIndex, Env};
use crate::context::Context;
use crate::frame::{Frame, Kind, Method, Parsed, Table};
use crate::id::{ChannelId, ClientId, Endpoint, LaneId, LinkId, PoolId, Time};
use crate::link::Links;
use crate::message::Content;
use crate::policy::{ClientInfo, Hooks};
use crate::pool::dial::{self, Dial};
use crate::pool::{Login, Pools};
use crate::session::{ChannelTable, Session, Sessions};
use crate::socket::{Action, Socket};
use crate::{DEFAULT_GROUP, Group, Metrics, Policy, Settings, Shared, Upstream};

thread_local! {
    /// Plants the bug that the simulator must be able to find: closing a channel that is already closing.
    pub static CLOSES_TWICE: Cell<bool> = const { Cell::new(false) };
}

pub struct NoPlugins;

impl Hooks for NoPlugins {}

impl Policy for NoPlugins {}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// An id that belongs to nothing.
pub fn id<K: Key>(number: u64) -> K {
    KeyData::from_ffi(1 << 32 | number).into()
}

pub fn shared() -> Arc<Shared> {
    Arc::new(Shared::new(Metrics::register(&prometheus::Registry::new()).unwrap()))
}

/// With one upstream.
pub fn settings() -> Settings {
    let upstreams = vec![Arc::new(Upstream::new("broker".into(), true))];
    Settings { groups: vec![Group { name: DEFAULT_GROUP.into(), upstreams }], ..Settings::default() }
}

pub fn declare(queue: &str, flags: u8) -> Method<'_> {
    Method::QueueDeclare { ticket: 0, queue: queue.as_bytes(), flags, arguments: Table::default() }
}

pub fn consume<'a>(queue: &'a str, tag: &'a str, flags: u8) -> Method<'a> {
    Method::BasicConsume { ticket: 0, queue: queue.as_bytes(), tag: tag.as_bytes(), flags, arguments: Table::default() }
}

pub fn frame(channel: u16, method: Method) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame { kind: Kind::Method, channel, payload: &method.to_vec() }.encode(&mut bytes);
    bytes
}

/// The frames of a message with no properties and no body.
pub fn message(channel: u16, method: Method) -> Vec<u8> {
    let mut bytes = frame(channel, method);
    Frame { kind: Kind::Header, channel, payload: &[0, 60, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] }.encode(&mut bytes);
    bytes
}

pub const PUBLISH: Method = Method::BasicPublish { ticket: 0, exchange: b"", routing_key: b"jobs", flags: 0 };

pub fn with_publish<T>(act: impl FnOnce(Content) -> T) -> T {
    let bytes = message(1, PUBLISH);
    let Ok(Parsed::Frame(method, rest)) = Frame::parse(&bytes, u32::MAX) else { panic!("not a frame") };
    act(Content::following(method, rest, u32::MAX).unwrap().0)
}

/// The payloads of the methods that `output` gives.
pub fn methods_in<'a>(output: impl FnOnce(&mut [IoSlice<'a>]) -> usize) -> Vec<Vec<u8>> {
    let mut slices = [IoSlice::new(&[]); 16];
    let used = output(&mut slices);
    let bytes = slices[..used].iter().map(|slice| &**slice).collect::<Vec<_>>().concat();
    let (mut rest, mut methods) = (bytes.strip_prefix(b"AMQP\0\0\x09\x01").unwrap_or(&bytes), Vec::new());
    while let Parsed::Frame(frame, after) = Frame::parse(rest, u32::MAX).unwrap() {
        methods.extend((frame.kind == Kind::Method).then(|| frame.payload.to_vec()));
        rest = after;
    }
    methods
}

pub fn names(methods: &[Vec<u8>]) -> Vec<String> {
    methods.iter().map(|payload| Method::parse(payload).unwrap().id().to_string()).collect()
}

pub fn take_output(socket: &mut Socket) -> Vec<Vec<u8>> {
    let methods = methods_in(|slices| socket.output(slices));
    socket.sent(socket.unsent());
    methods
}

impl Sessions for Session {
    fn session(&mut self, _: ClientId) -> &mut Session {
        self
    }

    fn find_session(&mut self, id: ClientId) -> Option<&mut Session> {
        (id == self.id()).then_some(self)
    }
}

/// All that one channel of one client can reach, with no core around it.
pub struct Fixture {
    pub session: Session,
    pub pools: Pools,
    pub cx: Context<NoPlugins>,
    consumer_index: ConsumerIndex,
}

impl Fixture {
    /// The client has only just connected.
    pub fn connected(settings: Settings) -> Self {
        let socket = Socket::new(Endpoint::Client(id(1)), 4096);
        let session = Session::new(id(1), ClientInfo::default(), socket, Time::ZERO, ms(10_000));
        let cx = Context::new(settings.into(), shared(), NoPlugins);
        Self { session, pools: Pools::new(0), cx, consumer_index: ConsumerIndex::default() }
    }

    /// The client has logged in, and its pool has this many idle links.
    pub fn with_links(count: usize, settings: Settings) -> Self {
        let mut fixture = Self::connected(settings);
        let login = Login { group: DEFAULT_GROUP.into(), vhost: Some(b"/".into()), user: vec![], password: vec![] };
        fixture.pools.join(login, &mut fixture.session, &mut fixture.cx);
        fixture.session.lifecycle_mut().open();
        *fixture.session.channels_mut() = ChannelTable::with_max(10);
        (0..count).for_each(|_| _ = fixture.open_link());
        fixture
    }

    pub fn pool(&self) -> PoolId {
        self.session.membership().pool().unwrap()
    }

    pub fn dial(&mut self) -> LinkId {
        let pool = self.pool();
        assert_eq!(dial::start(&mut self.pools, pool, None, &mut self.session, &mut self.cx), Dial::Started);
        let Some(Action::Dial(link, _)) = self.cx.actions.pop_back() else { panic!("no dial") };
        link
    }

    pub fn open_link(&mut self) -> LinkId {
        let (link, properties) = (self.dial(), Table::default());
        self.pools.links_mut()[link].connected(None, &mut self.cx);
        for method in [
            Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms: b"PLAIN", locales: b"" },
            Method::ConnectionTune { channel_max: 4, frame_max: 0, heartbeat: 0 },
            Method::ConnectionOpenOk { reserved: &[] },
        ] {
            dial::handshake(&mut self.pools, link, method, &mut self.session, &mut self.cx).unwrap();
        }
        take_output(self.pools.links_mut()[link].socket_mut());
        link
    }

    pub fn links(&self) -> &Links {
        self.pools.links()
    }

    pub fn env(&mut self) -> Env<'_> {
        let ((pool, links), id): (_, ChannelId) = (self.pools.with_links(self.pool()), id(1));
        let (session, consumer_index) = (&mut self.session, &mut self.consumer_index);
        Env { id, number: 1, session, pool, links, consumer_index, cx: &mut self.cx, escalation: None }
    }

    /// What has been sent on the lane's link since the last call.
    pub fn sent_on(&mut self, lane: LaneId) -> Vec<Vec<u8>> {
        let link = self.links()[lane].link();
        take_output(self.pools.links_mut()[link].socket_mut())
    }
}

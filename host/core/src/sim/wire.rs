//! A simulated socket, and the framing that the clients and the broker share.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use bytes::{Buf, Bytes, BytesMut};

use crate::frame::{ContentHeader, Frame, Kind, Method, MethodId, OVERHEAD, Parsed, Properties, describe};
use crate::{Endpoint, Time};

const TABLE_DEPTH: u32 = 64;

pub struct Wire {
    /// An endpoint means something only to its own worker.
    pub worker: usize,
    pub endpoint: Endpoint,
    pub to_core: BytesMut,
    pub from_core: BytesMut,
    /// The most that `from_core` takes.
    pub window: usize,
    pub read_by_core: usize,
    pub written_by_core: usize,
    /// The most that the core has had waiting for it.
    pub most_unread: usize,
    /// When `read_by_core` reached each value.
    reads: Vec<(usize, Time)>,
    /// When the core's output, written or not, reached each length.
    output_times: VecDeque<(usize, Time)>,
    parsed: usize,
    read_before_pause: Option<Time>,
    /// Set only by `Action::Write` and cleared only by `Action::Read`, so a lost wake-up hangs.
    pub wants_write: bool,
    pub paused: bool,
    pub delayed_until: Time,
    pub peer_closed: bool,
    pub core_closed: bool,
    pub closed_at: Time,
    unfinished: BTreeMap<u16, (Unit, Option<u64>)>,
}

/// A method, with its content if it has any.
#[derive(Default)]
pub struct Unit {
    pub channel: u16,
    pub payload: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

impl Unit {
    pub fn method(&self) -> Method<'_> {
        Method::parse_checked(&self.payload, TABLE_DEPTH).expect("the core sent a malformed method")
    }

    pub fn id(&self) -> MethodId {
        MethodId::of(&self.payload)
    }

    pub fn properties(&self) -> Properties<'_> {
        Properties::check(&self.properties, TABLE_DEPTH).expect("the core sent malformed properties");
        Properties::parse(&self.properties).unwrap()
    }
}

pub fn show(method: &Method) -> String {
    let arguments = describe(method).into_iter().map(|(name, value)| format!(" {name}={value}"));
    format!("{}{}", method.id(), arguments.collect::<String>())
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn frame(kind: Kind, channel: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(payload.len() + OVERHEAD);
    Frame { kind, channel, payload }.encode(&mut bytes);
    bytes
}

/// The header and body frames of a message.
pub fn content(channel: u16, properties: Properties, body: &[u8], frame_max: u32) -> Vec<Vec<u8>> {
    let mut header = Vec::new();
    ContentHeader { body_size: body.len() as u64, properties: &properties.to_vec() }.encode(&mut header);
    let pieces = body.chunks(frame_max as usize - OVERHEAD).map(|piece| frame(Kind::Body, channel, piece));
    [frame(Kind::Header, channel, &header)].into_iter().chain(pieces).collect()
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "w{}.{:?}", self.worker, self.endpoint)
    }
}

impl Wire {
    pub fn new(worker: usize, endpoint: Endpoint, window: usize) -> Self {
        Self {
            worker,
            endpoint,
            to_core: BytesMut::new(),
            from_core: BytesMut::new(),
            window,
            read_by_core: 0,
            written_by_core: 0,
            most_unread: 0,
            reads: Vec::new(),
            output_times: VecDeque::new(),
            parsed: 0,
            read_before_pause: None,
            wants_write: false,
            paused: false,
            delayed_until: Time::ZERO,
            peer_closed: false,
            core_closed: false,
            closed_at: Time::MAX,
            unfinished: BTreeMap::new(),
        }
    }

    pub fn close_for_core(&mut self, now: Time) {
        (self.core_closed, self.closed_at) = (true, self.closed_at.min(now));
    }

    pub fn take_input(&mut self, count: usize, now: Time) -> Bytes {
        self.read_by_core += count;
        self.reads.push((self.read_by_core, now));
        self.to_core.copy_to_bytes(count)
    }

    /// When the core had read that many bytes.
    pub fn read_at(&self, count: usize) -> Option<Time> {
        self.reads.iter().find(|&&(read, _)| read >= count).map(|&(_, at)| at)
    }

    pub fn pause(&mut self) {
        self.paused = true;
        self.read_before_pause = Some(self.heard_at());
    }

    /// When the core last knew the peer to be there. What it reads after a pause may be old.
    pub fn heard_at(&self) -> Time {
        self.read_before_pause.or(self.reads.last().map(|&(_, at)| at)).unwrap_or_default()
    }

    /// Before the clock moves on.
    pub fn note_output(&mut self, waiting: usize, now: Time) {
        self.most_unread = self.most_unread.max(waiting);
        let end = self.written_by_core + waiting;
        if end > self.output_times.back().map_or(self.parsed, |&(end, _)| end) {
            self.output_times.push_back((end, now));
        }
    }

    /// When the core sent the unit that `next_unit` has just returned.
    pub fn sent_at(&mut self, now: Time) -> Time {
        while self.output_times.pop_front_if(|(end, _)| *end < self.parsed).is_some() {}
        self.output_times.front().map_or(now, |&(_, at)| at)
    }

    pub fn put(&mut self, bytes: &[u8]) {
        if !self.peer_closed && !self.core_closed {
            self.to_core.extend_from_slice(bytes);
        }
    }

    pub fn send(&mut self, channel: u16, method: Method) {
        trace!("    {self} says on {channel}: {}", show(&method));
        self.put(&frame(Kind::Method, channel, &method.to_vec()));
    }

    pub fn beat(&mut self) {
        self.put(&frame(Kind::Heartbeat, 0, &[]));
    }

    /// The next whole unit from the core. A part of one is taken in, which keeps the window open.
    pub fn next_unit(&mut self, input: &mut BytesMut, frame_max: u32) -> Option<Unit> {
        loop {
            input.extend_from_slice(&self.from_core);
            self.from_core.clear();
            let parsed = Frame::parse(input, frame_max - OVERHEAD as u32).expect("the core sent a malformed frame");
            let Parsed::Frame(frame, _) = parsed else { return None };
            let (unit, len) = (self.assemble(frame), frame.payload.len() + OVERHEAD);
            input.advance(len);
            self.parsed += len;
            if let Some(unit) = unit {
                trace!("    {self} hears on {}: {}", unit.channel, show(&unit.method()));
                return Some(unit);
            }
        }
    }

    fn assemble(&mut self, Frame { kind, channel, payload }: Frame) -> Option<Unit> {
        let (unit, size) = match (kind, self.unfinished.remove(&channel)) {
            (Kind::Heartbeat, None) if channel == 0 => return None,
            (Kind::Method, None) => {
                let unit = Unit { channel, payload: payload.to_vec(), ..Unit::default() };
                let size = unit.method().route_mut().is_none().then_some(0);
                (unit, size)
            }
            (Kind::Header, Some((unit, None))) => {
                let header = ContentHeader::parse(payload).expect("the core sent a malformed content header");
                (Unit { properties: header.properties.to_vec(), ..unit }, Some(header.body_size))
            }
            (Kind::Body, Some((mut unit, Some(size)))) if (unit.body.len() + payload.len()) as u64 <= size => {
                unit.body.extend_from_slice(payload);
                (unit, Some(size))
            }
            _ => panic!("the core sent an unexpected {kind:?} frame on channel {channel}"),
        };
        if size == Some(unit.body.len() as u64) {
            return Some(unit);
        }
        self.unfinished.insert(channel, (unit, size));
        None
    }
}

//! What has happened lately, for `amqplug events`. The field names are part of `--json` output.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::frame::Table;
use crate::policy::{ClientInfo, Reply};

/// In bytes, for each name and for the reason.
const LONGEST_NAME: usize = 255;
const LONGEST_REASON: usize = 1024;
/// Fewer are kept of events that are larger than this on average.
const EVENT_BYTES: usize = 512;
const INDEX_BYTES: usize = 128;

macro_rules! kinds {
    ($($case:ident $name:literal),* $(,)?) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Kind { #[default] $($case),* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$case),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$case => $name),* }
            }
        }
    };
}

kinds! {
    Close "close", Disconnect "disconnect", ChannelClose "channel-close", Cancel "cancel", Reap "reap", Loss "loss",
    Recovery "recovery", Alarm "alarm", Plugin "plugin", Reload "reload", Move "move", Process "process",
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    /// Rises with each event of this process.
    pub id: u64,
    /// Of the process in which it happened, whose client numbers it has.
    pub pid: u32,
    pub unix_ms: u64,
    pub kind: Kind,
    pub client: Option<u64>,
    pub address: Option<Box<str>>,
    pub user: Option<Box<str>>,
    pub vhost: Option<Box<str>>,
    /// The `connection_name` client property.
    pub name: Option<Box<str>>,
    pub channel: Option<u16>,
    pub queue: Option<Box<str>>,
    pub upstream: Option<Box<str>>,
    pub plugin: Option<Box<str>>,
    pub code: Option<u16>,
    pub reason: Box<str>,
}

fn clip(text: &str, most: usize) -> Box<str> {
    text[..text.floor_char_boundary(most)].into()
}

fn name(bytes: &[u8]) -> Option<Box<str>> {
    (!bytes.is_empty()).then(|| clip(&String::from_utf8_lossy(bytes), LONGEST_NAME))
}

impl Event {
    pub fn new(kind: Kind, reason: &str) -> Self {
        Self { kind, reason: clip(reason, LONGEST_REASON), ..Self::default() }
    }

    pub(crate) fn replying(kind: Kind, reply: &Reply) -> Self {
        Self { code: Some(reply.code), ..Self::new(kind, &reply.text) }
    }

    pub(crate) fn of_client(self, client: &ClientInfo) -> Self {
        Self {
            client: Some(client.id),
            address: client.peer.address.map(|address| address.to_string().into()),
            user: name(client.user.as_bytes()),
            vhost: name(client.vhost.as_bytes()),
            name: Table(&client.properties).text("connection_name").and_then(name),
            ..self
        }
    }

    pub(crate) fn on_channel(self, channel: u16, queue: &[u8]) -> Self {
        Self { channel: Some(channel), queue: name(queue), ..self }
    }

    pub(crate) fn of_user(self, user: &str) -> Self {
        Self { user: name(user.as_bytes()), ..self }
    }

    pub fn host(&self) -> Option<&str> {
        Some(self.address.as_ref()?.rsplit_once(':')?.0.trim_matches(['[', ']']))
    }

    /// The same for each round of something that fails in a loop.
    fn source(&self) -> u64 {
        let who = (self.host(), &self.user, &self.vhost, &self.name, &self.upstream, &self.plugin, self.code);
        BuildHasherDefault::<DefaultHasher>::default().hash_one(who)
    }

    fn weight(&self) -> usize {
        let names = [&self.address, &self.user, &self.vhost, &self.name, &self.queue, &self.upstream, &self.plugin];
        size_of::<Self>()
            + INDEX_BYTES
            + self.reason.len()
            + names.into_iter().flatten().map(|it| it.len()).sum::<usize>()
    }

    pub fn in_vhost(self, vhost: &str) -> Self {
        Self { vhost: name(vhost.as_bytes()), ..self }
    }

    pub fn at_upstream(self, upstream: &str) -> Self {
        Self { upstream: name(upstream.as_bytes()), ..self }
    }

    pub fn of_plugin(self, plugin: &str) -> Self {
        Self { plugin: name(plugin.as_bytes()), ..self }
    }
}

/// Each kind has its own room, so that a client that fails in a loop cannot push out an outage or a reload.
pub struct History(Mutex<Rings>);

/// The events of one kind. Room is made at the cost of the source that has the most.
#[derive(Default)]
struct Ring {
    /// By id.
    events: BTreeMap<u64, Box<Event>>,
    by_source: BTreeMap<u64, VecDeque<u64>>,
    /// Each source's count and oldest id, and the source.
    ranks: BTreeSet<(Reverse<usize>, u64, u64)>,
    bytes: usize,
}

impl Ring {
    fn change(&mut self, source: u64, change: impl FnOnce(&mut VecDeque<u64>)) {
        let mut ids = self.by_source.remove(&source).unwrap_or_default();
        let rank = |ids: &VecDeque<u64>| Some((Reverse(ids.len()), *ids.front()?, source));
        rank(&ids).iter().for_each(|rank| _ = self.ranks.remove(rank));
        change(&mut ids);
        crate::charge::shrink(&mut ids);
        self.ranks.extend(rank(&ids));
        self.by_source.extend((!ids.is_empty()).then_some((source, ids)));
    }

    fn add(&mut self, event: Event) {
        self.change(event.source(), |ids| ids.push_back(event.id));
        self.bytes += event.weight();
        self.events.insert(event.id, Box::new(event));
    }

    /// One stays however large it is.
    fn trim(&mut self, most: usize) {
        while (self.events.len() > most || (self.events.len() > 1 && self.bytes > most * EVENT_BYTES))
            && let Some(&(_, id, source)) = self.ranks.first()
        {
            self.change(source, |ids| _ = ids.pop_front());
            self.bytes -= self.events.remove(&id).map_or(0, |event| event.weight());
        }
    }
}

struct Rings {
    by_kind: [Ring; Kind::ALL.len()],
    most: usize,
    last_id: u64,
}

impl Default for History {
    fn default() -> Self {
        Self(Mutex::new(Rings { by_kind: Default::default(), most: Self::DEFAULT_SIZE, last_id: 0 }))
    }
}

impl History {
    pub const DEFAULT_SIZE: usize = 1000;

    fn lock(&self) -> MutexGuard<'_, Rings> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many of each kind are kept.
    pub fn resize(&self, most: usize) {
        let mut rings = self.lock();
        rings.most = most;
        for ring in &mut rings.by_kind {
            ring.trim(most);
        }
    }

    pub fn record(&self, event: Event, since_1970: Duration) {
        let mut rings = self.lock();
        rings.last_id += 1;
        let (id, most) = (rings.last_id, rings.most);
        let ring = &mut rings.by_kind[event.kind as usize];
        let pid = if event.pid == 0 { std::process::id() } else { event.pid };
        ring.add(Event { id, pid, unix_ms: since_1970.as_millis() as u64, ..event });
        ring.trim(most);
    }

    /// The newest `most` that come after the id `after` and are wanted, the oldest first. Also the last id so far.
    pub fn select(&self, after: u64, most: usize, is_wanted: impl Fn(&Event) -> bool) -> (Vec<Event>, u64) {
        let rings = self.lock();
        let mut found = Vec::new();
        for ring in &rings.by_kind {
            let newer = ring.events.range(after + 1..).rev().map(|(_, event)| &**event);
            found.extend(newer.filter(|event| is_wanted(event)).take(most));
        }
        found.sort_unstable_by_key(|event| (event.unix_ms, event.id));
        (found[found.len().saturating_sub(most)..].iter().copied().cloned().collect(), rings.last_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reasons(history: &History, after: u64, most: usize) -> Vec<String> {
        history.select(after, most, |_| true).0.into_iter().map(|event| event.reason.into()).collect()
    }

    #[test]
    fn a_flood_of_one_kind_leaves_the_others() {
        let history = History::default();
        history.resize(2);
        history.record(Event::new(Kind::Reload, "reloaded"), Duration::ZERO);
        (1..=9).for_each(|at| history.record(Event::new(Kind::Close, &at.to_string()), Duration::from_secs(at)));
        assert_eq!(reasons(&history, 0, usize::MAX), ["reloaded", "8", "9"]);
        assert_eq!(reasons(&history, 0, 2), ["8", "9"]);
        assert_eq!(reasons(&history, 9, usize::MAX), ["9"]);
        history.resize(0);
        history.record(Event::new(Kind::Close, "unkept"), Duration::ZERO);
        assert_eq!(history.select(0, usize::MAX, |_| true), (Vec::new(), 11));
    }

    #[test]
    fn a_client_that_fails_in_a_loop_pushes_out_only_its_own() {
        let history = History::default();
        history.resize(3);
        history.record(Event::new(Kind::Close, "victim").of_user("a"), Duration::ZERO);
        (1..=9).for_each(|at| history.record(Event::new(Kind::Close, &at.to_string()).of_user("b"), Duration::ZERO));
        assert_eq!(reasons(&history, 0, usize::MAX), ["victim", "8", "9"]);
    }

    #[test]
    fn fewer_are_kept_of_large_events() {
        let history = History::default();
        history.resize(100);
        (0..100).for_each(|_| history.record(Event::new(Kind::Close, &"x".repeat(1024)), Duration::ZERO));
        assert_eq!(
            reasons(&history, 0, usize::MAX).len(),
            100 * EVENT_BYTES / (size_of::<Event>() + INDEX_BYTES + 1024)
        );
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let event = Event::new(Kind::Close, &"€".repeat(1000)).in_vhost(&"é".repeat(1000));
        assert_eq!((event.reason.len(), event.vhost.unwrap().len()), (1023, 254));
    }

    #[test]
    fn json_names_a_kind_as_the_filter_does() {
        Kind::ALL.iter().for_each(|kind| assert_eq!(serde_json::to_value(kind).unwrap(), kind.name()));
    }
}

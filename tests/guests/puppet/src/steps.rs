//! What a rule can do: call each import, and misbehave.

use std::cell::Cell;
use std::hint::black_box;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::amqplug::plugin::log::Level;
use crate::amqplug::plugin::metrics::Label;
use crate::amqplug::plugin::types::{self, Field, Reply};
use crate::amqplug::plugin::views::ConsumerQuery;
use crate::amqplug::plugin::{actions, clock, log, metrics, random, store, views};
use crate::messages::{Change, MessageVerdict};
use crate::trace;

/// The client and channel of the event.
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub client: u64,
    pub channel: u16,
}

/// Those that get an answer log it like an event, under their own name.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Log(Level, String),
    Count(String, Vec<Label>, u64),
    Gauge(String, Vec<Label>, f64),
    Clock,
    Random,
    Get(String),
    /// Here and below, a lifetime of 0 is none.
    Set(String, String, u64),
    Delete(String),
    /// An empty expected value is none.
    CompareAndSet(String, String, String),
    Add(String, i64),
    IsShadow,
    FindClient(i64),
    /// Pages through them all, this many at a time.
    ListClients(u32),
    ListConsumers(ConsumerQuery),
    CancelConsumers(ConsumerQuery, Reply),
    ResubscribeConsumers(ConsumerQuery),
    SetPrefetch(u16),
    CloseChannel(Reply),
    CloseClient(Reply),
    /// Gives the message a header of this name, with the count of messages kept in the store.
    Number(String),
    /// Runs the step if the store has this key.
    IfStored(String, Box<Step>),

    /// Keeps busy until this many milliseconds have passed.
    Spin(u64),
    Loop,
    Panic,
    Recurse,
    EatMemory,
    FloodLog,
    FloodMetrics,
    FloodActions,
    FillStore,
    ReturnHugeBody,
    ReturnHugeHeader,
    ReturnNan,
    ReturnBadUtf8,
    ReturnWildPointer,
}

thread_local! {
    static UNSPEAKABLE: Cell<Option<MessageVerdict>> = const { Cell::new(None) };
}

/// A verdict that JSON could not carry.
pub fn take_unspeakable() -> Option<MessageVerdict> {
    UNSPEAKABLE.take()
}

fn change(edit: impl FnOnce(&mut Change)) {
    let mut change = Change {
        exchange: None,
        routing_key: None,
        properties: None,
        set_headers: Vec::new(),
        remove_headers: Vec::new(),
        body: None,
    };
    edit(&mut change);
    UNSPEAKABLE.set(Some(MessageVerdict::Change(change)));
}

fn set_header(name: &str, value: types::Value) {
    change(|change| change.set_headers.push(Field { name: name.into(), value }));
}

fn consumers(mut query: ConsumerQuery) -> Vec<views::Consumer> {
    let pages = std::iter::from_fn(|| {
        let page = views::list_consumers(query);
        assert!(page.len() <= query.limit as usize);
        query.after = page.last()?.id;
        Some(page)
    });
    pages.flatten().collect()
}

/// Keeps nothing in linear memory, so it is the host's stack that runs out.
#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if depth == u64::MAX { 0 } else { recurse(depth + 1).rotate_left(1) ^ depth }
}

impl Step {
    pub fn run(&self, target: Target) {
        let Target { client, channel } = target;
        let answer = |name, value: Value| drop(trace(name, &value));
        match self {
            Self::Log(level, text) => log::write(*level, text),
            Self::Count(name, labels, by) => metrics::count(name, labels, *by),
            Self::Gauge(name, labels, value) => metrics::gauge(name, labels, *value),
            Self::Clock => answer("clock", json!([clock::monotonic_micros(), clock::unix_millis()])),
            Self::Random => answer("random", json!(random::next())),
            Self::Get(key) => answer("get", json!(store::get(key).map(|bytes| String::from_utf8(bytes).unwrap()))),
            Self::Set(key, value, lifetime) => {
                answer("set", json!(store::set(key, value.as_bytes(), Some(*lifetime).filter(|&millis| millis > 0))));
            }
            Self::Delete(key) => store::delete(key),
            Self::CompareAndSet(key, expected, value) => {
                let expected = Some(expected.as_bytes()).filter(|bytes| !bytes.is_empty());
                answer("compare_and_set", json!(store::compare_and_set(key, expected, value.as_bytes(), None)));
            }
            Self::Add(key, amount) => answer("add", json!(store::add(key, *amount, None))),
            Self::IsShadow => answer("is_shadow", json!(views::is_shadow())),
            Self::FindClient(offset) => {
                answer("find_client", json!(views::find_client(client.wrapping_add_signed(*offset)).map(|it| it.user)));
            }
            Self::ListClients(limit) => {
                let mut after = 0;
                let pages = std::iter::from_fn(|| {
                    let page: Vec<_> = views::list_clients(after, *limit).iter().map(|client| client.id).collect();
                    after = *page.last()?;
                    assert!(views::find_client(after).is_some());
                    Some(page)
                });
                answer("list_clients", json!(pages.collect::<Vec<_>>()));
            }
            Self::ListConsumers(query) => answer("list_consumers", json!(consumers(*query))),
            Self::CancelConsumers(query, reason) => {
                consumers(*query).iter().for_each(|consumer| actions::cancel_consumer(&consumer.handle, reason));
            }
            Self::ResubscribeConsumers(query) => {
                consumers(*query).iter().for_each(|consumer| actions::resubscribe_consumer(&consumer.handle));
            }
            Self::SetPrefetch(prefetch) => actions::set_prefetch(client, channel, *prefetch),
            Self::CloseChannel(reason) => actions::close_channel(client, channel, reason),
            Self::CloseClient(reason) => actions::close_client(client, reason),
            Self::Number(header) => set_header(header, types::Value::Integer(store::add("number", 1, None).unwrap())),
            Self::IfStored(key, step) => {
                if store::get(key).is_some() {
                    step.run(target);
                }
            }

            Self::Spin(millis) => {
                let end = clock::monotonic_micros() + millis * 1000;
                while clock::monotonic_micros() < end {}
            }
            Self::Loop => while black_box(true) {},
            Self::Panic => panic!("told to"),
            Self::Recurse => answer("recurse", json!(recurse(client))),
            Self::EatMemory => loop {
                black_box(Vec::<u8>::with_capacity(8 << 20).leak());
            },
            Self::FloodLog => {
                let line = format!("flood\n\x1b[2J{}", "x".repeat(10_000));
                (0..2000).for_each(|_| log::write(Level::Error, &line));
            }
            Self::FloodMetrics => {
                for n in 0..5000 {
                    metrics::count("flood_total", &[Label { name: "n".into(), value: format!("{n}\"\n") }], 1);
                }
            }
            Self::FloodActions => (0..1025).for_each(|_| actions::set_prefetch(client, channel, 1)),
            Self::FillStore => {
                let stored = (0..).take_while(|n| store::set(&format!("fill-{n}"), &[0; 4096], None).is_ok()).count();
                answer("fill_store", json!(stored));
            }
            Self::ReturnHugeBody => change(|change| change.body = Some(vec![0; 17 << 20])),
            Self::ReturnHugeHeader => set_header("huge", types::Value::Bytes(vec![0; 200_000])),
            Self::ReturnNan => set_header("nan", types::Value::Real(f64::NAN)),
            // These two are undefined behaviour on purpose: the host must not trust a guest's memory.
            Self::ReturnBadUtf8 => {
                change(|change| change.routing_key = Some(unsafe { String::from_utf8_unchecked(vec![0xff]) }));
            }
            Self::ReturnWildPointer => {
                change(|change| {
                    change.body = Some(unsafe { Vec::from_raw_parts(0xf000_0000_usize as *mut u8, 64, 64) })
                });
            }
        }
    }
}

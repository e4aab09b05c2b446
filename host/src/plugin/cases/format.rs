//! The file of cases.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use amqplug_core::policy::{ChannelMode, ClientInfo, ConsumerStatus, Peer};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use toml::Table;

use super::wire;
use crate::config::units::Span;

pub struct Cases {
    pub config: Option<Table>,
    pub cases: Vec<Case>,
}

pub struct Case {
    pub name: String,
    pub(super) client: Arc<ClientInfo>,
    pub(super) channel: u16,
    pub(super) mode: ChannelMode,
    pub(super) after: Option<Span>,
    pub(super) event: Event,
    /// For its calls, in order.
    pub(super) results: Vec<Scripted>,
    /// What becomes of its message, if the plugin marks that.
    pub(super) then: Option<Ending>,
    pub(super) expect: Table,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    config: Option<Table>,
    #[serde(default)]
    client: Client,
    #[serde(default)]
    case: Vec<toml::Spanned<CaseTable>>,
}

/// Defines a case's table, which has a key for each kind of event, and the enum of those kinds.
macro_rules! events {
    ($($key:ident $case:ident $details:ty),*) => {
        #[expect(dead_code, reason = "some events have no details")]
        pub enum Event { $($case(Box<$details>)),* }

        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct CaseTable {
            name: Option<String>,
            #[serde(default)]
            client: Client,
            channel: Option<u16>,
            #[serde(default)]
            mode: ChannelMode,
            after: Option<Span>,
            expect: toml::Value,
            #[serde(default)]
            results: Vec<Scripted>,
            then: Option<Ending>,
            $($key: Option<Box<$details>>,)*
        }

        impl CaseTable {
            fn take_event(&mut self) -> Result<Event> {
                let mut given = [$(self.$key.take().map(Event::$case)),*].into_iter().flatten();
                match (given.next(), given.next()) {
                    (Some(event), None) => Ok(event),
                    _ => bail!("a case needs exactly one of: {}", [$(stringify!($key)),*].join(", ")),
                }
            }
        }
    };
}

events! {
    login Login Login, gone Gone Nothing, method Method Method, publish Publish Message, delivery Delivery Message,
    close Close Close, cancel Cancel Cancel, lost Lost Lost, dial_failed DialFailed DialFailed,
    restored Restored Restored, terms Terms Nothing, setback Setback Setback, tick Tick Tick
}

impl Cases {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let file: File = toml::from_str(text)?;
        ensure!(!file.case.is_empty(), "it has no [[case]]");
        let cases = file.case.into_iter().map(|table| {
            let line = text.bytes().take(table.span().start).filter(|&byte| byte == b'\n').count() + 1;
            Case::new(table.into_inner(), &file.client, line).with_context(|| format!("the case at line {line}"))
        });
        Ok(Self { cases: cases.collect::<Result<_>>()?, config: file.config })
    }
}

impl Case {
    fn new(mut table: CaseTable, usual: &Client, line: usize) -> Result<Self> {
        Ok(Self {
            event: table.take_event()?,
            name: table.name.unwrap_or_else(|| format!("line {line}")),
            client: table.client.or(usual).build(1)?,
            channel: table.channel.unwrap_or(1),
            mode: table.mode,
            after: table.after,
            results: table.results,
            then: table.then,
            expect: match table.expect {
                verdict @ toml::Value::String(_) => Table::from_iter([("verdict".into(), verdict)]),
                toml::Value::Table(table) if !table.is_empty() => table,
                _ => bail!("expect must be a verdict's name, or a table with something in it"),
            },
        })
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Client {
    id: Option<u64>,
    user: Option<String>,
    vhost: Option<String>,
    address: Option<String>,
    port: Option<u16>,
    tls: Option<bool>,
    properties: Option<Table>,
}

impl Client {
    fn or(self, usual: &Self) -> Self {
        let usual = usual.clone();
        Self {
            id: self.id.or(usual.id),
            user: self.user.or(usual.user),
            vhost: self.vhost.or(usual.vhost),
            address: self.address.or(usual.address),
            port: self.port.or(usual.port),
            tls: self.tls.or(usual.tls),
            properties: self.properties.or(usual.properties),
        }
    }

    pub fn build(&self, default_id: u64) -> Result<Arc<ClientInfo>> {
        let address = match self.address.as_deref().unwrap_or("127.0.0.1") {
            "unix" => None,
            text => Some(text.parse::<IpAddr>().with_context(|| format!("{text:?} is not an IP address or \"unix\""))?),
        };
        let address = address.map(|ip| SocketAddr::new(ip, self.port.unwrap_or(50000)));
        Ok(Arc::new(ClientInfo {
            id: self.id.unwrap_or(default_id),
            peer: Peer { address, tls: self.tls.unwrap_or(false) },
            user: self.user.as_deref().unwrap_or("guest").into(),
            vhost: self.vhost.as_deref().unwrap_or("/").into(),
            properties: wire::table(self.properties.as_ref().unwrap_or(&Table::new()))?.table().0.into(),
            ..ClientInfo::default()
        }))
    }
}

/// Defines tables in which every key may be left out, and no other key may appear.
macro_rules! tables {
    ($($name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name { $(pub $field: $kind),* }
    )*};
}

tables! {
    Nothing {}
    Login { password: String }
    Response { status: Option<u16>, headers: std::collections::BTreeMap<String, String>, body: String }
    Refusal { code: Option<u16>, text: String }
    Declared { queue: String, messages: u32, consumers: u32 }
    Message {
        exchange: String, routing_key: String, body: Option<toml::Value>, size: Option<u32>, properties: Properties,
        headers: Option<Table>, queue: String, consumer_tag: Option<String>, redelivered: bool, no_ack: bool,
        delivery_tag: Option<u64>,
    }
    Properties {
        content_type: Option<String>, content_encoding: Option<String>, delivery_mode: Option<u8>, priority: Option<u8>,
        correlation_id: Option<String>, reply_to: Option<String>, expiration: Option<String>,
        message_id: Option<String>, timestamp: Option<u64>, kind: Option<String>, r#type: Option<String>,
        user_id: Option<String>, app_id: Option<String>,
    }
    Method {
        name: String, direction: Direction, channel_prefetch: u16, raw: Option<Vec<u8>>,
        exchange: String, kind: String, queue: String, destination: String, source: String, routing_key: String,
        tag: String, passive: bool, durable: bool, auto_delete: bool, internal: bool, exclusive: bool, no_ack: bool,
        global: bool, prefetch: u16, arguments: Table, if_unused: bool, if_empty: bool, mandatory: bool,
        consumer_tag: String, delivery_tag: u64, redelivered: bool, multiple: bool, requeue: bool,
        messages: u32, consumers: u32, code: u16, text: String,
    }
    Close { origin: Origin, state: State, code: Option<u16>, text: String }
    Cancel { tag: String, queue: String }
    Lost { upstream: Option<String>, cause: Cause, code: Option<u16>, text: String, clients: Option<Vec<Exposure>> }
    Exposure {
        client: Option<u64>, unconfirmed: u64, awaiting_confirm: u64, unacked: u64, consumers: u32, transactions: u32,
        held: bool,
    }
    DialFailed {
        upstream: Option<String>, candidates: Vec<String>, cause: Cause, code: Option<u16>, text: String,
        attempt: Option<u32>, held: Option<u32>, user: Option<String>, vhost: Option<String>,
    }
    Restored { pause: Option<Span>, consumers: u32, consumers_lost: u32 }
    Setback {
        kind: SetbackKind, planned: bool, holdings: Vec<Holding>, uncopied_confirmed: u64, uncopied_unconfirmed: u64,
        untracked_deliveries: u64, unrepeatable: u64, unrecorded_topology: bool, request_age: Option<Span>,
        waited: Option<Span>, idle_for: Option<Span>, item: Item, name: String, code: Option<u16>, text: String,
    }
    Holding { queue: String, deliveries: u64, exclusive: bool, auto_delete: bool, single_active_consumer: bool }
    Tick { clients: Vec<Client>, consumers: Vec<Consumer> }
    Consumer {
        client: Option<u64>, channel: Option<u16>, tag: String, queue: String, state: Option<ConsumerStatus>,
        prefetch: u16, no_ack: bool, unacked: u64, settled: u64, stalled_for: Option<Span>, stream: bool,
        auto_delete: bool, exclusive: bool, transactional: bool, cancel_notify: Option<bool>, not_reading: bool,
        consuming: Option<bool>, timeout: Option<Span>, expires: bool,
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scripted {
    Done,
    Empty,
    Nacked,
    Returned,
    Busy,
    #[serde(alias = "timed_out")]
    TimedOut,
    Refused(Refusal),
    Unreachable(String),
    Declared(Declared),
    Fetched(Box<Message>),
    Response(Response),
}

/// Defines enums whose first case is the default. Others are spelt as in the WIT, or with `_`.
macro_rules! choices {
    ($($name:ident { $first:ident $($first_alias:literal)? $(, $case:ident $($alias:literal)?)* })*) => {$(
        #[derive(Clone, Copy, Default, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum $name {
            #[default]
            $(#[serde(alias = $first_alias)])?
            $first,
            $($(#[serde(alias = $alias)])? $case,)*
        }
    )*};
}

choices! {
    Direction { ToBroker "to_broker", ToClient "to_client" }
    Origin { Client, Broker, ClientGone "client_gone", Plugin }
    State { Open, Closing, Closed, NeverOpened "never_opened" }
    Cause { Dropped, Closed, Silent, Drained }
    SetbackKind { LinkLost "link_lost", DeliveriesGone "deliveries_gone", Refused }
    Item { Queue, Exchange, Binding, Consumer }
    Ending { Lost, Confirmed, Nacked, Returned, Sent, Ack, Requeue, Discard }
}

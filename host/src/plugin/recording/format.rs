//! The file: a header and then one event on each line, in JSON. `docs/plugins/recording.md` describes it.
//!
//! Users keep these files, so a version can only gain optional fields. A fixture holds version 1 to that.

use std::time::Duration;

use amqplug_core::frame::{Masked, Method, MethodId, Properties, Table};
use amqplug_core::policy::{self, *};
use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::plugin::convert::text;
use crate::plugin::encoded::Encoded;

/// The most that `limits.table_depth` can be.
const TABLE_DEPTH: u32 = 1000;
/// The most that RabbitMQ can be set to take.
const LARGEST_MESSAGE: u64 = 512 << 20;

#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The format's version.
    pub amqplug_recording: u32,
    /// In milliseconds since 1970.
    pub started: u64,
    pub bodies: bool,
}

impl Header {
    pub const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub struct Line {
    /// In microseconds since the start.
    pub at: u64,
    /// An earlier `client` line says who this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<u64>,
    pub event: Event,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// No event, but the details of the line's client.
    Client {
        user: String,
        vhost: String,
        peer: Peer,
        properties: Encoded,
    },
    /// No event: this many were left out here.
    Gap(u64),
    /// No event, but what ticks see from here on.
    Views(Views),
    Login,
    Gone,
    Method {
        channel: u16,
        direction: Direction,
        prefetch: u16,
        payload: Encoded,
    },
    Message(Box<Message>),
    Close {
        channel: u16,
        origin: CloseOrigin,
        state: ChannelState,
        reply: Reply,
        stray: bool,
    },
    Cancel {
        channel: u16,
        tag: String,
        queue: String,
    },
    Lost {
        upstream: String,
        user: String,
        vhost: String,
        cause: Cause,
        clients: Vec<Exposure>,
    },
    DialFailed(Box<Dial>),
    Restored {
        pause: Duration,
        consumers: u32,
        consumers_lost: u32,
    },
    Terms,
    Setback(Box<Setback>),
}

/// One worker's clients and consumers.
#[derive(Serialize, Deserialize)]
pub struct Views {
    pub worker: usize,
    pub clients: Vec<u64>,
    pub consumers: Vec<ConsumerView>,
}

#[derive(Serialize, Deserialize)]
pub struct Message {
    pub channel: u16,
    #[serde(default)]
    pub mode: ChannelMode,
    pub exchange: String,
    pub routing_key: String,
    pub properties: Encoded,
    pub size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body: Option<Encoded>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delivery: Option<Delivery>,
}

#[derive(Serialize, Deserialize)]
pub struct Delivery {
    pub queue: String,
    pub consumer_tag: Option<String>,
    pub delivery_tag: u64,
    pub redelivered: bool,
    pub no_ack: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Dial {
    pub upstream: String,
    pub candidates: Vec<String>,
    pub user: Option<String>,
    pub vhost: Option<String>,
    pub cause: Cause,
    pub attempt: u32,
    pub held: u32,
}

impl Event {
    pub fn client(client: &ClientInfo) -> Self {
        let (user, vhost) = (client.user.to_string(), client.vhost.to_string());
        Self::Client { user, vhost, peer: client.peer, properties: Encoded(client.properties.to_vec()) }
    }

    pub(in crate::plugin) fn method(event: &MethodEvent) -> Self {
        let MethodEvent { channel, direction, prefetch, payload, .. } = *event;
        Self::Method { channel, direction, prefetch, payload: Encoded(payload.into()) }
    }

    pub(super) fn message(event: &MessageEvent, with_body: bool) -> Self {
        let delivery =
            event.delivery.map(|policy::Delivery { queue, consumer_tag, delivery_tag, redelivered, no_ack }| {
                let consumer_tag = consumer_tag.map(|tag| text(tag).into());
                Delivery { queue: text(queue).into(), consumer_tag, delivery_tag, redelivered, no_ack }
            });
        Self::Message(Box::new(Message {
            channel: event.channel,
            mode: event.mode,
            exchange: text(event.exchange).into(),
            routing_key: text(event.routing_key).into(),
            properties: Encoded(event.properties.into()),
            size: event.size,
            body: with_body.then(|| Encoded(event.body.to_vec())),
            delivery,
        }))
    }

    pub(in crate::plugin) fn close(event: &CloseEvent, stray: bool) -> Self {
        Self::Close {
            channel: event.channel,
            origin: event.origin,
            state: event.state,
            reply: event.reply.clone(),
            stray,
        }
    }

    pub(in crate::plugin) fn cancel(event: &CancelEvent) -> Self {
        Self::Cancel { channel: event.channel, tag: text(event.tag).into(), queue: text(event.queue).into() }
    }

    pub(in crate::plugin) fn lost(Loss { upstream, user, vhost, cause, clients }: &Loss) -> Self {
        let [upstream, user, vhost] = [upstream, user, vhost].map(|name| name.to_string());
        Self::Lost { upstream, user, vhost, cause: (*cause).clone(), clients: clients.to_vec() }
    }

    pub(in crate::plugin) fn dial_failed(failure: &DialFailure) -> Self {
        Self::DialFailed(Box::new(Dial {
            upstream: failure.upstream.into(),
            candidates: failure.candidates.iter().map(|name| name.to_string()).collect(),
            user: failure.user.map(String::from),
            vhost: failure.vhost.map(String::from),
            cause: failure.cause.clone(),
            attempt: failure.attempt,
            held: failure.held,
        }))
    }

    pub fn mask_secrets(&mut self) {
        match self {
            Self::Client { properties: Encoded(bytes), .. } => *bytes = Masked::table(bytes),
            Self::Method { payload: Encoded(bytes), .. } => *bytes = Masked::method(bytes),
            Self::Message(message) => message.properties.0 = Masked::properties(&message.properties.0),
            _ => {}
        }
    }

    /// About how much memory it takes.
    pub(super) fn weight(&self) -> usize {
        const FIXED: usize = 512;
        FIXED
            + match self {
                Self::Method { payload, .. } => payload.0.len(),
                Self::Message(message) => {
                    message.properties.0.len() + message.body.as_ref().map_or(0, |body| body.0.len())
                }
                Self::Views(views) => (views.clients.len() + views.consumers.len()) * FIXED,
                Self::Lost { clients, .. } => size_of_val(&clients[..]),
                Self::Setback(setback) => match &**setback {
                    Setback::LinkLost(Stake { holdings, .. }) | Setback::DeliveriesGone { holdings, .. } => {
                        holdings.len() * FIXED
                    }
                    Setback::Refused { .. } => 0,
                },
                _ => 0,
            }
    }

    /// What the core makes sure of before it offers an event.
    pub(super) fn check(&self) -> Result<()> {
        let wire = match self {
            Self::Client { properties, .. } => Table(&properties.0).check(TABLE_DEPTH),
            Self::Method { payload, .. } => Method::parse_checked(&payload.0, TABLE_DEPTH).map(drop),
            Self::Message(message) => {
                ensure!(message.size <= LARGEST_MESSAGE, "no message is that large");
                let length = message.body.as_ref().map_or(message.size, |body| body.0.len() as u64);
                ensure!(length == message.size, "its body is not of its size");
                Properties::check(&message.properties.0, TABLE_DEPTH).map(drop)
            }
            _ => Ok(()),
        };
        wire.map_err(|fault| anyhow!("its AMQP is malformed: {fault}"))
    }

    /// The event's name as in the metrics, and what it is about.
    pub fn describe(&self) -> (&'static str, String) {
        match self {
            Self::Client { .. } | Self::Gap(_) => ("", String::new()),
            Self::Views(_) => ("tick", String::new()),
            Self::Login => ("login", String::new()),
            Self::Gone => ("gone", String::new()),
            Self::Method { payload, .. } => ("method", MethodId::of(&payload.0).to_string()),
            Self::Message(message) => match &message.delivery {
                Some(delivery) => ("delivery", format!("from {:?}", delivery.queue)),
                None => ("publish", format!("to {:?} with key {:?}", message.exchange, message.routing_key)),
            },
            Self::Close { channel, .. } => ("close", format!("of channel {channel}")),
            Self::Cancel { queue, .. } => ("cancel", format!("on queue {queue:?}")),
            Self::Lost { upstream, .. } => ("lost", format!("at {upstream}")),
            Self::DialFailed(dial) => ("dial_failed", format!("at {}", dial.upstream)),
            Self::Restored { .. } => ("restored", String::new()),
            Self::Terms => ("terms", String::new()),
            Self::Setback(_) => ("setback", String::new()),
        }
    }
}

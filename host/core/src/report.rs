//! What a worker tells an operator about itself. The field names are part of `--json` output.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::policy::ConsumerStatus;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientReport {
    pub id: u64,
    pub address: String,
    pub user: String,
    pub vhost: String,
    /// The `connection_name` client property.
    pub name: Option<String>,
    pub product: Option<String>,
    /// `handshake`, `open`, `blocked`, `recovering` or `closing`.
    pub state: String,
    pub tls: bool,
    pub age_seconds: u64,
    pub channels: usize,
    pub consumers: usize,
    pub private_link: Option<u64>,
    pub published: u64,
    pub delivered: u64,
    pub buffered_bytes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LinkReport {
    pub id: u64,
    pub upstream: String,
    pub user: String,
    pub vhost: String,
    /// `idle`, `shared`, `consumers`, `private` or `retiring`.
    pub role: String,
    /// `dialling`, `open`, `blocked` or `closing`.
    pub state: String,
    /// The proxy's end of the socket, by which the broker names the connection.
    pub local_address: Option<String>,
    pub age_seconds: u64,
    pub buffered_bytes: usize,
    pub channels: Vec<LaneReport>,
}

/// A broker-side channel. One that is being closed may have no client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaneReport {
    pub number: u16,
    pub client: Option<u64>,
    pub client_name: Option<String>,
    pub client_channel: Option<u16>,
    /// Why it needs a private link.
    pub pin: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerReport {
    pub client: u64,
    pub channel: u16,
    pub tag: String,
    pub queue: String,
    pub state: ConsumerStatus,
    pub prefetch: u16,
    pub no_ack: bool,
    pub unacked: u64,
    pub settled: u64,
    pub stalled_seconds: u64,
}

/// The consumers of one queue under one login.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct QueueReport {
    pub consumers: u64,
    pub unacked: u64,
    /// The longest that any of them has had deliveries and settled none, and that one's client.
    pub stalled_seconds: u64,
    pub stalled_client: Option<u64>,
}

impl QueueReport {
    pub fn add(&mut self, other: Self) {
        self.consumers += other.consumers;
        self.unacked += other.unacked;
        if (other.stalled_client.is_some(), other.stalled_seconds)
            > (self.stalled_client.is_some(), self.stalled_seconds)
        {
            (self.stalled_client, self.stalled_seconds) = (other.stalled_client, other.stalled_seconds);
        }
    }
}

/// The user and vhost that the broker sees.
pub type FlowKey = (String, String);

/// The clients of one login, and the links that they have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FlowReport {
    pub clients: u64,
    /// By upstream.
    pub shared_links: BTreeMap<String, u64>,
    pub private_links: BTreeMap<String, u64>,
}

/// What waits in the proxy.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WaitReport {
    /// Taken from clients, and not yet sent to a broker.
    pub waiting_publishes: u64,
    /// Sockets that are not read for want of memory.
    pub memory_waiters: u64,
}

//! What a worker tells an operator about itself. The field names are part of `--json` output.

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

//! `amqplug clients`

use amqplug_core::report::ClientReport;

use super::ControlArgs;
use super::table::{age, optional, size, table};
use crate::admin::control::Request;

const HEADINGS: [&str; 13] = [
    "ID",
    "ADDRESS",
    "USER",
    "VHOST",
    "STATE",
    "AGE",
    "CHANNELS",
    "CONSUMERS",
    "PUBLISHED",
    "DELIVERED",
    "BUFFERED",
    "LINK",
    "NAME",
];

pub fn run(control: &ControlArgs) -> anyhow::Result<()> {
    control.show(Request::Clients, |clients: Vec<ClientReport>| table(HEADINGS, clients.into_iter().map(row)))
}

fn row(client: ClientReport) -> [String; 13] {
    [
        client.id.to_string(),
        client.address,
        client.user,
        client.vhost,
        client.state,
        age(client.age_seconds),
        client.channels.to_string(),
        client.consumers.to_string(),
        client.published.to_string(),
        client.delivered.to_string(),
        size(client.buffered_bytes as u64),
        optional(client.private_link),
        optional(client.name.or(client.product)),
    ]
}

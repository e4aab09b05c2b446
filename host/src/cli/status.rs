//! `amqplug status`

use super::ControlArgs;
use super::table::{age, size, table};
use crate::admin::control::Request;
use crate::admin::status::Status;

pub fn run(control: &ControlArgs) -> anyhow::Result<()> {
    control.show(Request::Status, |status: Status| {
        let facts = [
            ("listening", status.listeners.join(", ")),
            ("http", status.http.join(", ")),
            ("workers", status.workers.to_string()),
            ("clients", format!("{} ({} waiting for a recovery)", status.clients, status.held_clients)),
            ("channels", status.channels.to_string()),
            ("consumers", status.consumers.to_string()),
            ("links", format!("{} ({} blocked)", status.links, status.blocked_links)),
            ("published", format!("{} ({})", status.published, size(status.published_bytes))),
            ("delivered", format!("{} ({})", status.delivered, size(status.delivered_bytes))),
            ("buffered", size(status.buffered_bytes)),
        ];
        let facts = facts.map(|(name, value)| format!("{name:10} {value}\n")).concat();
        format!("{}\n{facts}\n{}", headline(&status), upstreams(&status))
    })
}

pub fn headline(status: &Status) -> String {
    format!("amqplug {}, pid {}, {}, up {}", status.version, status.pid, status.state, age(status.uptime_seconds))
}

pub fn upstreams(status: &Status) -> String {
    let rows = status.upstreams.iter().map(|upstream| {
        let tls = if upstream.tls { "yes" } else { "no" };
        [
            upstream.name.clone(),
            upstream.groups.join(","),
            tls.into(),
            upstream.state.clone(),
            upstream.links.to_string(),
        ]
    });
    table(["UPSTREAM", "GROUP", "TLS", "STATE", "LINKS"], rows)
}

//! `amqplug status`

use super::ControlArgs;
use super::table::{age, size, table};
use crate::admin::control::Request;
use crate::admin::status::Status;
use crate::logging::escape;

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
        let line = |(name, value): (&str, String)| format!("{name:10} {}\n", escape(&value));
        let facts: String = facts.into_iter().chain(waits(&status)).chain(changes(&status)).map(line).collect();
        format!("{}\n{facts}\n{}", headline(&status), upstreams(&status))
    })
}

fn waits(status: &Status) -> Vec<(&'static str, String)> {
    // A proxy of the first release does not say.
    if status.memory_limit_bytes == 0 {
        return Vec::new();
    }
    let known = |count: Option<u64>| count.map_or("?".into(), |count| count.to_string());
    let (used, limit) = (size(status.memory_bytes), size(status.memory_limit_bytes));
    vec![
        ("memory", format!("{used} of {limit} ({} sockets waiting for it)", known(status.memory_waiters))),
        (
            "waiting",
            format!("{} publishes ({} dropped so far)", known(status.waiting_publishes), status.dropped_publishes),
        ),
    ]
}

/// Cutovers, and processes that this one is replacing.
pub fn changes(status: &Status) -> impl Iterator<Item = (&'static str, String)> {
    let cutovers = status.cutovers.iter().map(|it| {
        let unsaved = if it.configured { "" } else { " (no route says so yet)" };
        ("cutover", format!("vhost {:?} to {}{unsaved}, {}", it.vhost, it.to, it.progress()))
    });
    let old = status.old_processes.iter().map(|it| {
        let Status { clients, consumers, links, .. } = it.status;
        let (about, socket) = (headline(&it.status), it.control_socket.display());
        (
            "replacing",
            format!("{about}: {clients} clients, {consumers} consumers, {links} links, control socket {socket}"),
        )
    });
    let replaced = ("binary", "it has changed on disk, and this process still runs the old one".into());
    cutovers.chain(old).chain(status.binary_replaced.then_some(replaced))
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

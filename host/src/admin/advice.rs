//! What `amqplug check` says of settings that are valid and unwise.

use bytesize::ByteSize;

use super::plugins::PluginAdmin;
use crate::config::{Config, memory_for_buffers};

pub fn warnings(config: &Config, plugins: &PluginAdmin) -> Vec<String> {
    let mut found = plugins.warnings();
    for url in config.groups.iter().flat_map(|group| &group.upstreams).filter(|url| !url.tls && !url.is_loopback()) {
        found.push(format!("passwords and messages go to {} unencrypted; use amqps://", url.name()));
    }
    for listen in config.listeners.iter().filter(|listen| listen.address.is_public()) {
        let address = &listen.address;
        if listen.tls.is_none() {
            found.push(format!(
                "clients on other machines send their passwords to {address} unencrypted; set listen.tls"
            ));
        }
        if listen.trusted_proxies.iter().any(|network| network.prefix_len() == 0) {
            found.push(format!("anyone can claim any address at {address}; narrow listen.proxy_protocol"));
        }
        if config.auth.allow_remote_guest {
            found.push(format!("guest can log in from other machines at {address}; turn off auth.allow_remote_guest"));
        }
    }
    if let Some(room) = memory_for_buffers().filter(|&room| config.limits.buffer_total as u64 > room) {
        found.push(format!(
            "limits.buffer_total is {}, but this container or machine leaves {} for buffers, so the proxy can be killed \
             for its memory; lower the setting or remove it",
            ByteSize(config.limits.buffer_total as u64),
            ByteSize(room)
        ));
    }
    let http = &config.http;
    let others = [
        (
            !config.auth.admit_in_outage.is_zero() && !plugins.can_recover(),
            "auth.admit_in_outage has no effect without the reconnect plugin".into(),
        ),
        (config.pool.heartbeat == 0, "with pool.heartbeat = 0, a broker that falls silent is never noticed".into()),
        (plugins.enforces("chaos"), "the chaos plugin breaks traffic on purpose; keep it out of production".into()),
        (
            config.traffic_metrics && http.is_public(),
            format!("anyone who can reach {http} can read the names of users, exchanges and queues in /metrics"),
        ),
        (
            http.is_public() && config.console.as_ref().is_some_and(|console| console.token.is_some()),
            format!("the console's token goes to {http} unencrypted; put a TLS proxy in front, or use an SSH tunnel"),
        ),
    ];
    found.extend(others.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text));
    found
}

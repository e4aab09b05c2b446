//! `amqplug links`

use amqplug_core::report::LinkReport;

use super::ControlArgs;
use super::table::{age, optional, size, table};
use crate::admin::control::Request;

pub fn run(control: &ControlArgs) -> anyhow::Result<()> {
    control.show(Request::Links, |links: Vec<LinkReport>| format!("{}\n{}", connections(&links), channels(&links)))
}

fn connections(links: &[LinkReport]) -> String {
    let rows = links.iter().map(|link| {
        [
            link.id.to_string(),
            optional(link.local_address.as_ref()),
            link.upstream.clone(),
            link.user.clone(),
            link.vhost.clone(),
            link.role.clone(),
            link.state.clone(),
            age(link.age_seconds),
            link.channels.len().to_string(),
            size(link.buffered_bytes as u64),
        ]
    });
    table(["LINK", "FROM", "UPSTREAM", "USER", "VHOST", "ROLE", "STATE", "AGE", "CHANNELS", "BUFFERED"], rows)
}

fn channels(links: &[LinkReport]) -> String {
    let rows = links.iter().flat_map(|link| {
        link.channels.iter().map(|channel| {
            [
                link.id.to_string(),
                channel.number.to_string(),
                optional(channel.client),
                optional(channel.client_channel),
                optional(channel.pin.as_ref()),
                optional(channel.client_name.as_ref()),
            ]
        })
    });
    table(["LINK", "CHANNEL", "CLIENT", "ITS-CHANNEL", "PINNED-BY", "NAME"], rows)
}

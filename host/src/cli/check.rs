//! `amqplug check`

use anyhow::Result;

use super::table::print;
use crate::admin;
use crate::config::{Config, Flags};

#[derive(clap::Args)]
#[command(override_usage = "amqplug check [OPTIONS] [FILE] [URL]...")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { mut flags }: Args) -> Result<()> {
    if flags.config.is_none() && flags.upstream.first().is_some_and(|word| !word.contains(['@', ':'])) {
        flags.config = Some(flags.upstream.remove(0).into());
    }
    let config = Config::load(&flags)?;
    admin::check(&config)?;
    let subject = config.file.as_ref().map_or("the configuration".into(), |file| file.display().to_string());
    let mut text = format!("{subject} is ok\n");
    for listen in &config.listeners {
        text += &format!("listen    {}{}\n", listen.address, if listen.tls.is_some() { " (TLS)" } else { "" });
    }
    text += &format!("http      {}\n", config.http);
    for group in &config.groups {
        for url in &group.upstreams {
            text += &format!("upstream  {}{} in {}\n", url.name(), if url.tls { " (TLS)" } else { "" }, group.name);
        }
    }
    for route in &config.routes {
        text += &format!("route     {:?} to {}\n", route.vhost, route.group);
    }
    for plugin in &config.plugins {
        text += &format!("plugin    {}\n", plugin.name);
    }
    print(&text)
}

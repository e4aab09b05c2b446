//! `amqplug check`

use anyhow::{Result, ensure};

use super::table::print;
use crate::admin;
use crate::config::{Config, Flags};
use crate::logging::escape;

#[derive(clap::Args)]
#[command(override_usage = "amqplug check [OPTIONS] [FILE] [URL]...")]
pub struct Args {
    /// Also connect to each upstream, and fail if one does not answer
    #[arg(long)]
    connect: bool,

    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { mut flags, connect }: Args) -> Result<()> {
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
    print(&text)?;
    let probes = if connect { admin::probe_upstreams(&config)? } else { Vec::new() };
    for (name, failure) in &probes {
        print(&format!("connect   {name}: {}\n", escape(failure.as_deref().unwrap_or("a broker answers"))))?;
    }
    let failed = probes.iter().filter(|(_, failure)| failure.is_some()).count();
    ensure!(failed == 0, "{failed} of {} upstreams do not answer", probes.len());
    Ok(())
}

//! `amqplug close`

use amqplug_core::report::ClientReport;
use anyhow::{Result, bail};
use serde_json::Value;

use super::ControlArgs;
use crate::admin::control::Request;

#[derive(clap::Args)]
pub struct Args {
    /// Its number, address or connection name, as `amqplug clients` shows them
    client: String,

    #[command(flatten)]
    control: ControlArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let client = args.client.parse().or_else(|_| look_up(&args.control, &args.client))?;
    args.control.show(Request::Close { client }, |_: Value| format!("closed client {client}\n"))
}

fn look_up(control: &ControlArgs, wanted: &str) -> Result<u64> {
    let mut clients: Vec<ClientReport> = control.fetch(Request::Clients)?;
    clients.retain(|client| client.address == wanted || client.name.as_deref() == Some(wanted));
    match &clients[..] {
        [only] => Ok(only.id),
        [] => bail!("no client is {wanted:?}"),
        several => bail!("{} clients are {wanted:?}; give a number from `amqplug clients`", several.len()),
    }
}

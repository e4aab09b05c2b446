//! `amqplug drain`

use serde_json::Value;

use super::ControlArgs;
use crate::admin::control::Request;

#[derive(clap::Args)]
pub struct Args {
    /// HOST:PORT, as `amqplug status` shows it
    upstream: String,

    /// Put it back into rotation
    #[arg(long)]
    undo: bool,

    #[command(flatten)]
    control: ControlArgs,
}

pub fn run(Args { upstream, undo, control }: Args) -> anyhow::Result<()> {
    control.show(Request::Drain { upstream, undo }, |reply: Value| {
        let name = reply["upstream"].as_str().unwrap_or_default();
        if undo {
            format!("{name} is back in rotation\n")
        } else {
            format!("draining {name}; `amqplug status` shows it as drained once its last link has closed\n")
        }
    })
}

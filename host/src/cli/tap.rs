//! `amqplug tap`

use std::io::Write;

use anyhow::Result;

use super::ControlArgs;
use super::control::decode;
use super::table::{print, word};
use crate::admin::control::Request;
use crate::admin::tap::{Event, Filter};
use crate::logging::{escape, json_text};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,

    /// Stop after this many frames
    #[arg(short = 'n', long)]
    count: Option<u64>,

    #[command(flatten)]
    control: ControlArgs,
}

pub fn run(Args { filter, count, control }: Args) -> Result<()> {
    let (_, mut connection) = control.start(&Request::Tap(filter))?;
    writeln!(std::io::stderr(), "tapping; stop with Ctrl-C")?;
    let mut frames = 0;
    while count.is_none_or(|count| frames < count)
        && let Some(event) = connection.next_reply()?
    {
        frames += u64::from(event.get("dropped").is_none());
        print(&(if control.json { json_text(&event) } else { escape(&render(decode(event)?)).into_owned() } + "\n"))?;
    }
    Ok(())
}

fn render(event: Event) -> String {
    let frame = match event {
        Event::Frame(frame) => frame,
        Event::Gap { dropped } => return format!("... {dropped} frames left out, to keep up with traffic"),
    };
    let arrow = if frame.direction == "to_broker" { "->" } else { "<-" };
    let mut line = format!("{} client={} channel={} {arrow} {}", frame.time, frame.client, frame.channel, frame.method);
    for (name, value) in frame.arguments {
        line += &format!(" {name}={}", word(&value));
    }
    line + &frame.body_size.map(|bytes| format!(" body_size={bytes}")).unwrap_or_default()
}

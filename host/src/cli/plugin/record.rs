//! `amqplug plugin record`

use std::fs::{self, File};
use std::io::{BufRead, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::low_level::pipe;

use crate::admin::control::Request;
use crate::admin::recording::Order;
use crate::cli::ControlArgs;
use crate::cli::table::{print, size};
use crate::config::units::{Size, Span};
use crate::config::values::Percent;
use crate::logging::json_text;
use crate::plugin::Scope;
use crate::plugin::recording::{Event, Line};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, which must not exist
    file: PathBuf,
    /// Also record bodies of up to 4 MiB, as they are
    #[arg(long)]
    bodies: bool,
    /// Only clients of this user, where * matches any text; may be repeated
    #[arg(long = "user", value_name = "USER", default_value = "*")]
    users: Vec<String>,
    /// Only clients of this vhost; may be repeated
    #[arg(long = "vhost", value_name = "VHOST", default_value = "*")]
    vhosts: Vec<String>,
    /// Only this share of the clients
    #[arg(long, default_value = "100")]
    percent: Percent,
    /// Stop after this many events
    #[arg(short = 'n', long)]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long)]
    duration: Option<Span>,
    /// Stop before the file grows past this
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    max_size: Size,
    #[command(flatten)]
    control: ControlArgs,
}

pub fn run(
    Args { file: path, bodies, users, vhosts, percent, count, duration, max_size, control }: Args,
) -> Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    // It holds what applications said to each other.
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path).with_context(cannot_write)?;
    let order = Order {
        scope: Scope { users, vhosts, percent: percent.0 },
        bodies,
        count,
        duration: duration.map(|span| span.0),
    };
    let (header, connection) = control.start(&Request::Record(order)).inspect_err(|_| drop(fs::remove_file(&path)))?;
    // The proxy ends the recording at any byte. A second signal does not wait for that.
    let is_stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, is_stopping.clone())?;
        flag::register(signal, is_stopping.clone())?;
        pipe::register(signal, connection.socket().try_clone()?)?;
    }
    let (mut line, mut lines) = (format!("{header}\n"), connection.into_reader());
    writeln!(std::io::stderr(), "recording; stop with Ctrl-C")?;

    let (mut bytes, mut events, mut dropped) = (0, 0, 0);
    while line.ends_with('\n') && (bytes == 0 || bytes + line.len() as u64 <= max_size.0) {
        file.write_all(line.as_bytes()).with_context(cannot_write)?;
        bytes += line.len() as u64;
        match serde_json::from_str(&line).map(|Line { event, .. }| event) {
            Ok(Event::Gap(count)) => dropped += count,
            Ok(Event::Client { .. } | Event::Views(_)) | Err(_) => {}
            Ok(_) => events += 1,
        }
        line.clear();
        lines.read_line(&mut line)?;
    }
    let is_full = line.ends_with('\n');
    if control.json {
        let report = serde_json::json!({ "events": events, "dropped": dropped, "bytes": bytes, "full": is_full });
        return print(&(json_text(&report) + "\n"));
    }
    let full = if is_full { "; stopped at --max-size" } else { "" };
    let gaps = if dropped > 0 { format!("; {dropped} were left out, to keep up with traffic") } else { String::new() };
    print(&format!("recorded {events} events in {}{gaps}{full}\n", size(bytes)))
}

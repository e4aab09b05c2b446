//! `amqplug top` in a pipe, or with `-n` or `--json`: the totals and the clients that are connected.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::Instant;

use amqplug_core::report::ClientReport;
use anyhow::Result;
use serde::Serialize;

use super::Args;
use crate::admin::control::Request;
use crate::admin::status::Status;
use crate::cli::status;
use crate::cli::table::{optional, print, size, table};
use crate::logging::json_text;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// Where there is no screen to fill.
const CLIENTS_SHOWN: usize = 20;

/// The field names are part of `--json` output.
#[derive(Serialize)]
struct Sample {
    status: Status,
    connects_per_second: u64,
    #[serde(flatten)]
    rates: Rates,
    /// The busiest first.
    clients: Vec<Activity>,
}

#[derive(Serialize)]
struct Activity {
    #[serde(flatten)]
    client: ClientReport,
    #[serde(flatten)]
    rates: Rates,
}

#[derive(Serialize)]
struct Rates {
    published_per_second: u64,
    delivered_per_second: u64,
}

/// The counters as they were at the sample before. Messages are published, then delivered.
struct Counts {
    at: Instant,
    connects: u64,
    messages: [u64; 2],
    by_client: HashMap<u64, [u64; 2]>,
}

pub fn run(args: &Args) -> Result<()> {
    let sample = || anyhow::Ok((args.control.fetch(Request::Status)?, args.control.fetch::<Vec<_>>(Request::Clients)?));
    let (status, clients) = sample()?;
    let mut earlier = Counts::of(&status, &clients);
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        std::thread::sleep(args.interval());
        let (status, clients) = sample()?;
        let now = Counts::of(&status, &clients);
        let sample = std::mem::replace(&mut earlier, now).compare(status, clients);
        print(&if args.control.json { json_text(&serde_json::to_value(sample)?) + "\n" } else { render(&sample) })?;
    }
    Ok(())
}

impl Counts {
    fn of(status: &Status, clients: &[ClientReport]) -> Self {
        Self {
            at: Instant::now(),
            connects: status.clients_accepted,
            messages: [status.published, status.delivered],
            by_client: clients.iter().map(|client| (client.id, [client.published, client.delivered])).collect(),
        }
    }

    fn compare(self, status: Status, clients: Vec<ClientReport>) -> Sample {
        let seconds = self.at.elapsed().as_secs_f64();
        let rate = |now: u64, before: u64| (now.saturating_sub(before) as f64 / seconds).round() as u64;
        let rates = |published, delivered, before: [u64; 2]| Rates {
            published_per_second: rate(published, before[0]),
            delivered_per_second: rate(delivered, before[1]),
        };
        let activity = |client: ClientReport| {
            let before = self.by_client.get(&client.id).copied().unwrap_or_default();
            Activity { rates: rates(client.published, client.delivered, before), client }
        };
        let mut clients: Vec<_> = clients.into_iter().map(activity).collect();
        clients.sort_by_key(|one| Reverse(one.rates.published_per_second + one.rates.delivered_per_second));
        Sample {
            connects_per_second: rate(status.clients_accepted, self.connects),
            rates: rates(status.published, status.delivered, self.messages),
            status,
            clients,
        }
    }
}

fn render(Sample { status, connects_per_second, rates, clients }: &Sample) -> String {
    let summary = format!(
        "{}\n{} clients, {} consumers, {} links, {} buffered\n{}/s connects, {}/s published, {}/s delivered\n\n{}\n",
        status::headline(status),
        status.clients,
        status.consumers,
        status.links,
        size(status.buffered_bytes),
        connects_per_second,
        rates.published_per_second,
        rates.delivered_per_second,
        status::upstreams(status),
    );
    let stdout = std::io::stdout();
    let screen = rustix::termios::tcgetwinsize(&stdout).ok().filter(|screen| screen.ws_row > 0 && screen.ws_col > 0);
    let room =
        screen.map_or(CLIENTS_SHOWN, |screen| usize::from(screen.ws_row).saturating_sub(summary.lines().count() + 2));
    let rows = clients.iter().take(room).map(|Activity { client, rates }| {
        [
            client.id.to_string(),
            client.address.clone(),
            client.user.clone(),
            client.state.clone(),
            rates.published_per_second.to_string(),
            rates.delivered_per_second.to_string(),
            size(client.buffered_bytes as u64),
            optional(client.name.as_ref().or(client.product.as_ref())),
        ]
    });
    let text = summary + &table(["ID", "ADDRESS", "USER", "STATE", "PUB/S", "DELIV/S", "BUFFERED", "NAME"], rows);
    if !stdout.is_terminal() {
        return text + "\n";
    }
    let columns = screen.map_or(usize::MAX, |screen| screen.ws_col.into());
    CLEAR_SCREEN.chars().chain(text.lines().flat_map(|line| line.chars().take(columns).chain(['\n']))).collect()
}

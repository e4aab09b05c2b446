//! `amqplug top`

mod classic;
mod screen;
mod state;
mod views;

use std::io::{IsTerminal, stdin, stdout};
use std::time::Duration;

use anyhow::Result;

use super::ControlArgs;
use super::table::{columns, print};
use crate::admin::control::Request;
use crate::config::units::Span;
use crate::logging::json_text;
use views::{Sample, View};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// Where there is no screen to fill.
const ROWS_SHOWN: usize = 20;

#[derive(Clone, clap::Args)]
pub struct Args {
    /// What to list. On a terminal the keys 1 to 5 change it [default: logins on a terminal, else the clients that are connected]
    #[arg(long)]
    view: Option<View>,

    /// The time between two updates
    #[arg(short, long, default_value = "1s")]
    interval: Span,

    /// Print this many updates and stop
    #[arg(short = 'n', long)]
    count: Option<u64>,

    #[command(flatten)]
    control: ControlArgs,
}

impl Args {
    fn interval(&self) -> Duration {
        self.interval.0.max(SHORTEST_INTERVAL)
    }

    fn sample(&self, with_clients: bool) -> Result<Sample> {
        let overview = self.control.fetch(Request::Overview(self.interval()))?;
        let clients = with_clients.then(|| self.control.fetch(Request::Clients)).transpose()?;
        Ok(Sample { overview, clients })
    }
}

pub fn run(args: &Args) -> Result<()> {
    let is_interactive = args.count.is_none() && !args.control.json && stdout().is_terminal() && stdin().is_terminal();
    match args.view {
        // A proxy of the first release has no overview.
        view if is_interactive && let Ok(first) = args.sample(view == Some(View::Clients)) => screen::run(args, first),
        Some(view) => print_view(args, view),
        None => classic::run(args),
    }
}

fn print_view(args: &Args, view: View) -> Result<()> {
    let mut earlier = args.sample(view == View::Clients)?;
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        std::thread::sleep(args.interval());
        let now = args.sample(view == View::Clients)?;
        let mut sheet = view.sheet(&earlier, &now);
        sheet.sort(None, false);
        print(&match args.control.json {
            true => json_text(&sheet.json()) + "\n",
            false => {
                let headings: Vec<_> = sheet.columns.iter().map(|column| column.heading).collect();
                columns(&headings, sheet.rows.iter().take(ROWS_SHOWN).map(|row| row.texts())) + "\n"
            }
        })?;
        earlier = now;
    }
    Ok(())
}

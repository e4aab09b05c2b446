//! `amqplug plugin replay`

mod tally;

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::check;
use super::options::Options;
use super::test::report;
use crate::admin::plugins::LoadRequest;
use crate::logging::{escape, json_text};
use crate::plugin::cases::{Played, brief};
use crate::plugin::recording::{Event, Header, Line, Player, Reader};
use crate::plugin::{Clock, Pin};
use tally::Tally;

const MOST_SHOWN: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "The status is 1 if the plugin faults or the two versions differ.")]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// What `plugin record` wrote
    recording: PathBuf,
    /// Another version to compare it with, which gets the same options
    #[arg(long, value_name = "FILE", group = "other")]
    against: Option<PathBuf>,
    /// Other settings to compare it with
    #[arg(long, value_name = "SETTINGS")]
    against_config: Option<String>,
    /// The SHA-256 of the other version
    #[arg(long, value_name = "DIGEST", requires = "other")]
    against_sha256: Option<Pin>,
    /// Show each event's outcome and log
    #[arg(long, conflicts_with = "json")]
    verbose: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The field names are part of `--json` output.
#[derive(Default, Serialize)]
struct Report {
    events: u64,
    /// Those that the recording lacks.
    dropped: u64,
    cut_short: bool,
    plugins: Vec<Tally>,
    differences: u64,
    first_differences: Vec<Difference>,
}

#[derive(Serialize)]
struct Difference {
    line: u64,
    event: String,
    outcomes: [Json; 2],
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let file = || args.recording.display().to_string();
    let input = File::open(&args.recording).with_context(|| format!("cannot read {}", file()))?;
    let (mut reader, header) = Reader::open(BufReader::new(input)).with_context(file)?;
    let (mut players, plugins): (Vec<_>, _) =
        args.requests()?.iter().map(|request| start(request, &header)).collect::<Result<_>>()?;

    let mut total = Report { plugins, ..Report::default() };
    while let Some(line) = reader.next_line().with_context(file)? {
        total
            .play(&mut players, &line, reader.number, args.verbose)
            .with_context(|| format!("{}: line {}", file(), reader.number))?;
    }
    total.cut_short = reader.is_cut_short;
    total.plugins.iter_mut().zip(&players).for_each(|(tally, player)| tally.finish(player.missing_bodies));
    report(&if args.json { json_text(&json!(total)) + "\n" } else { total.render() })?;
    Ok(if total.differences == 0 && !total.plugins[0].has_faults() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Args {
    fn requests(&self) -> Result<Vec<LoadRequest>> {
        let config = self.against_config.as_deref();
        let other = match &self.against {
            Some(file) => Some(self.options.request_for(file, self.against_sha256.clone(), config)?),
            None => config.map(|config| self.options.request_with(config)).transpose()?,
        };
        Ok([self.options.request()?].into_iter().chain(other).collect())
    }
}

fn start(request: &LoadRequest, header: &Header) -> Result<(Player, Tally)> {
    let started = SystemTime::UNIX_EPOCH + Duration::from_millis(header.started);
    let (version, slot) = check::start(request.spec(None)?, Clock::manual_from(started))?;
    Ok((Player::new(slot), Tally::new(&version)))
}

impl Report {
    fn play(&mut self, players: &mut [Player], line: &Line, number: u64, verbose: bool) -> Result<()> {
        let ticks: Vec<_> = players.iter_mut().map(|player| player.advance(line.at)).collect();
        self.note(number, ("tick", "tick".into()), &ticks, verbose)?;
        if let Event::Gap(dropped) = line.event {
            self.dropped = self.dropped.saturating_add(dropped);
        }
        let verdicts =
            players.iter_mut().map(|player| player.play(line).map(Vec::from_iter)).collect::<Result<Vec<_>>>()?;
        if !verdicts[0].is_empty() {
            self.events += 1;
            let (name, about) = line.event.describe();
            let client = line.client.map(|id| format!("of client {id}")).unwrap_or_default();
            let parts: Vec<_> = [name, &about, &client].into_iter().filter(|part| !part.is_empty()).collect();
            self.note(number, (name, parts.join(" ")), &verdicts, verbose)?;
        }
        Ok(())
    }

    /// `verdicts` has each plugin's: one for an event, or those of the ticks before it.
    fn note(
        &mut self,
        line: u64,
        (name, event): (&'static str, String),
        verdicts: &[Vec<Played>],
        verbose: bool,
    ) -> Result<()> {
        for (tally, verdicts) in self.plugins.iter_mut().zip(verdicts) {
            verdicts.iter().for_each(|verdict| tally.add(name, line, verdict));
        }
        for verdict in verdicts[0].iter().filter(|verdict| verbose && verdict.took.is_some()) {
            let log = verdict.log.iter().map(|text| format!("     log: {text}"));
            let lines =
                [format!("line {line}, {event}: {}", fields(&verdict.outcome, &Json::Null))].into_iter().chain(log);
            report(&lines.map(|line| format!("{}\n", escape(&line))).collect::<String>())?;
        }
        let [one, other] = verdicts else { return Ok(()) };
        // Versions may tick at different times, so only what their ticks did is compared.
        let outcomes = [one, other].map(|verdicts| match &verdicts[..] {
            [verdict] if name != "tick" => verdict.outcome.clone(),
            ticks => json!({ "ticks": Json::from_iter(ticks.iter().map(|tick| tick.outcome.clone()).filter(|it| *it != json!({ "verdict": "done" }))) }),
        });
        if outcomes[0] != outcomes[1] {
            self.differences += 1;
            if self.first_differences.len() < MOST_SHOWN {
                self.first_differences.push(Difference { line, event, outcomes });
            }
        }
        Ok(())
    }

    fn render(&self) -> String {
        let mut text = format!("{} events", self.events);
        if self.dropped > 0 {
            text += &format!("; the recording lacks {} more", self.dropped);
        }
        text += if self.cut_short { "; its last line is cut short\n" } else { "\n" };
        let labels = if self.plugins.len() == 2 { ["this: ", "other: "] } else { [""; 2] };
        text.extend(self.plugins.iter().zip(labels).map(|(tally, label)| format!("\n{label}{}", tally.render())));
        if self.plugins.len() == 2 {
            let first =
                if self.differences > MOST_SHOWN as u64 { format!("; the first {MOST_SHOWN}") } else { String::new() };
            text += &format!("\ndifferences: {}{first}\n", self.differences);
        }
        for Difference { line, event, outcomes: [one, other] } in &self.first_differences {
            let lines = [
                format!("line {line}, {event}"),
                format!("  this:  {}", fields(one, other)),
                format!("  other: {}", fields(other, one)),
            ];
            text.extend(lines.map(|line| format!("{}\n", escape(&line))));
        }
        text
    }
}

/// The verdict, and what else in `outcome` is not as in `other`.
fn fields(outcome: &Json, other: &Json) -> String {
    let differs = |(key, value): &(&String, &Json)| *key != "verdict" && other[key] != **value;
    let details = outcome
        .as_object()
        .into_iter()
        .flatten()
        .filter(differs)
        .map(|(key, value)| format!("{key} = {}", brief(value)));
    outcome["verdict"].as_str().map(String::from).into_iter().chain(details).collect::<Vec<_>>().join(", ")
}

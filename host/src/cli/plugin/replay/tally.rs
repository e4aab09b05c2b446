//! One plugin's verdicts and cost over a replay. The field names are part of `--json` output.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::cli::table::table;
use crate::logging::escape;
use crate::plugin::Version;
use crate::plugin::cases::Played;

#[derive(Serialize)]
pub struct Tally {
    source: String,
    sha256: String,
    events: BTreeMap<&'static str, Calls>,
    first_fault: Option<Fault>,
    missing_bodies: u64,
    /// Those that it made, by their kind.
    calls: BTreeMap<String, u64>,
}

#[derive(Default, Serialize)]
struct Calls {
    calls: u64,
    verdicts: BTreeMap<String, u64>,
    actions: u64,
    total_micros: f64,
    longest_micros: f64,
}

#[derive(Serialize)]
struct Fault {
    line: u64,
    text: String,
    backtrace: Vec<String>,
}

impl Tally {
    pub fn new(version: &Version) -> Self {
        let (source, sha256) = (version.spec.source.to_string(), version.code.digest.clone());
        Self { source, sha256, events: BTreeMap::new(), first_fault: None, missing_bodies: 0, calls: BTreeMap::new() }
    }

    pub fn add(&mut self, event: &'static str, line: u64, verdict: &Played) {
        let field = |key: &str| verdict.outcome[key].as_str().unwrap_or_default();
        if verdict.took.is_none() && field("verdict") != "skipped" {
            return;
        }
        for call in verdict.outcome["calls"].as_array().into_iter().flatten() {
            *self.calls.entry(call["call"].as_str().unwrap_or_default().into()).or_default() += 1;
        }
        let (calls, micros) =
            (self.events.entry(event).or_default(), verdict.took.unwrap_or_default().as_secs_f64() * 1e6);
        *calls.verdicts.entry(field("verdict").into()).or_default() += 1;
        calls.calls += u64::from(verdict.took.is_some());
        calls.actions += verdict.outcome["actions"].as_array().map_or(0, Vec::len) as u64;
        (calls.total_micros, calls.longest_micros) = (calls.total_micros + micros, calls.longest_micros.max(micros));
        if field("verdict") == "fault" && self.first_fault.is_none() {
            self.first_fault = Some(Fault { line, text: field("text").into(), backtrace: verdict.backtrace.clone() });
        }
    }

    pub fn finish(&mut self, missing_bodies: u64) {
        self.missing_bodies = missing_bodies;
    }

    pub fn has_faults(&self) -> bool {
        self.first_fault.is_some()
    }

    pub fn render(&self) -> String {
        let rows = self.events.iter().map(|(event, calls)| {
            let verdicts = calls.verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}"));
            [
                event.to_string(),
                calls.calls.to_string(),
                format!("{:.1}us", calls.total_micros / calls.calls.max(1) as f64),
                format!("{:.1}us", calls.longest_micros),
                calls.actions.to_string(),
                verdicts.collect::<Vec<_>>().join(", "),
            ]
        });
        let mut notes = Vec::new();
        if let Some(Fault { line, text, backtrace }) = &self.first_fault {
            notes.push(format!("first fault, at line {line}: {text}"));
            notes.extend(backtrace.iter().map(|frame| format!("  at {frame}")));
        }
        if !self.calls.is_empty() {
            let made: Vec<_> = self.calls.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
            let failed = if self.calls.contains_key("http") { "; a replay fails each HTTP request" } else { "" };
            notes.push(format!("its own calls: {}{failed}", made.join(", ")));
        }
        if self.missing_bodies > 0 {
            notes.push(format!(
                "it reads bodies, and was given zeros for {} that were not recorded; see --bodies",
                self.missing_bodies
            ));
        }
        let head = format!("{} ({})\n", escape(&self.source), &self.sha256[..12]);
        let table = table(["EVENT", "CALLS", "MEAN", "LONGEST", "ACTIONS", "VERDICTS"], rows);
        head + &table + &notes.iter().map(|note| format!("{}\n", escape(note))).collect::<String>()
    }
}

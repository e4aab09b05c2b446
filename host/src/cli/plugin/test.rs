//! `amqplug plugin test`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::check;
use super::options::Options;
use crate::cli::is_broken_pipe;
use crate::cli::table::print;
use crate::logging::escape;
use crate::plugin::Clock;
use crate::plugin::cases::{Cases, Runner};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,

    /// The events to play, and what each should lead to
    #[arg(value_name = "CASES.toml")]
    cases: PathBuf,

    /// Show each case's outcome and log, not only those of failures
    #[arg(long)]
    verbose: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let file = args.cases.display();
    let text = std::fs::read_to_string(&args.cases).with_context(|| format!("cannot read {file}"))?;
    let cases = Cases::parse(&text).with_context(|| file.to_string())?;
    let mut request = args.options.request()?;
    request.table.config = request.table.config.or(cases.config);
    let (_, slot) = check::start(request.spec(None)?, Clock::manual())?;

    let (mut runner, mut failures) = (Runner::new(slot), 0);
    for case in &cases.cases {
        let result = runner.run(case).with_context(|| format!("{file}: case {:?}", case.name))?;
        let failed = !result.mismatches.is_empty();
        failures += usize::from(failed);
        let note = result.passed_by.map(|why| format!(" ({why})")).unwrap_or_default();
        let mut lines = vec![format!("{} {}{note}", if failed { "FAIL" } else { "ok  " }, case.name)];
        lines.extend(result.mismatches.iter().map(|mismatch| format!("     {mismatch}")));
        if failed || args.verbose {
            lines.push(format!("     outcome: {}", result.outcome));
            lines.extend(result.backtrace.iter().map(|frame| format!("       at {frame}")));
            lines.extend(result.log.iter().map(|line| format!("     log: {line}")));
        }
        report(&lines.iter().map(|line| format!("{}\n", escape(line))).collect::<String>())?;
    }
    report(&format!("{} passed, {failures} failed\n", cases.cases.len() - failures))?;
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The status has to tell the outcome even if nobody reads on.
pub fn report(text: &str) -> Result<()> {
    print(text).or_else(|error| if is_broken_pipe(&error) { Ok(()) } else { Err(error) })
}

//! `amqplug plugin check`

use anyhow::Result;

use super::options::Options;
use crate::cli::table::print;
use crate::logging::{escape, json_text};
use crate::plugin::{Clock, Loader, PluginSpec, Settings, SharedState, Slot, Version};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (version, slot) = start(args.options.request()?.spec(None)?, Clock::manual())?;
    let (spec, code, subscriptions) = (&version.spec, &version.code, slot.subscribed.describe());
    if args.json {
        let report = serde_json::json!({
            "name": spec.name,
            "source": spec.source.to_string(),
            "sha256": code.digest,
            "exports": code.exports,
            "imports": code.imports,
            "subscriptions": subscriptions,
        });
        return print(&(json_text(&report) + "\n"));
    }
    let ours = code.imports.iter().filter_map(|name| name.strip_prefix("amqplug:plugin/")?.split('@').next());
    let wasi = code.imports.iter().any(|name| name.starts_with("wasi:")).then_some("WASI");
    let imports: Vec<_> = ours.filter(|name| *name != "types").chain(wasi).collect();
    let lines = [
        ("name", spec.name.clone()),
        ("source", spec.source.to_string()),
        ("sha256", code.digest.clone()),
        ("exports", code.exports.join(", ")),
        ("imports", imports.join(", ")),
        ("subscribes", subscriptions.join(", ")),
    ];
    let line = |(label, value): (&str, String)| {
        format!("{label:12}{}\n", if value.is_empty() { "-".into() } else { escape(&value) })
    };
    print(&lines.map(line).concat())
}

/// Loads and configures a plugin as a proxy would. If that fails, shows what it logged meanwhile.
pub fn start(spec: PluginSpec, clock: Clock) -> Result<(std::sync::Arc<Version>, Slot)> {
    let code = Loader::new()?.load(&spec, &[], false)?;
    let shared = SharedState::offline(&spec.name, clock);
    let settings = Settings::of(&spec)?;
    let version = Version::new(spec, settings, code, shared);
    match Slot::start(&version, 0) {
        Ok(slot) => {
            version.accept();
            Ok((version, slot))
        }
        Err(error) => {
            let log: String =
                version.shared.take_log().iter().map(|line| format!("\n  log: {}", escape(line))).collect();
            anyhow::bail!("cannot use {}: {error:#}{log}", version.spec.source)
        }
    }
}

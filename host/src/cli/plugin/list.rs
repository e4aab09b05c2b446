//! `amqplug plugin list`

use anyhow::Result;

use crate::admin::control::Request;
use crate::admin::plugins::{PluginReport, PluginRequest};
use crate::cli::ControlArgs;
use crate::cli::table::{age, size, table};
use crate::logging::escape;

pub fn run(control: &ControlArgs) -> Result<()> {
    // A proxy of an earlier release does not say.
    let unloaded: Vec<String> = control.fetch(Request::Plugin(PluginRequest::ListUnloaded)).unwrap_or_default();
    control.show(Request::Plugin(PluginRequest::List), |chain: Vec<PluginReport>| {
        let headings = ["NAME", "MODE", "ON ERROR", "SHA256", "AGE", "CALLS", "FAULTS", "STORE", "SOURCE"];
        let rows = chain.iter().map(|plugin| {
            [
                plugin.name.clone(),
                plugin.mode.name().into(),
                plugin.on_error.name().into(),
                plugin.short_digest().into(),
                age(plugin.age_seconds),
                plugin.calls.to_string(),
                plugin.faults.to_string(),
                size(plugin.store_bytes),
                plugin.source.clone() + if plugin.watched { " (watched)" } else { "" },
            ]
        });
        let unloaded = unloaded
            .iter()
            .map(|name| format!("{name} is in the configuration but was unloaded; a reload brings it back"));
        let notes = chain.iter().flat_map(notes).chain(unloaded).map(|note| format!("{}\n", escape(&note)));
        table(headings, rows) + &notes.collect::<String>()
    })
}

fn notes(plugin: &PluginReport) -> Vec<String> {
    let name = &plugin.name;
    let difference = if plugin.configured { "differs from" } else { "is not in" };
    let notes = [
        (!plugin.scope.is_empty()).then(|| format!("{name} is for {}", plugin.scope.join(", "))),
        plugin.instead_of.as_ref().map(|other| format!("{name} runs instead of {other}")),
        plugin.pinned.then(|| format!("{name} is pinned")),
        (!plugin.grants.is_empty()).then(|| format!("{name} is granted {}", plugin.grants.join(", "))),
        plugin.by_hand.then(|| format!("{name} was loaded by hand and {difference} the configuration")),
        plugin.last_fault.as_ref().map(|fault| format!("last fault of {name}: {fault}")),
    ];
    notes.into_iter().flatten().chain(plugin.last_backtrace.iter().map(|frame| format!("  at {frame}"))).collect()
}

//! `amqplug plugin list`

use anyhow::Result;

use crate::admin::control::Request;
use crate::admin::plugins::{PluginReport, PluginRequest};
use crate::cli::ControlArgs;
use crate::cli::table::{age, size, table};
use crate::logging::escape;

pub fn run(control: &ControlArgs) -> Result<()> {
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
        let faults = chain.iter().filter_map(|plugin| {
            Some(format!("last fault of {}: {}\n", plugin.name, escape(plugin.last_fault.as_ref()?)))
        });
        table(headings, rows) + &faults.collect::<String>()
    })
}

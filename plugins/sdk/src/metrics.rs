//! Series on `/metrics`, named `amqplug_plugin_<plugin>_<name>`.
//!
//! One name keeps one kind and one set of label names. The number of series is capped, so keep
//! text from clients out of labels.

use crate::bindings::base::amqplug::plugin::metrics::Label;
use crate::host;

/// Adds to a counter.
pub fn count(name: &str, labels: &[(&str, &str)], by: u64) {
    host::metrics::count(name, &owned(labels), by);
}

/// Sets a gauge.
pub fn gauge(name: &str, labels: &[(&str, &str)], value: f64) {
    host::metrics::gauge(name, &owned(labels), value);
}

/// Adds a value to a histogram. `bounds` are the rising upper ends of its buckets, 32 at most.
pub fn observe(name: &str, labels: &[(&str, &str)], bounds: &[f64], value: f64) {
    host::metrics::observe(name, &owned(labels), bounds, value);
}

fn owned(labels: &[(&str, &str)]) -> Vec<Label> {
    labels.iter().map(|&(name, value)| Label { name: name.into(), value: value.into() }).collect()
}

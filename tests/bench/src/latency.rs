//! The time from a publish to its confirm, at a fixed rate, while something else goes on.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::client::{Client, publication};
use crate::loads::{Queues, SMALL, Trial};
use crate::report::percentile;

const INTERVAL: Duration = Duration::from_micros(500);
const FLOOD_STEP: u64 = 200;
const BETWEEN_SWAPS: Duration = Duration::from_millis(100);

/// The 50th, 99th and 99.9th percentile in milliseconds. `disturb` is repeated meanwhile, and runs at least once.
fn measure(trial: &Trial, mut disturb: impl FnMut() -> Result<()> + Send) -> Result<Vec<f64>> {
    let (mut queues, mut client) = (Queues::declare(trial, 1)?, Client::connect(trial.port)?);
    let (message, is_over) = (publication(&queues.names[0], SMALL), AtomicBool::new(false));
    client.select_confirms()?;
    let seconds = thread::scope(|scope| {
        let disturbance = scope.spawn(|| {
            disturb()?;
            while !is_over.load(Relaxed) {
                disturb()?;
            }
            anyhow::Ok(())
        });
        let seconds = client.time_confirms(&message, trial.count, INTERVAL);
        is_over.store(true, Relaxed);
        disturbance.join().expect("a disturbance panicked").and(seconds)
    })?;
    client.close()?;
    queues.await_depth(trial.count)?;
    Ok([500, 990, 999].map(|per_mille| percentile(&seconds, per_mille) * 1e3).into())
}

pub fn alone(trial: &Trial) -> Result<Vec<f64>> {
    measure(trial, || {
        sleep(BETWEEN_SWAPS);
        Ok(())
    })
}

/// Another client of the same login publishes as fast as it can, to a queue of its own.
pub fn beside_flood(trial: &Trial) -> Result<Vec<f64>> {
    let (mut queues, mut flooder, mut sent) = (Queues::declare(trial, 1)?, Client::connect(trial.port)?, 0);
    let message = publication(&queues.names[0], SMALL);
    let figures = measure(trial, || {
        sent += FLOOD_STEP;
        flooder.publish(&message, sent - FLOOD_STEP..sent)
    })?;
    flooder.close()?;
    queues.await_depth(sent)?;
    Ok(figures)
}

/// The plugin is swapped for itself, again and again.
pub fn during_swaps(trial: &Trial, plugin: &str) -> Result<Vec<f64>> {
    let control = trial.control.context("only amqplug has plugins")?;
    measure(trial, || {
        sleep(BETWEEN_SWAPS);
        control.run(&["plugin", "load", plugin])
    })
}

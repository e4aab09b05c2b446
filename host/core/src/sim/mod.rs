//! A seeded simulator: random clients and faults around one or two workers, and a model broker behind them.
//!
//! Any broken promise is a panic. `AMQPLUG_SIM_SEED=7` replays one seed with a trace, and
//! `AMQPLUG_SIM_SEEDS=0..100000` runs another range.

/// Prints a line while a seed is replayed.
macro_rules! trace {
    ($($text:tt)*) => {
        if $crate::sim::TRACING.get() {
            println!($($text)*);
        }
    };
}

mod allocations;
mod app;
mod audit;
mod broker;
mod calls;
mod deferring;
mod faults;
mod growth;
mod held_publishes;
mod impact;
mod incidents;
mod limits;
mod network;
mod oracle;
mod policy;
mod redeliveries;
mod rig;
mod scenario;
mod topology;
mod weights;
mod wire;
mod worker;
mod world;

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, iter, thread};

use crate::testing::CLOSES_TWICE;
use oracle::Coverage;

/// Few enough to run after every edit.
const SEEDS: Range<u64> = 0..200;
/// So many seeds must reach every case in `MUST_BE_SEEN`. `tests/run` asks for them.
const SEEDS_FOR_COVERAGE: usize = 3000;
/// The longest seeds take seconds, so this only ends a loop inside the core.
const STUCK_AFTER: Duration = Duration::from_secs(300);

thread_local! {
    static TRACING: Cell<bool> = const { Cell::new(false) };
}

/// Each seed with what it saw or why it failed. `prepare` runs first on the seed's thread.
fn simulate(seeds: Range<u64>, prepare: fn()) -> impl Iterator<Item = (u64, Result<Coverage, String>)> {
    // Spare buffers belong to a thread, and would make a seed depend on those before it.
    let mut waiting = seeds.map(move |seed| {
        let (sender, coverage) = mpsc::channel();
        let run = thread::spawn(move || {
            prepare();
            sender.send(world::World::new(seed).run()).ok()
        });
        (seed, run, coverage)
    });
    // Seeds differ much in length, so it takes several for each processor to keep them busy.
    let at_once = 4 * thread::available_parallelism().map_or(1, usize::from);
    let mut running: VecDeque<_> = waiting.by_ref().take(at_once).collect();
    iter::from_fn(move || {
        let (seed, run, coverage) = running.pop_front()?;
        let outcome = coverage.recv_timeout(STUCK_AFTER).map_err(|error| {
            assert!(error != RecvTimeoutError::Timeout, "the core never returned; replay with AMQPLUG_SIM_SEED={seed}");
            let cause = run.join().expect_err("a seed that does not panic reports");
            let text = cause.downcast_ref::<String>().map(String::as_str);
            text.or(cause.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
        });
        running.extend(waiting.next());
        Some((seed, outcome))
    })
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var("AMQPLUG_SIM_SEEDS").ok()?;
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    Some(range.expect("AMQPLUG_SIM_SEEDS is a range such as 0..100000"))
}

#[test]
fn the_core_keeps_its_promises() {
    if let Ok(seed) = env::var("AMQPLUG_SIM_SEED") {
        TRACING.set(true);
        world::World::new(seed.parse().expect("AMQPLUG_SIM_SEED is a number")).run();
        return;
    }
    let (mut seen, mut failures) = (Coverage::new(), BTreeMap::<String, (u64, String, usize)>::new());
    let seeds = chosen_seeds().unwrap_or(SEEDS);
    for (seed, outcome) in simulate(seeds.clone(), || ()) {
        match outcome {
            Ok(coverage) => coverage.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count),
            Err(why) => {
                let kind = why.chars().filter(|c| !c.is_ascii_digit()).take(70).collect();
                failures.entry(kind).or_insert((seed, why, 0)).2 += 1;
            }
        }
    }
    let report = failures.values().map(|(seed, why, count)| format!("AMQPLUG_SIM_SEED={seed} ({count} alike): {why}"));
    assert!(failures.is_empty(), "replay with:\n{}", report.collect::<Vec<_>>().join("\n"));
    println!("{seen:?}");
    for what in oracle::MUST_BE_SEEN.iter().filter(|_| seeds.clone().count() >= SEEDS_FOR_COVERAGE) {
        // No fault aims at this one, so only about one seed in 400 reaches it.
        let least = if *what == "told of a refusal" { 5 } else { 10 };
        assert!(seen.get(what).is_some_and(|&count| count >= least), "the seeds hardly reach '{what}'");
    }
}

#[test]
fn a_double_close_is_caught() {
    let mut failures = simulate(0..500, || CLOSES_TWICE.set(true)).filter_map(|(_, outcome)| outcome.err());
    assert!(failures.any(|why| why.contains("illegal at the broker: channel.close")));
}

#[test]
fn a_seed_always_runs_the_same_way() {
    assert!(simulate(0..20, || ()).eq(simulate(0..20, || ())));
}

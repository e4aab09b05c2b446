//! A budget of lines for each place in the code, so that one flood does not drown the rest.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tracing::Event;
use tracing::callsite::Identifier;

use super::line::{AsText, Line};

const BURST: u32 = 50;
const LINE_COST: Duration = Duration::from_millis(200);
/// Whoever turns on debug output wants to see much more of it.
const DEBUG_ALLOWANCE: u32 = 100;
/// Only plugin names can grow the map. Past this size new names share a budget.
const MOST_SOURCES: usize = 4096;

#[derive(Default)]
pub struct Limiter {
    /// All plugins log through the same few places, so their names are part of the key.
    budgets: HashMap<(Identifier, Option<String>), Budget>,
}

struct Budget {
    /// When the lines admitted so far will have been paid for.
    paid_at: Instant,
    /// The last line left out, and how many were.
    suppressed: Option<(Line, u64)>,
}

impl Limiter {
    pub fn admit(&mut self, event: &Event, line: Line, now: Instant) -> Option<Line> {
        let mut key = (event.metadata().callsite(), None);
        event.record(&mut AsText(|name: &str, text: &str| {
            if name == "plugin" {
                key.1 = Some(text.to_owned());
            }
        }));
        if self.budgets.len() >= MOST_SOURCES && !self.budgets.contains_key(&key) {
            key.1 = None;
        }
        let budget = self.budgets.entry(key).or_insert(Budget { paid_at: now, suppressed: None });
        if budget.paid_at.saturating_duration_since(now) >= LINE_COST * BURST {
            let count = budget.suppressed.as_ref().map_or(0, |(_, count)| *count);
            budget.suppressed = Some((line, count + 1));
            return None;
        }
        let cost =
            if *event.metadata().level() >= tracing::Level::DEBUG { LINE_COST / DEBUG_ALLOWANCE } else { LINE_COST };
        budget.paid_at = budget.paid_at.max(now) + cost;
        Some(line)
    }

    pub fn take_suppressed(&mut self) -> Vec<(Line, u64)> {
        self.budgets.values_mut().filter_map(|budget| budget.suppressed.take()).collect()
    }
}

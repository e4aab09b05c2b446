//! The order in which kept channels reach the broker, over all workers.
//!
//! On a direct connection, what was sent before one close-ok arrives before anything that is sent after it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::id::Time;

/// No worker tells the others when a turn ends, so each looks again when its own may be near.
const SHORTEST_TURN: Duration = Duration::from_micros(250);
const LEAST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_secs(1);

/// The numbers that wait in each line.
#[derive(Clone, Default)]
pub struct Turns(Arc<Mutex<BTreeMap<u64, BTreeSet<u64>>>>);

/// A place in a line, which is given up when this is dropped.
pub struct Turn {
    turns: Turns,
    line: u64,
    number: u64,
    /// Who was first when it last looked, and since when.
    first_seen: (u64, Time),
}

impl Turns {
    fn lines(&self) -> MutexGuard<'_, BTreeMap<u64, BTreeSet<u64>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn join(&self, line: u64) -> Turn {
        let mut lines = self.lines();
        let waiting = lines.entry(line).or_default();
        let number = waiting.last().map_or(1, |last| last + 1);
        waiting.insert(number);
        Turn { turns: self.clone(), line, number, first_seen: (0, Time::ZERO) }
    }
}

impl Turn {
    /// When to look again. None if it is first.
    pub fn wait(&mut self, now: Time) -> Option<Time> {
        let first = *self.turns.lines().get(&self.line)?.first().filter(|&&first| first < self.number)?;
        if self.first_seen.0 != first {
            self.first_seen = (first, now);
        }
        let ahead = SHORTEST_TURN.saturating_mul(u32::try_from(self.number - first).unwrap_or(u32::MAX));
        Some(now + ahead.max(((now - self.first_seen.1) / 4).clamp(LEAST_POLL, LONGEST_POLL)).min(10 * LONGEST_POLL))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut lines = self.turns.lines();
        if lines.get_mut(&self.line).is_some_and(|waiting| waiting.remove(&self.number) && waiting.is_empty()) {
            lines.remove(&self.line);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    #[test]
    fn each_waits_for_those_before_it_in_its_own_line() {
        let turns = Turns::default();
        let [mut first, second, mut third, mut other] = [1, 1, 1, 2].map(|line| turns.join(line));
        assert_eq!([first.wait(ms(0)), third.wait(ms(0)), other.wait(ms(0))], [None, Some(ms(1)), None]);
        drop(second);
        assert_eq!(third.wait(ms(400)), Some(ms(500)), "a line that stands still is looked at less often");
        drop(first);
        assert_eq!(third.wait(ms(500)), None);
        drop((third, other));
        assert!(turns.lines().is_empty());
    }
}

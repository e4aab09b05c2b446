//! The sockets of one worker that wait for memory, and those whose turn it is.

use std::collections::BTreeMap;
use std::time::Duration;

use super::budget::{Budget, Reserved};
use super::levels::{Line, Need};
use super::shedding::PROGRESS;

use crate::id::{Endpoint, Time};

/// Those that are woken without a turn take memory only when they are read, so few go at once.
const MOST_WOKEN: usize = 64;
/// A turn that would take longer at its pace ends.
const MOST_REVIEWS: usize = 16;
/// No worker tells the others when it frees memory.
const LEAST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// What it lacks, where that counts, and then when it came.
type Rank = (usize, u64);

struct Waiter {
    endpoint: Endpoint,
    need: Need,
    since: Time,
}

struct Turn {
    /// What may still be read.
    left: usize,
    /// Since the last review, if it has had one.
    read: Option<usize>,
    reserved: Reserved,
}

#[derive(Default)]
pub struct Lines {
    waiting: BTreeMap<Line, BTreeMap<Rank, Waiter>>,
    places: BTreeMap<Endpoint, (Line, Rank)>,
    last_number: u64,
    turns: BTreeMap<Endpoint, Turn>,
    /// When anyone last joined or was served.
    moved_at: Time,
    /// The other workers know of waiters here.
    is_reported: bool,
    next_warning: Time,
}

impl Lines {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.places.is_empty() && self.turns.is_empty() && !self.is_reported
    }

    pub fn waiting(&self) -> usize {
        self.places.len()
    }

    /// How much the socket may read, if it has a turn.
    pub fn turn(&self, endpoint: Endpoint) -> Option<usize> {
        self.turns.get(&endpoint).map(|turn| turn.left)
    }

    /// Its line, and since when it has waited there.
    pub fn place(&self, endpoint: Endpoint) -> Option<(Line, Time)> {
        let (line, number) = self.places.get(&endpoint)?;
        Some((*line, self.waiting[line][number].since))
    }

    pub fn is_anyone_in(&self, line: Line) -> bool {
        self.waiting.contains_key(&line)
    }

    /// True if it is new to the line. One that asks again keeps its place.
    pub fn join(&mut self, endpoint: Endpoint, line: Line, need: Need, now: Time) -> bool {
        if self.place(endpoint).is_some_and(|(joined, _)| joined == line) {
            return false;
        }
        self.leave(endpoint);
        (self.last_number, self.moved_at) = (self.last_number + 1, now);
        let rank = (if line.is_under_way() { need.to_reserve() } else { 0 }, self.last_number);
        self.places.insert(endpoint, (line, rank));
        self.waiting.entry(line).or_default().insert(rank, Waiter { endpoint, need, since: now });
        true
    }

    /// True once a minute at most.
    pub fn is_news(&mut self, now: Time) -> bool {
        let is_due = now >= self.next_warning;
        if is_due {
            self.next_warning = now + Duration::from_secs(60);
        }
        is_due
    }

    /// Gives up its place or its turn.
    pub fn leave(&mut self, endpoint: Endpoint) {
        self.turns.remove(&endpoint);
        if let Some((line, number)) = self.places.remove(&endpoint)
            && self
                .waiting
                .get_mut(&line)
                .is_some_and(|waiting| waiting.remove(&number).is_some() && waiting.is_empty())
        {
            self.waiting.remove(&line);
        }
    }

    /// Returns how much it may read, if there is memory for it.
    pub fn start_turn(
        &mut self,
        endpoint: Endpoint,
        (line, need): (Line, Need),
        since: Time,
        budget: &mut Budget,
    ) -> Option<usize> {
        let reserved = budget.reserve(line, need, since, self.turns.is_empty())?;
        self.leave(endpoint);
        self.turns.insert(endpoint, Turn { left: need.to_read(), read: None, reserved });
        Some(need.to_read())
    }

    /// What has been read has a charge of its own. `need` is what the socket's messages lack after that.
    pub fn note_read(&mut self, endpoint: Endpoint, count: usize, need: Need) {
        let Some(turn) = self.turns.get_mut(&endpoint) else { return };
        turn.left = turn.left.saturating_sub(count).min(need.to_read());
        turn.read = turn.read.map(|read| read + count);
        turn.reserved.set(turn.reserved.bytes().saturating_sub(count).min(need.to_reserve()));
        if turn.left == 0 {
            self.turns.remove(&endpoint);
        }
    }

    /// Returns the sockets that are to be read again.
    pub fn serve(&mut self, budget: &mut Budget, now: Time) -> Vec<Endpoint> {
        let mut served = Vec::new();
        for line in self.waiting.keys().copied().collect::<Vec<_>>() {
            let mut woken = 0;
            while let Some((_, &Waiter { endpoint, need, since })) =
                self.waiting.get(&line).and_then(BTreeMap::first_key_value)
            {
                let needs_turn = match line {
                    Line::Share | Line::Backlog => false,
                    Line::Blocked => budget.needs_turn(need),
                    Line::Turn { .. } => true,
                };
                if needs_turn && self.start_turn(endpoint, (line, need), since, budget).is_some() {
                } else if !needs_turn
                    && woken < MOST_WOKEN
                    && (!budget.is_tight() || budget.levels().serves(line, need, false))
                {
                    self.leave(endpoint);
                    woken += 1;
                } else {
                    break;
                }
                served.push(endpoint);
                self.moved_at = now;
            }
        }
        let first =
            |(&line, waiting): (&Line, &BTreeMap<Rank, Waiter>)| Some((line, waiting.first_key_value()?.1.since));
        if std::mem::replace(&mut self.is_reported, !self.waiting.is_empty()) || self.is_reported {
            budget.report_lines(self.waiting.iter().filter_map(first).collect());
        }
        served
    }

    /// When to serve again, if anyone waits.
    pub fn next_poll(&self, now: Time) -> Time {
        if self.waiting.is_empty() {
            Time::MAX
        } else {
            now + ((now - self.moved_at) / 4).clamp(LEAST_POLL, LONGEST_POLL)
        }
    }

    /// Neither a header alone nor a slow sender may keep memory from others. Whoever loses a turn asks again when more comes.
    pub fn end_idle_turns(&mut self) {
        self.turns
            .retain(|_, turn| turn.read.replace(0).is_none_or(|read| read >= PROGRESS.max(turn.left / MOST_REVIEWS)));
    }

    /// What turns have set aside and not yet used.
    pub fn reserved(&self) -> usize {
        self.turns.values().map(|turn| turn.reserved.bytes()).sum()
    }

    #[cfg(test)]
    pub fn reserved_for_publishes(&self) -> usize {
        self.turns.values().filter(|turn| turn.reserved.is_for_publishes()).map(|turn| turn.reserved.bytes()).sum()
    }

    /// Of those who wait for memory alone: since when the first has, and how much all need.
    pub fn demand(&self) -> (Option<Time>, usize) {
        let waiters =
            || self.waiting.iter().filter(|(line, _)| line.is_for_memory_alone()).flat_map(|(_, all)| all.values());
        (waiters().map(|it| it.since).min(), waiters().map(|it| it.need.to_reserve()).fold(0, usize::saturating_add))
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.places.keys().chain(self.turns.keys()).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::charge::{self, Charge};
    use crate::message::Unfinished;
    use crate::settings::Limits;
    use crate::testing::{id, ms, shared};

    const MIB: usize = 1 << 20;
    const LINE: Line = Line::Turn { of: crate::memory::Use::Login, size: 2, is_under_way: false };

    fn budgets<const N: usize>() -> [Budget; N] {
        let (shared, limits) = (shared(), Limits { buffer_total: 64 * MIB, ..Limits::default() });
        [(); N].map(|()| Budget::new(shared.memory.clone(), &shared.metrics, &limits))
    }

    fn client(number: u64) -> Endpoint {
        Endpoint::Client(id(number))
    }

    fn need(missing: usize) -> Need {
        Need(Unfinished { held: 0, missing })
    }

    #[test]
    fn turns_go_in_order_as_memory_is_freed() {
        let ([mut budget], mut lines) = (budgets(), Lines::default());
        (1..=4).for_each(|number| _ = lines.join(client(number), LINE, need(30 * MIB), ms(0)));
        assert_eq!(lines.serve(&mut budget, ms(1)), [client(1), client(2)]);
        assert!(!lines.join(client(3), LINE, need(30 * MIB), ms(2)), "it keeps its place");
        assert_eq!(lines.serve(&mut budget, ms(2)), []);
        lines.note_read(client(2), 30 * MIB, need(0));
        assert_eq!((lines.turn(client(2)), lines.serve(&mut budget, ms(3))), (None, vec![client(3)]));
    }

    #[test]
    fn a_turn_that_is_hardly_used_ends() {
        let ([mut budget], mut lines) = (budgets(), Lines::default());
        for number in [1, 2] {
            lines.start_turn(client(number), (LINE, need(MIB)), ms(0), &mut budget).unwrap();
        }
        lines.end_idle_turns();
        lines.note_read(client(1), 2 * PROGRESS, need(MIB - 2 * PROGRESS));
        lines.note_read(client(2), MIB / 8, need(MIB - MIB / 8));
        lines.end_idle_turns();
        assert!(lines.turn(client(1)).is_none() && lines.turn(client(2)).is_some());
        lines.end_idle_turns();
        assert_eq!(charge::held().buffers, 0);
    }

    #[test]
    fn a_message_that_was_only_announced_leaves_no_room_on_top() {
        let ([mut budget], mut lines, _held) = (budgets(), Lines::default(), Charge::of(31 * MIB));
        lines.start_turn(client(1), (LINE, need(60 * MIB)), ms(0), &mut budget).unwrap();
        lines.leave(client(1));
        budget.review_largest();
        (2..100).for_each(|number| _ = lines.join(client(number), LINE, need(MIB), ms(0)));
        lines.serve(&mut budget, ms(0));
        assert!(charge::held().buffers < 44 * MIB);
    }

    #[test]
    fn a_worker_does_not_pass_the_waiters_of_another() {
        let ([mut one, mut other], mut lines, full) = (budgets(), Lines::default(), Charge::of(60 * MIB));
        lines.join(client(1), LINE, need(MIB), ms(0));
        assert_eq!(lines.serve(&mut one, ms(0)), []);
        drop(full);
        assert!(other.reserve(LINE, need(MIB), ms(1000), true).is_none());
        assert_eq!(lines.serve(&mut one, ms(1000)), [client(1)]);
        assert!(other.reserve(LINE, need(MIB), ms(1000), true).is_some());
    }
}

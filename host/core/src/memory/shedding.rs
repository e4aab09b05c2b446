//! Whom to close when waiting would not free any memory.

use std::collections::BTreeMap;
use std::time::Duration;

use super::levels::Harmless;
use crate::id::{ClientId, Endpoint, Time};

pub const REVIEW_EVERY: Duration = Duration::from_millis(200);
/// A socket that moves less between two reviews stands still.
pub const PROGRESS: usize = 4096;
/// A client with less state is never the one to go.
const HARMLESS_STATE: usize = 64 * 1024;

/// For how long the sockets that hold memory have stood still. It counts reviews, so that a worker which was itself
/// held up blames nobody.
#[derive(Default)]
pub struct Stalls {
    /// By socket and whether it is the output: its count of bytes when it last moved, and the reviews since.
    before: BTreeMap<(Endpoint, bool), (u32, u32)>,
    now: BTreeMap<(Endpoint, bool), (u32, u32)>,
}

impl Stalls {
    /// Forgets those that the last review did not ask about.
    pub fn start_review(&mut self) {
        self.before = std::mem::take(&mut self.now);
    }

    /// `moved` is a count of bytes, which may wrap.
    pub fn still_for(&mut self, endpoint: Endpoint, is_output: bool, moved: u32) -> Duration {
        let before =
            self.before.get(&(endpoint, is_output)).filter(|it| (moved.wrapping_sub(it.0) as usize) < PROGRESS);
        let (moved, reviews) = before.map_or((moved, 0), |&(moved, reviews)| (moved, reviews + 1));
        self.now.insert((endpoint, is_output), (moved, reviews));
        REVIEW_EVERY * reviews
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// In the middle of a message or a frame.
    Sending,
    /// Which an application also does while it works.
    Reading,
    /// For a turn, with part of a message.
    Waiting,
}

/// A client whose memory does not move.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    pub client: ClientId,
    pub bytes: usize,
    pub stall: Stall,
    pub still_for: Duration,
}

/// What one worker has found, or several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// All buffers that are not on their way out.
    pub stuck: usize,
    /// The part of those that closing clients would free, and the most that one client has.
    pub stalled: usize,
    pub most_stalled: usize,
    /// The part of `stalled` whose senders have stopped.
    pub unfinished: usize,
    pub waiting_since: Option<Time>,
    /// What those who wait need.
    pub demand: usize,
    /// The state of clients that have been closed already, and the most that another has.
    pub leaving_state: usize,
    pub most_state: usize,
}

impl Survey {
    pub fn with(self, other: Self) -> Self {
        Self {
            stuck: self.stuck + other.stuck,
            stalled: self.stalled + other.stalled,
            unfinished: self.unfinished + other.unfinished,
            most_stalled: self.most_stalled.max(other.most_stalled),
            waiting_since: self.waiting_since.into_iter().chain(other.waiting_since).min(),
            demand: self.demand.saturating_add(other.demand),
            leaving_state: self.leaving_state + other.leaving_state,
            most_state: self.most_state.max(other.most_state),
        }
    }
}

/// From `limits.memory_wait`.
#[derive(Clone, Copy, Debug)]
pub struct Patience(pub Duration);

impl Patience {
    /// For how long a holder must have stood still, and others must have waited.
    pub fn with(self, stall: Stall) -> (Duration, Duration) {
        match stall {
            Stall::Sending => (self.0.min(Duration::from_secs(1)), self.0 / 4),
            Stall::Reading => (self.0, self.0),
            Stall::Waiting => (self.0.saturating_mul(3), self.0),
        }
    }
}

/// The largest of this worker's holders, as many as it takes to bring stuck memory down to `harmless`. None if
/// nobody waits, or if that could not be done.
pub fn choose_stalled(
    mut holders: Vec<Holder>,
    [own, others]: [Survey; 2],
    harmless: Harmless,
    patience: Patience,
    now: Time,
) -> Vec<Holder> {
    let all = own.with(others);
    let excess = Some(all.stuck.saturating_sub(harmless.stuck)).filter(|&excess| excess <= all.stalled).unwrap_or(0);
    let Some(since) = all.waiting_since else { return Vec::new() };
    let of_senders = if excess > 0 {
        excess.saturating_add(all.demand)
    } else {
        all.unfinished.saturating_sub(harmless.unfinished).min(all.demand)
    };
    holders.sort_unstable_by_key(|holder| std::cmp::Reverse(holder.bytes));
    let (mut freed, mut spared) = (0, others.most_stalled / 2);
    holders.retain(|holder| {
        let (still_for, waited) = patience.with(holder.stall);
        let is_due = holder.still_for >= still_for && now.saturating_sub(since) >= waited;
        let is_needed = match holder.stall {
            // Those who wait behind it may have stalled too, and each round of them takes time to find.
            Stall::Sending => freed < of_senders,
            // It may have done nothing wrong, so it does not go in place of a larger one whose time is not up.
            Stall::Reading | Stall::Waiting => freed < excess && holder.bytes >= spared,
        };
        match is_due && is_needed {
            true => freed += holder.bytes,
            false => spared = spared.max(holder.bytes / 2),
        }
        is_due && is_needed
    });
    holders
}

/// This worker's clients with the most state, as many as it takes to free `excess`.
pub fn choose_hoarders(
    mut clients: Vec<(usize, ClientId)>,
    [own, others]: [Survey; 2],
    excess: usize,
) -> Vec<(usize, ClientId)> {
    let mut freed = own.with(others).leaving_state;
    clients.retain(|&(bytes, _)| bytes > HARMLESS_STATE.max(others.most_state / 2));
    clients.sort_unstable_by(|a, b| b.cmp(a));
    clients.retain(|&(bytes, _)| {
        freed += bytes;
        freed - bytes < excess
    });
    clients
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, ms};

    /// The sizes of those that are closed after others have waited so long, if 100 bytes are harmless.
    fn closed(holders: &[(usize, Stall, u64)], others: Survey, waited: u64) -> Vec<usize> {
        let holder = |&(bytes, stall, still_for)| Holder { client: id(1), bytes, stall, still_for: ms(still_for) };
        let stalled = holders.iter().map(|it| it.0).sum();
        let own = Survey { stuck: stalled, stalled, waiting_since: Some(ms(0)), ..Survey::default() };
        let chosen = choose_stalled(
            holders.iter().map(holder).collect(),
            [own, others],
            Harmless { stuck: 100, unfinished: 30 },
            Patience(ms(20_000)),
            ms(waited),
        );
        chosen.iter().map(|it| it.bytes).collect()
    }

    #[test]
    fn the_largest_go_first_and_only_as_many_as_it_takes() {
        let readers = [10, 70, 60, 50].map(|bytes| (bytes, Stall::Reading, 30_000));
        assert_eq!(closed(&readers, Survey::default(), 20_000), [70, 60]);
        assert_eq!(closed(&readers, Survey::default(), 19_000), [0; 0]);
        assert_eq!(closed(&readers[..2], Survey::default(), 90_000), [0; 0]);
    }

    #[test]
    fn a_small_reader_does_not_go_in_place_of_a_large_one() {
        let readers = [(10, Stall::Reading, 90_000), (200, Stall::Reading, 5000)];
        assert_eq!(closed(&readers, Survey::default(), 30_000), [0; 0]);
        let elsewhere = Survey { stuck: 200, stalled: 200, most_stalled: 200, ..Survey::default() };
        assert_eq!(closed(&readers[..1], elsewhere, 30_000), [0; 0]);
    }

    #[test]
    fn nobody_goes_for_memory_that_closing_would_not_free() {
        let backlog = Survey { stuck: 150, ..Survey::default() };
        assert_eq!(closed(&[(40, Stall::Sending, 90_000)], backlog, 90_000), [0; 0]);
    }

    #[test]
    fn a_sender_that_has_stopped_goes_sooner_than_a_reader() {
        let holders = [(90, Stall::Reading, 5000), (30, Stall::Sending, 1000), (30, Stall::Sending, 400)];
        assert_eq!(closed(&holders, Survey::default(), 5000), [30]);
    }

    #[test]
    fn a_trickle_is_no_progress() {
        let (mut stalls, client) = (Stalls::default(), Endpoint::Client(id(1)));
        let still_for = [u32::MAX, 0, 1, 5000].map(|moved| {
            stalls.start_review();
            stalls.still_for(client, false, moved)
        });
        assert_eq!(still_for, [0, 200, 400, 0].map(ms));
    }

    #[test]
    fn state_is_taken_from_those_with_most_and_counts_as_freed_once_they_are_closed() {
        let clients: Vec<_> = [1000, 900_000, 500_000, 700_000].map(|bytes| (bytes, id(1))).into();
        let chosen = |leaving_state, excess| {
            let surveys = [Survey { leaving_state, ..Survey::default() }, Survey::default()];
            choose_hoarders(clients.clone(), surveys, excess).iter().map(|it| it.0).collect::<Vec<_>>()
        };
        assert_eq!((chosen(0, 1_000_000), chosen(1_000_000, 1_000_000)), (vec![900_000, 700_000], vec![]));
        assert_eq!(chosen(0, usize::MAX).len(), 3);
    }
}

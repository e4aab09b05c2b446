//! One worker's view of what all workers hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus::IntGauge;

use super::levels::{Levels, Line, Need, Pressure};
use super::shedding::Survey;
use super::totals::{Totals, WorkerReport};
use crate::buffer;
use crate::charge::{self, Charge, Held, ToBrokerCount};
use crate::id::Time;
use crate::metrics::Metrics;
use crate::settings::Limits;

/// Smaller changes are not worth a write to shared memory.
const UNREPORTED_BYTES: usize = 64 * 1024;
/// How far a worker's line may get ahead of another's. Strict order would have them wait for each other's polls.
const LEAD: Duration = Duration::from_millis(50);

/// Memory that is set aside for a turn.
pub(super) struct Reserved {
    charge: Charge,
    to_broker: Option<ToBrokerCount>,
}

impl Reserved {
    pub fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    pub fn set(&mut self, bytes: usize) {
        self.charge.set(bytes);
        self.to_broker.iter_mut().for_each(|count| count.set(bytes));
    }

    #[cfg(test)]
    pub fn is_for_publishes(&self) -> bool {
        self.to_broker.is_some()
    }
}

pub struct Budget {
    totals: Arc<Totals>,
    worker: usize,
    limits: Limits,
    /// Of buffers, of all that is counted, of the limit, of clients and of links.
    gauges: [IntGauge; 5],
    /// This worker's part of the totals.
    reported: Held,
    /// As of the last `refresh`.
    pressure: Pressure,
    longest_read: usize,
    /// The least state since the limit last changed.
    inherited_state: usize,
}

impl Budget {
    pub fn new(totals: Arc<Totals>, metrics: &Metrics, limits: &Limits) -> Self {
        let mut workers = totals.workers();
        workers.push(WorkerReport::default());
        let worker = workers.len() - 1;
        drop(workers);
        let Metrics { buffered_bytes, memory_bytes, memory_limit_bytes, clients, links, .. } = metrics;
        let gauges = [buffered_bytes, memory_bytes, memory_limit_bytes, clients, links].map(IntGauge::clone);
        let mut budget = Self {
            totals,
            worker,
            limits: limits.clone(),
            gauges,
            reported: Held::default(),
            pressure: Pressure::Ample,
            longest_read: 0,
            inherited_state: 0,
        };
        budget.set_limits(limits);
        budget
    }

    pub fn set_limits(&mut self, limits: &Limits) {
        if limits.buffer_total != self.limits.buffer_total {
            self.inherited_state = self.levels().state();
        }
        self.limits = limits.clone();
        self.gauges[2].set(limits.buffer_total as i64);
    }

    /// Over all workers, with what this one has not reported yet.
    #[inline]
    pub fn levels(&self) -> Levels {
        let (all, own, reported) = (self.totals.held(), charge::held(), self.reported);
        let held = Held {
            buffers: (all.buffers + own.buffers).saturating_sub(reported.buffers),
            state: (all.state + own.state).saturating_sub(reported.state),
            to_broker: (all.to_broker + own.to_broker).saturating_sub(reported.to_broker),
        };
        Levels::new(held, self.totals.largest.load(Relaxed), &self.limits)
    }

    /// Before each read, and at the end of a turn.
    #[inline]
    pub fn refresh(&mut self) {
        let (own, reported) = (charge::held(), self.reported);
        if own.buffers.abs_diff(reported.buffers) + own.state.abs_diff(reported.state) > UNREPORTED_BYTES {
            self.report();
        }
        let levels = self.levels();
        (self.pressure, self.longest_read) = (levels.pressure(), levels.longest_read());
        if self.pressure < Pressure::Tight && self.totals.largest.load(Relaxed) > 0 {
            let _granting = self.totals.workers();
            if self.levels().pressure() < Pressure::Tight {
                self.totals.largest.store(0, Relaxed);
            }
        }
    }

    /// A message comes on top of the room only for as long as it is there. A header's word must not keep that open.
    pub fn review_largest(&self) {
        let _granting = self.totals.workers();
        self.totals.largest.fetch_min(self.levels().excess_buffers(), Relaxed);
    }

    pub fn report(&mut self) {
        let (after, before) = (charge::held(), std::mem::replace(&mut self.reported, charge::held()));
        self.totals.replace(before, after);
        self.gauges[0].add(after.buffers as i64 - before.buffers as i64);
        self.gauges[1].add((after.buffers + after.state) as i64 - (before.buffers + before.state) as i64);
    }

    /// The totals must come to rest at the truth, and spare buffers must be freed.
    #[inline]
    pub fn needs_housekeeping(&self) -> bool {
        self.reported != Held::default() || charge::held() != Held::default() || buffer::has_surplus()
    }

    pub fn keep_house(&mut self) {
        buffer::limit_spares(Levels::for_spares(&self.limits) / self.totals.workers().len());
        buffer::trim();
        self.inherited_state = self.inherited_state.min(self.levels().state());
        self.report();
    }

    #[inline]
    pub fn pressure(&self) -> Pressure {
        self.pressure
    }

    #[inline]
    pub fn is_tight(&self) -> bool {
        self.pressure >= Pressure::Tight
    }

    #[inline]
    pub fn longest_read(&self) -> usize {
        self.longest_read
    }

    /// For more than a share.
    pub fn needs_turn(&self, need: Need) -> bool {
        self.is_tight() || (self.pressure == Pressure::Moderate && need.is_large())
    }

    fn sockets(&self) -> usize {
        (self.gauges[3].get() + self.gauges[4].get()).unsigned_abs() as usize
    }

    /// A channel that `has` few copies goes on keeping them, so that another's flood does not cost it its recovery.
    #[inline]
    pub fn has_room_for_copy(&self, bytes: usize, has: usize) -> bool {
        let levels = self.levels();
        levels.has_room_for_copy(bytes, || has + bytes <= levels.share(self.sockets()))
    }

    pub fn excess_state(&self) -> usize {
        self.levels().excess_state(self.inherited_state)
    }

    /// Whether memory is short or not.
    pub fn even_share(&self) -> usize {
        self.levels().share(self.sockets())
    }

    /// What a socket may be read for, or have waiting, without a turn.
    #[inline]
    pub fn share(&self) -> usize {
        if self.is_tight() { self.even_share() } else { usize::MAX }
    }

    /// The same for deliveries, which are held back sooner.
    #[inline]
    pub fn delivery_window(&self) -> usize {
        if self.pressure == Pressure::Ample { usize::MAX } else { self.levels().delivery_window(self.sockets()) }
    }

    /// Sets memory aside for a socket that is first in this worker's line, and has waited `since`.
    pub(super) fn reserve(&mut self, line: Line, need: Need, since: Time, is_alone: bool) -> Option<Reserved> {
        let totals = self.totals.clone();
        let workers = totals.workers();
        let is_behind = |(worker, other): (usize, &WorkerReport)| {
            worker != self.worker && other.first.get(&line).is_some_and(|&first| first + LEAD < since)
        };
        if (!line.is_under_way() && workers.iter().enumerate().any(is_behind))
            || !self.levels().serves(line, need, is_alone)
        {
            return None;
        }
        if line != Line::Blocked {
            totals.largest.fetch_max(need.in_all(), Relaxed);
        }
        let mut reserved =
            Reserved { charge: Charge::default(), to_broker: line.is_for_publishes().then(ToBrokerCount::default) };
        reserved.set(need.to_reserve());
        self.report();
        Some(reserved)
    }

    pub(super) fn report_lines(&self, first: BTreeMap<Line, Time>) {
        self.totals.workers()[self.worker].first = first;
    }

    /// Returns the sum of the other workers' surveys.
    pub fn exchange_survey(&self, own: Survey) -> Survey {
        let mut workers = self.totals.workers();
        workers[self.worker].survey = Survey::default();
        let others = workers.iter().fold(Survey::default(), |sum, worker| sum.with(worker.survey));
        workers[self.worker].survey = own;
        others
    }
}

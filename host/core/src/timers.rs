//! One wake-up for each thing that waits. Whatever is woken checks all of its own deadlines.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::id::{Task, Time};

/// Times are kept as microseconds, which halves the size of an entry.
#[derive(Default)]
pub struct Timers {
    order: BTreeSet<(u64, Task)>,
    due: HashMap<Task, u64>,
}

impl Timers {
    /// Keeps an earlier wake-up. `Time::MAX` is never.
    pub fn arm(&mut self, task: Task, at: Time) {
        let Ok(at) = u64::try_from(at.as_nanos().div_ceil(1000)) else { return };
        if self.due.get(&task).is_none_or(|&armed| at < armed) {
            self.cancel(task);
            self.due.insert(task, at);
            self.order.insert((at, task));
        }
    }

    pub fn cancel(&mut self, task: Task) {
        if let Some(at) = self.due.remove(&task) {
            self.order.remove(&(at, task));
        }
    }

    pub fn shrink(&mut self) {
        self.due.shrink_to(4 * self.due.len());
    }

    pub fn is_armed(&self, task: Task) -> bool {
        self.due.contains_key(&task)
    }

    #[cfg(test)]
    pub fn tasks(&self) -> impl Iterator<Item = Task> {
        self.order.iter().map(|&(_, task)| task)
    }

    pub fn next(&self) -> Option<Time> {
        self.order.first().map(|&(at, _)| Time::from_micros(at))
    }

    pub fn pop_due(&mut self, now: Time) -> Option<Task> {
        let &(_, task) = self.order.first().filter(|&&(at, _)| Time::from_micros(at) <= now)?;
        self.cancel(task);
        Some(task)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, ms};

    #[test]
    fn a_task_has_one_timer_and_that_is_the_earliest() {
        let (mut timers, task) = (Timers::default(), Task::Client(id(1)));
        [ms(9), ms(5), ms(7), Time::MAX].into_iter().for_each(|at| timers.arm(task, at));
        assert_eq!([4, 5, 99].map(|now| timers.pop_due(ms(now))), [None, Some(task), None]);
    }
}

//! What a cutover's driver shares with those who ask about it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use tokio::sync::Mutex;

use super::report::{Report, Stage};

pub struct Progress {
    pub report: RefCell<Report>,
    pub now: Cell<bool>,
    pub force: Cell<bool>,
    /// Those that an operator has named, until the driver takes them.
    queues: RefCell<BTreeSet<String>>,
    /// Held while messages are on their way over, when the driver must not be stopped.
    pub carrying: Mutex<()>,
}

impl Progress {
    pub fn new(report: Report) -> Self {
        let (now, force) = (Cell::new(report.now), Cell::new(report.force));
        Self { report: RefCell::new(report), now, force, queues: RefCell::default(), carrying: Mutex::new(()) }
    }

    pub fn add_queues(&self, names: Vec<String>) {
        self.queues.borrow_mut().extend(names);
        let report = self.report.borrow().clone();
        self.show(report);
    }

    pub fn take_queues(&self) -> BTreeSet<String> {
        self.queues.take()
    }

    pub fn show(&self, mut report: Report) {
        if report.stage == Stage::Done && !self.queues.borrow().is_empty() {
            report.stage = Stage::Finishing;
        }
        self.report.replace(report);
    }
}

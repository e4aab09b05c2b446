//! What an operator asks of a cutover, and is told. The field names of a report are part of `--json` output.

use std::collections::BTreeSet;

use amqplug_core::cutover::{Sides, Steering};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub vhost: String,
    /// None to undo the last cutover.
    pub to: Option<String>,
    pub dry_run: bool,
    /// Do not wait for consumers to empty the old queues.
    pub now: bool,
    /// Go on in spite of problems.
    pub force: bool,
    /// To look at besides those that clients name.
    pub queues: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// By a dry run. Nothing has been changed.
    Planned,
    /// The consumers are on the old group.
    Emptying,
    /// Every client belongs on the new group, and the old one still has messages.
    Finishing,
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub name: String,
    /// On the old group.
    pub messages: u64,
    pub consumers: u64,
    /// Why its messages stay there.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub vhost: String,
    pub from: String,
    pub to: String,
    pub stage: Stage,
    /// Clients have temporary queues, so publishers move with the consumers and not ahead of them.
    pub together: bool,
    pub publishers: Sides,
    pub consumers: Sides,
    /// Exchanges, queues and bindings that were declared on the new group, or would be.
    pub declared: u64,
    pub queues: Vec<Queue>,
    /// Those whose logins were tried on the new group.
    pub users: BTreeSet<String>,
    /// Deliveries from the old group that await their acks.
    pub unacked: u64,
    /// Messages that the proxy itself has taken from the old group to the new.
    pub carried: u64,
    pub waiting_for: Option<String>,
    pub warnings: Vec<String>,
    pub problems: Vec<String>,
    /// What may have cost messages since it began.
    pub failures: Vec<String>,
    /// The flags that it was given.
    pub undo: bool,
    pub now: bool,
    pub force: bool,
    /// The configuration routes the vhost to the new group, so that a restart would not undo the cutover.
    pub configured: bool,
    /// For a process that takes over.
    pub steering: Steering,
}

impl Report {
    pub fn messages(&self) -> u64 {
        self.queues.iter().map(|queue| queue.messages).sum()
    }

    /// A complaint for each of these names that it does not have.
    pub fn missing_queues(&self, names: &[String]) -> Vec<String> {
        let missing = names.iter().filter(|name| self.queues.iter().all(|queue| queue.name != **name));
        missing.map(|name| format!("{} has no queue {name:?} that the proxy can read", self.from)).collect()
    }

    /// One line.
    pub fn progress(&self) -> String {
        let stage = match self.stage {
            Stage::Planned => "planned",
            Stage::Emptying => "emptying",
            Stage::Finishing => "finishing",
            Stage::Done => "done",
        };
        let moved = |sides: Sides| format!("{} of {}", sides.new, sides.old + sides.new);
        let waiting = self.waiting_for.as_ref().map(|what| format!("; waiting for {what}")).unwrap_or_default();
        format!(
            "{stage}: {} publishers and {} consumers on {}; {} ready and {} unacked on {}{waiting}",
            moved(self.publishers),
            moved(self.consumers),
            self.to,
            self.messages(),
            self.unacked,
            self.from,
        )
    }
}

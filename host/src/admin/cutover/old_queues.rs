//! What the queues of the old group still hold.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::calls::{Calls, Failure, LoginId, Side};
use super::carry::Carrier;
use super::inventory::{Inventory, Name, text};
use super::report::Queue;

/// By then the old group has requeued whatever the failed attempt had taken.
const RETRY_CARRYING_AFTER: Duration = Duration::from_secs(30);
/// From one queue, before the others have their turn and the report is renewed.
const CARRIED_AT_ONCE: u64 = 2048;

pub struct OldQueues {
    counts: BTreeMap<Name, Queue>,
    /// Queues whose messages could not be carried, and when that was.
    stuck: BTreeMap<Name, (Instant, String)>,
}

impl OldQueues {
    pub fn new(known: &[Queue]) -> Self {
        let counts = known.iter().map(|queue| (queue.name.clone().into(), queue.clone())).collect();
        Self { counts, stuck: BTreeMap::new() }
    }

    pub fn report(&self) -> Vec<Queue> {
        let with_problem = |(name, queue): (&Name, &Queue)| {
            let stuck = self.stuck.get(name).filter(|_| queue.messages > 0).map(|(_, why)| why.clone());
            Queue { problem: stuck.or(queue.problem.clone()), ..queue.clone() }
        };
        self.counts.iter().map(with_problem).collect()
    }

    /// Returns the sum of their messages.
    pub async fn count(
        &mut self,
        queues: Vec<(Name, LoginId)>,
        inventory: &mut Inventory,
        calls: &mut Calls,
    ) -> Result<u64, Failure> {
        let mut sum = 0;
        for (name, login) in queues {
            let ((messages, consumers), problem) = match calls.count(login, Side::Old, &name).await {
                Err(failure) if failure.is_out_of_reach() => {
                    inventory.forget_queue(&name);
                    self.counts.remove(&name);
                    continue;
                }
                Err(failure) if failure.is_forbidden() => ((0, 0), Some(format!("it cannot be counted: {failure}"))),
                counted => (counted?, None),
            };
            sum += messages;
            self.counts.insert(name.clone(), Queue { name: text(&name), messages, consumers, problem });
        }
        Ok(sum)
    }

    /// Carries some of a queue's messages over if it has no consumer. Returns how many, and what is left to wait for.
    pub async fn carry(&mut self, name: &Name, login: LoginId, calls: &mut Calls) -> (u64, Option<String>) {
        let Some(queue) = self.counts.get(name) else { return (0, None) };
        let waiting = Some("the proxy to carry the remaining messages over".into());
        if self.stuck.get(name).is_some_and(|(since, _)| since.elapsed() < RETRY_CARRYING_AFTER) {
            return (0, waiting.filter(|_| queue.messages == 0));
        }
        self.stuck.remove(name);
        if queue.messages == 0 {
            return (0, None);
        }
        if queue.consumers > 0 {
            return (0, Some(format!("the consumers that the queue {:?} has on the old group", queue.name)));
        }
        let was_alike = looks_alike(name, login, calls).await;
        let (carried, failure) = Carrier::run(calls, name, login, queue.messages.min(CARRIED_AT_ONCE)).await;
        let mut problem = failure.map(|why| why.to_string());
        // The plan cannot tell where no login may declare its probe.
        if carried > 0 && was_alike && looks_alike(name, login, calls).await {
            problem = Some("both groups lead to the same cluster".into());
        }
        self.stuck.extend(problem.map(|why| (name.clone(), (Instant::now(), why))));
        (carried, waiting)
    }
}

async fn looks_alike(queue: &[u8], login: LoginId, calls: &mut Calls) -> bool {
    let old = calls.count(login, Side::Old, queue).await;
    old.is_ok() && old == calls.count(login, Side::New, queue).await
}

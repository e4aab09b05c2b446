//! What an outage has cost. It touches clients by the thousand, so it is summed before it is logged.

use std::collections::BTreeMap;

use crate::history::{Event, Kind};
use crate::policy::ClientInfo;

/// At each flush. The log takes a burst of 50 lines of a kind.
const MOST_ROUTES: usize = 40;

#[derive(Clone, Copy)]
pub enum Lost {
    NoAckDeliveries,
    PublishesInDoubt,
    Consumers,
    Declarations,
    PublishingClients,
}

const WORDING: [&str; 5] = [
    "no-ack consumers lost their link, and with it any messages on the way",
    "publishes were sent to a broker, which had not shown that it took them",
    "consumers cannot be restored",
    "queues, exchanges or bindings cannot be restored",
    "clients were closed, and their publishes are kept until a broker takes them",
];

struct Sum {
    count: u64,
    first_client: u64,
    first_reason: String,
}

#[derive(Default)]
pub struct LossLog {
    sums: [Option<Sum>; WORDING.len()],
    /// Dropped publishes by user, vhost, exchange and routing key. None stands for all further routes.
    publishes: BTreeMap<Option<[String; 4]>, Sum>,
}

impl LossLog {
    pub fn add(&mut self, what: Lost, count: u64, client: u64, reason: &str) {
        let first = || Sum { count: 0, first_client: client, first_reason: reason.into() };
        if count > 0 {
            self.sums[what as usize].get_or_insert_with(first).count += count;
        }
    }

    pub fn add_publish(&mut self, client: &ClientInfo, exchange: &[u8], routing_key: &[u8], reason: &str) {
        let parts = [client.user.as_bytes(), client.vhost.as_bytes(), exchange, routing_key];
        let route = Some(parts.map(|part| String::from_utf8_lossy(part).into_owned()));
        let has_room = self.publishes.len() < MOST_ROUTES || self.publishes.contains_key(&route);
        let first = || Sum { count: 0, first_client: client.id, first_reason: reason.into() };
        self.publishes.entry(route.filter(|_| has_room)).or_insert_with(first).count += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.sums.iter().all(Option::is_none) && self.publishes.is_empty()
    }

    /// Returns what it has logged, for the history.
    pub fn flush(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for (sum, wording) in self.sums.iter_mut().zip(WORDING) {
            if let Some(Sum { count, first_client, first_reason }) = sum.take() {
                tracing::warn!(count, first_client, first_reason, "{wording}");
                events.push(Event::new(Kind::Loss, &format!("{count} {wording}: {first_reason}")));
            }
        }
        if self.publishes.len() > 1 {
            // The lines of the routes may meet the log's rate limit.
            tracing::error!(
                count = self.publishes.values().map(|sum| sum.count).sum::<u64>(),
                "publishes were dropped on several routes, which follow"
            );
        }
        for (route, Sum { count, first_client, first_reason }) in std::mem::take(&mut self.publishes) {
            let [user, vhost, exchange, routing_key] = [0, 1, 2, 3].map(|at| route.as_ref().map(|it| it[at].as_str()));
            tracing::error!(
                count,
                user,
                vhost,
                exchange,
                routing_key,
                first_client,
                first_reason,
                "publishes never reached a broker"
            );
            let route = exchange.zip(routing_key).map(|(to, key)| format!(" to exchange {to:?} with key {key:?}"));
            let reason =
                format!("{count} publishes{} never reached a broker: {first_reason}", route.unwrap_or_default());
            let event = Event::new(Kind::Loss, &reason).of_user(user.unwrap_or_default());
            events.push(event.in_vhost(vhost.unwrap_or_default()));
        }
        events
    }
}

impl Drop for LossLog {
    fn drop(&mut self) {
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publishes_past_the_bound_on_routes_are_still_counted() {
        let mut log = LossLog::default();
        for key in (0..100_u8).chain([0]) {
            log.add_publish(&ClientInfo::default(), b"", &[key], "");
        }
        let counts: Vec<_> = log.publishes.values().map(|sum| sum.count).collect();
        assert_eq!((counts.len(), counts[0], counts[1], counts.iter().sum()), (MOST_ROUTES + 1, 60, 2, 101));
    }
}

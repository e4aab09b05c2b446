//! Whom the loss of a link concerns, what each had at risk, and what they are told.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::close_reason::CloseReason;
use crate::frame::code;
use crate::id::{ClientId, Time};
use crate::policy::{Cause, Exposure, Reply};
use crate::rabbitmq::{FAILOVER_TIME, UNLOCKED_WITHIN};

pub struct Impact<'a> {
    upstream: &'a str,
    cause: &'a Cause,
    /// The last time at which the broker is taken to have served them.
    since: Time,
    is_within_cluster: bool,
    is_abandoned: bool,
    exposures: BTreeMap<ClientId, Exposure>,
    /// Those whose broker may have restarted unseen, each with whether it is here for that alone.
    in_doubt: BTreeMap<ClientId, bool>,
}

impl<'a> Impact<'a> {
    pub fn new(upstream: &'a str, cause: &'a Cause, since: Time) -> Self {
        let (exposures, in_doubt) = (BTreeMap::new(), BTreeMap::new());
        Self { upstream, cause, since, is_within_cluster: false, is_abandoned: false, exposures, in_doubt }
    }

    /// The broker has not answered the close of the link.
    pub fn note_abandoned(&mut self) {
        self.is_abandoned = true;
    }

    /// The clients go straight to another node, which has all that is durable.
    pub fn note_move_within_cluster(&mut self) {
        self.is_within_cluster = true;
    }

    pub fn is_within_cluster(&self) -> bool {
        self.is_within_cluster
    }

    pub fn since(&self) -> Time {
        self.since
    }

    pub fn upstream(&self) -> &'a str {
        self.upstream
    }

    pub fn cause(&self) -> &'a Cause {
        self.cause
    }

    /// For how long the broker may go on keeping what the lost link had exclusively.
    pub fn lock_time(&self) -> Duration {
        let is_unheard = *self.cause == Cause::Silent || (*self.cause == Cause::Drained && self.is_abandoned);
        if is_unheard { FAILOVER_TIME } else { UNLOCKED_WITHIN }
    }

    /// Returns the client's exposure, to be added to.
    pub fn add(&mut self, client: ClientId) -> &mut Exposure {
        self.exposures.entry(client).or_default()
    }

    /// For a client whose broker may have restarted unseen.
    pub fn add_in_doubt(&mut self, client: ClientId) {
        self.in_doubt.insert(client, !self.exposures.contains_key(&client));
        self.add(client);
    }

    /// Its journal is to be replayed, whatever links it still has.
    pub fn is_in_doubt(&self, client: ClientId) -> bool {
        self.in_doubt.contains_key(&client)
    }

    pub fn exposures(&self) -> impl Iterator<Item = (ClientId, Exposure)> {
        self.exposures.iter().map(|(&client, &exposure)| (client, exposure))
    }

    /// Whether the client is to be closed if it is not held. Otherwise it may have lost nothing.
    pub fn is_certain(&self, client: ClientId) -> bool {
        self.in_doubt.get(&client) != Some(&true)
    }

    /// Always a 320, which is what libraries recover from.
    pub fn reason(&self) -> Reply {
        let Self { upstream, cause, .. } = *self;
        match cause {
            Cause::Closed(reply) if reply.code == code::CONNECTION_FORCED => reply.clone(),
            _ => {
                CloseReason::general(code::CONNECTION_FORCED, format_args!("lost the broker {upstream}: {cause}")).reply
            }
        }
    }

    /// For a client that has yet to log in.
    pub fn login_refusal(&self) -> Box<CloseReason> {
        let place = if self.upstream.is_empty() { "a broker" } else { self.upstream };
        CloseReason::general(code::CONNECTION_FORCED, format_args!("cannot reach {place}: {}", self.cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    #[test]
    fn a_client_with_a_lane_on_the_link_is_never_merely_in_doubt() {
        let mut impact = Impact::new("broker", &Cause::Silent, Time::ZERO);
        impact.add(id(1)).unacked = 3;
        [1, 2].into_iter().for_each(|client| impact.add_in_doubt(id(client)));
        let seen = impact.exposures().map(|(client, exposure)| (impact.is_certain(client), exposure.unacked));
        assert!(seen.eq([(true, 3), (false, 0)]) && impact.is_in_doubt(id(1)));
    }

    #[test]
    fn clients_hear_a_320_whatever_ended_the_link() {
        let reason = |code| Impact::new("broker", &Cause::Closed(Reply::new(code, "why")), Time::ZERO).reason();
        assert_eq!(reason(320), Reply::new(320, "why"));
        assert_eq!(reason(541), Reply::new(320, "CONNECTION_FORCED - lost the broker broker: why"));
    }
}

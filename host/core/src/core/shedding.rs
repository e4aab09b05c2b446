//! Looks at who holds memory while it is short, and closes clients if nothing else would free any.

use std::time::Duration;

use super::{Core, Policy};
use crate::charge;
use crate::client::Client;
use crate::id::{ClientId, Endpoint, Task};
use crate::memory::{self, Holder, Line, Need, Patience, Pressure, REVIEW_EVERY, Stall, Stalls, Survey, Use};

/// A shorter pause says nothing of a peer.
const STALLED_AFTER: Duration = Duration::from_millis(400);

impl<P: Policy> Core<P> {
    #[inline]
    pub(super) fn is_short_of_memory(&self) -> bool {
        self.cx.budget.is_tight() || !self.lines.is_empty() || self.cx.budget.excess_state() > 0
    }

    pub(super) fn review_memory(&mut self) {
        self.cx.budget.refresh();
        self.lines.end_idle_turns();
        self.cx.budget.review_largest();
        for endpoint in self.lines.endpoints() {
            match (endpoint, self.lines.place(endpoint)) {
                _ if !self.is_connected(endpoint) => self.lines.leave(endpoint),
                // It asks again, and is put in the line that suits it now.
                (Endpoint::Client(id), Some((line, _)))
                    if line.is_for_publishes() && (line == Line::Blocked) != self.awaits_broker(id) =>
                {
                    self.resume(endpoint)
                }
                (Endpoint::Client(_), Some((Line::Turn { of: Use::Publish, .. }, _)))
                    if self.output_len(endpoint) > 0 =>
                {
                    self.resume(endpoint)
                }
                _ => {}
            }
        }
        if !self.is_short_of_memory() {
            self.stalls = Stalls::default();
            self.cx.budget.exchange_survey(Survey::default());
            return;
        }
        self.cx.timers.arm(Task::Shedding, self.cx.now + REVIEW_EVERY);

        let (mut own, holders) = self.survey_buffers();
        let levels = self.cx.budget.levels();
        let hoarders = if self.cx.budget.excess_state() > 0 { self.survey_state(&mut own) } else { Vec::new() };
        let surveys = [own, self.cx.budget.exchange_survey(own)];
        // With no memory at all, even heartbeats wait.
        let patience =
            Patience(self.cx.limits().memory_wait / if levels.pressure() == Pressure::Full { 10 } else { 1 });
        for holder in memory::choose_stalled(holders, surveys, levels.harmless(), patience, self.cx.now) {
            (own.stuck, own.stalled) = (own.stuck.saturating_sub(holder.bytes), own.stalled - holder.bytes);
            own.unfinished -= if holder.stall == Stall::Sending { holder.bytes } else { 0 };
            self.lines.leave(Endpoint::Client(holder.client));
            self.with_client(holder.client, |client, env| client.shed(Some(holder.stall), env));
        }
        for (bytes, id) in memory::choose_hoarders(hoarders, surveys, self.cx.budget.excess_state()) {
            own.leaving_state += bytes;
            self.with_client(id, |client, env| client.shed(None, env));
        }
        self.cx.budget.exchange_survey(own);
    }

    fn survey_buffers(&mut self) -> (Survey, Vec<Holder>) {
        self.stalls.start_review();
        let (mut moving, mut holders) = (self.lines.reserved(), Vec::new());
        for id in self.clients.ids() {
            if !self.awaits_broker(id) {
                moving += self.clients[id].session().usage().backlog() - self.backlog_behind_delivery(id);
            }
            if self.clients[id].is_connected() {
                holders.extend(self.survey_client(id, &mut moving));
            }
        }
        for (id, link) in self.pools.links().iter() {
            let socket = link.socket();
            if socket.unsent() > 0
                && self.stalls.still_for(Endpoint::Link(id), true, socket.sent_in_all()) < STALLED_AFTER
            {
                moving += socket.output_weight();
            }
            if !socket.is_paused() {
                moving += link.unfinished().held;
            }
        }
        let (waiting_since, demand) = self.lines.demand();
        let sizes = || holders.iter().map(|it: &Holder| it.bytes);
        let (stalled, most_stalled) = (sizes().sum(), sizes().max().unwrap_or(0));
        let stuck = charge::held().buffers.saturating_sub(moving);
        let unfinished = holders.iter().filter(|it| it.stall == Stall::Sending).map(|it| it.bytes).sum();
        (Survey { stuck, stalled, unfinished, most_stalled, waiting_since, demand, ..Survey::default() }, holders)
    }

    /// Adds what is on its way to `moving`, and returns the rest if closing the client would free it.
    fn survey_client(&mut self, id: ClientId, moving: &mut usize) -> Option<Holder> {
        let (client, endpoint) = (&self.clients[id], Endpoint::Client(id));
        let (session, input) = (client.session(), client.unfinished().held);
        let socket = session.socket();
        let link = session.membership().private_link().filter(|&link| self.pools.links()[link].socket().is_paused());
        let from_link = link.map_or(0, |link| self.pools.links()[link].unfinished().held);
        let mut stalled = |is_output, moved, bytes| {
            let still_for = self.stalls.still_for(endpoint, is_output, moved);
            *moving += if still_for < STALLED_AFTER { bytes } else { 0 };
            Some(still_for).filter(|&it| it >= STALLED_AFTER)
        };
        let reading =
            (socket.unsent() > 0).then(|| stalled(true, socket.sent_in_all(), socket.output_weight())).flatten();
        let sending =
            (input > 0 && !socket.is_paused()).then(|| stalled(false, socket.received_in_all(), input)).flatten();
        let places = [Some(endpoint), link.map(Endpoint::Link)].into_iter().filter_map(|it| self.lines.place(it?));
        let waited = places.filter(|(line, _)| line.is_for_memory_alone()).map(|(_, since)| self.cx.now - since).max();
        let longest_wait = Patience(self.cx.limits().memory_wait).with(Stall::Waiting).0;

        // It may be stuck in a write that we do not read.
        let is_made_to_wait = self.lines.place(endpoint).is_some_and(|(line, _)| line.is_for_memory_alone());
        let output = reading.map_or(0, |_| socket.output_weight());

        let (stall, still_for, bytes) = match (reading.filter(|_| !is_made_to_wait), sending, waited) {
            (Some(still_for), ..) => (Stall::Reading, still_for, output + from_link + sending.map_or(0, |_| input)),
            (_, Some(still_for), _) if Need(client.unfinished()).is_under_way(self.cx.budget.share()) => {
                (Stall::Sending, still_for, input)
            }
            (.., Some(waited)) if waited >= longest_wait => {
                (Stall::Waiting, waited, input + output + from_link + self.backlog_behind_delivery(id))
            }
            _ => return None,
        };
        (bytes > 0).then_some(Holder { client: id, bytes, stall, still_for })
    }

    /// Its commands may wait for an answer that comes after a message for which there is no memory.
    fn backlog_behind_delivery(&self, id: ClientId) -> usize {
        let session = self.clients[id].session();
        let waits =
            session.membership().private_link().is_some_and(|link| self.lines.place(Endpoint::Link(link)).is_some());
        if waits && !self.awaits_broker(id) { session.usage().backlog() } else { 0 }
    }

    /// The state of each client that is open.
    fn survey_state(&self, survey: &mut Survey) -> Vec<(usize, ClientId)> {
        let mut open = Vec::new();
        for (id, client) in self.clients.iter() {
            let bytes = Client::state_weight(client, self.clients.channels());
            if client.session().is_open() {
                survey.most_state = survey.most_state.max(bytes);
                open.push((bytes, id));
            } else {
                survey.leaving_state += bytes;
            }
        }
        open
    }
}

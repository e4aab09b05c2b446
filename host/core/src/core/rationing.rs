//! How much each socket may be read for while memory is short.

use super::{Core, Policy};
use crate::buffer::LARGE;
use crate::id::{ClientId, Endpoint, LinkId, Task};
use crate::link::Role;
use crate::memory::{Line, Need, Pressure, Use};
use crate::message::Unfinished;
use crate::recovery::Recovery;
use crate::session::LinkClass;

impl<P: Policy> Core<P> {
    /// For a socket that nothing but memory keeps from being read. With 0, it waits in a line.
    #[inline]
    pub(super) fn ration(&mut self, from: Endpoint) -> usize {
        if self.cx.budget.pressure() == Pressure::Ample && self.lines.is_empty() {
            return usize::MAX;
        }
        let (line, need) = match self.lines.turn(from).map_or_else(|| self.ration_without_turn(from), Ok) {
            Ok(most) => return most,
            Err(wanted) => wanted,
        };
        let has_turns = !matches!(line, Line::Share | Line::Backlog);
        if has_turns
            && !self.lines.is_anyone_in(line)
            && let Some(most) = self.lines.start_turn(from, (line, need), self.cx.now, &mut self.cx.budget)
        {
            return most;
        }
        if self.lines.join(from, line, need, self.cx.now) {
            self.cx.metrics().memory_waits.inc();
            if self.lines.is_news(self.cx.now) {
                tracing::warn!(
                    limit = self.cx.limits().buffer_total,
                    "connections wait for memory; limits.buffer_total may be too low"
                );
            }
            if let (Line::Blocked, Endpoint::Client(id)) = (line, from) {
                self.with_client(id, |client, env| client.wait_as_publisher(env));
            }
        }
        0
    }

    #[cold]
    fn ration_without_turn(&mut self, from: Endpoint) -> Result<usize, (Line, Need)> {
        let (budget, need) = (&self.cx.budget, self.need(from));
        let (share, role) = (budget.share(), |link: LinkId| self.pools.links()[link].role());
        let even_share = budget.even_share();
        let is_small = !budget.needs_turn(need)
            || need.0.missing == 0
            || (need.0.missing <= even_share && !need.is_under_way(even_share));
        let most = match from {
            // A dial that timed out unread would count against the broker.
            Endpoint::Link(id) if self.pools.links()[id].is_dialling() => share,
            Endpoint::Client(id)
                if budget.is_tight()
                    && (self.clients[id].has_input_waiting()
                        || self.clients[id].session().usage().unread_replies() > share) =>
            {
                return Err((Line::Backlog, Need::default()));
            }
            // The memory may be full of messages that wait for its calls. Its plugin's quota bounds those.
            Endpoint::Client(id) if self.clients[id].session().info().is_caller && !self.awaits_broker(id) => {
                usize::MAX
            }
            Endpoint::Link(id) if is_small && role(id) != Role::Shared(LinkClass::Consumers) => {
                if matches!(role(id), Role::Private(_)) { budget.delivery_window() } else { share }
            }
            _ if is_small && budget.pressure() == Pressure::Full => return Err((Line::Share, Need::default())),
            _ if is_small => share,
            Endpoint::Link(_) => return Err((need.line(Use::Delivery, even_share), need)),
            Endpoint::Client(id) if self.awaits_broker(id) => return Err((Line::Blocked, need)),
            Endpoint::Client(id) if self.clients[id].is_in_handshake() => {
                return Err((need.line(Use::Login, even_share), need));
            }
            Endpoint::Client(id) if self.clients[id].session().socket().unsent() > 0 => {
                return Err((need.line(Use::PublishBeforeRead, even_share), need));
            }
            Endpoint::Client(_) => return Err((need.line(Use::Publish, even_share), need)),
        };
        self.lines.leave(from);
        Ok(most)
    }

    pub(super) fn need(&self, of: Endpoint) -> Need {
        Need(match of {
            Endpoint::Client(id) => {
                // Headers on many channels can announce more than the client will be allowed to send.
                let Unfinished { held, missing } = self.clients[id].unfinished();
                Unfinished {
                    held,
                    missing: missing.min(self.cx.limits().most_unfinished().saturating_sub(held).max(LARGE)),
                }
            }
            Endpoint::Link(id) => self.pools.links()[id].unfinished(),
        })
    }

    /// What the client publishes now would stay in memory, for an outage or an alarm.
    pub(super) fn awaits_broker(&self, id: ClientId) -> bool {
        let session = self.clients[id].session();
        session.phase().has_live_channels()
            && (session.recovery().is_some_and(Recovery::is_rebuilding)
                || self.pools.of(session).is_some_and(|pool| pool.alarm().is_on())
                || session.membership().private_link().is_some_and(|link| self.pools.links()[link].is_blocked()))
    }

    /// Has those read again for whom there is memory now.
    #[inline]
    pub(super) fn serve_lines(&mut self) {
        if self.lines.is_empty() {
            return;
        }
        for endpoint in self.lines.serve(&mut self.cx.budget, self.cx.now) {
            self.resume(endpoint);
        }
        self.cx.timers.arm(Task::Rationing, self.lines.next_poll(self.cx.now));
    }

    pub(super) fn resume(&mut self, endpoint: Endpoint) {
        match endpoint {
            _ if !self.is_connected(endpoint) => self.lines.leave(endpoint),
            Endpoint::Client(id) => self.clients[id].session_mut().resume_reading(&mut self.cx),
            Endpoint::Link(id) => self.pools.links_mut()[id].socket_mut().resume(&mut self.cx.actions),
        }
    }
}

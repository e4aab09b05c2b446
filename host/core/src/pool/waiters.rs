//! The clients of a pool that wait for a link. One that has stopped waiting is dropped when it is met.

use std::collections::VecDeque;

use super::dialer::POLL;
use crate::charge;
use crate::context::Context;
use crate::id::{ClientId, PoolId, Time};
use crate::session::{LinkClass, Phase, Session, Sessions, Wait};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// For a check of the login, or just a sign of the broker. Any link serves all of these.
    Broker,
    /// For a lane on a shared link.
    Room(LinkClass),
    Private,
}

const SHARED: [Queue; 3] = [Queue::Broker, Queue::Room(LinkClass::Publishers), Queue::Room(LinkClass::Consumers)];

impl Queue {
    pub fn wait(self) -> Wait {
        if self == Self::Private { Wait::Private } else { Wait::Shared }
    }

    fn all_for(wait: Wait) -> &'static [Self] {
        if wait == Wait::Private { &[Self::Private] } else { &SHARED }
    }

    fn index(self) -> usize {
        match self {
            Self::Broker => 0,
            Self::Private => 1,
            Self::Room(class) => 2 + class as usize,
        }
    }
}

pub struct Waiters {
    pool: PoolId,
    queues: [VecDeque<ClientId>; 4],
    /// Looking at all of them again for each newcomer would cost their square.
    none_urgent_until: Time,
}

impl Waiters {
    pub fn new(pool: PoolId) -> Self {
        Self { pool, queues: Default::default(), none_urgent_until: Time::ZERO }
    }

    pub fn is_empty(&self, queue: Queue) -> bool {
        self.queues[queue.index()].is_empty()
    }

    pub fn push(&mut self, queue: Queue, session: &Session) {
        self.queues[queue.index()].push_back(session.id());
        if !session.is_held() {
            self.none_urgent_until = Time::ZERO;
        }
    }

    /// Puts the owner of a failed dial back at the head of its queue.
    pub fn requeue(&mut self, session: &mut Session) {
        session.membership_mut().wait_again();
        self.queues[Queue::Private.index()].push_front(session.id());
    }

    /// For the first who wanted a private link.
    pub fn dequeue(&mut self, client: ClientId) {
        self.queues[Queue::Private.index()].pop_front_if(|first| *first == client);
    }

    pub fn first(&mut self, wait: Wait, sessions: &mut dyn Sessions) -> Option<ClientId> {
        Queue::all_for(wait).iter().find_map(|&queue| self.first_in(queue, sessions))
    }

    fn first_in(&mut self, queue: Queue, sessions: &mut dyn Sessions) -> Option<ClientId> {
        let clients = &mut self.queues[queue.index()];
        while clients.pop_front_if(|&mut client| waiter(client, self.pool, queue.wait(), sessions).is_none()).is_some()
        {
        }
        charge::shrink(clients);
        clients.front().copied()
    }

    /// False if nobody waits there.
    pub fn wake_first(&mut self, queue: Queue, sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
        let Some(session) = self.first_in(queue, sessions).map(|client| sessions.session(client)) else { return false };
        self.queues[queue.index()].pop_front();
        session.membership_mut().stop_waiting(queue.wait());
        let what = if session.phase() == Phase::Handshake { "login" } else { "shared_link" };
        cx.metrics().observe_wait(what, cx.now - session.membership().waiting_since());
        session.wake(cx);
        true
    }

    /// Drops those who wait no longer, and returns the rest, those who want a shared link first.
    pub fn prune(&mut self, private_too: bool, sessions: &mut dyn Sessions) -> Vec<ClientId> {
        for queue in SHARED.into_iter().chain([Queue::Private]) {
            self.queues[queue.index()].retain(|&client| waiter(client, self.pool, queue.wait(), sessions).is_some());
        }
        let private =
            self.of(Wait::Private).filter(|&id| private_too && waiter(id, self.pool, Wait::Shared, sessions).is_none());
        self.of(Wait::Shared).chain(private).collect()
    }

    fn of(&self, wait: Wait) -> impl DoubleEndedIterator<Item = ClientId> {
        Queue::all_for(wait).iter().flat_map(|queue| &self.queues[queue.index()]).copied()
    }

    /// One that is neither held nor locked out cannot wait out a backoff.
    pub fn any_is_urgent(&mut self, sessions: &mut dyn Sessions, now: Time) -> bool {
        if now < self.none_urgent_until {
            return false;
        }
        let is_urgent = |it: &mut Session| !it.is_held() && !it.membership().is_locked_out(now);
        let any = self.of(Wait::Shared).rev().any(|client| sessions.find_session(client).is_some_and(is_urgent));
        self.none_urgent_until = if any { Time::ZERO } else { now + POLL };
        any
    }

    #[cfg(test)]
    pub fn contains(&self, wait: Wait, client: ClientId) -> bool {
        self.of(wait).any(|other| other == client)
    }
}

/// None if the client has gone, waits no longer, or waits in another pool.
fn waiter(client: ClientId, pool: PoolId, wait: Wait, sessions: &mut dyn Sessions) -> Option<&mut Session> {
    sessions
        .find_session(client)
        .filter(|session| session.membership().waits_for(wait) && session.membership().pool() == Some(pool))
}

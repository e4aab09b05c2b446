//! A client's place in its pool: the link that it has to itself, and the links that it waits for.

use std::time::Duration;

use crate::id::{LinkId, PoolId, Time};

/// A refusal can pass, as when the broker's directory server was away.
const LOCKED_OUT_FOR: Duration = Duration::from_secs(10);

/// A node that fails closes a link once. Two errors this close together are the client's.
const REPEATED_WITHIN: Duration = Duration::from_secs(10);

/// Who shares a link. An alarm blocks whoever publishes, so consumers are kept apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkClass {
    #[default]
    Publishers,
    Consumers,
}

/// One of a pool's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For a shared link, a check of the login, or just a sign of the broker.
    Shared,
    Private,
}

#[derive(Default)]
pub struct Membership {
    pool: Option<PoolId>,
    private_link: Option<LinkId>,
    waits: [bool; 2],
    wanted_class: LinkClass,
    waiting_since: Time,
    failed_dials: usize,
    /// The broker has refused its password, so until this time it makes do with the links that are open.
    locked_out_until: Time,
    error_repeats_until: Time,
}

impl Membership {
    #[inline]
    pub fn pool(&self) -> Option<PoolId> {
        self.pool
    }

    pub fn join(&mut self, pool: PoolId) {
        self.pool = Some(pool);
    }

    /// It may still be dialling.
    #[inline]
    pub fn private_link(&self) -> Option<LinkId> {
        self.private_link
    }

    pub fn take_private_link(&mut self, link: LinkId) {
        self.private_link = Some(link);
        self.stop_waiting(Wait::Private);
    }

    pub fn lose_private_link(&mut self) {
        self.private_link = None;
    }

    pub fn waits_for(&self, wait: Wait) -> bool {
        self.waits[wait as usize]
    }

    pub fn is_waiting(&self) -> bool {
        self.waits.contains(&true)
    }

    /// A second wait counts from the start of the first.
    pub fn start_waiting(&mut self, wait: Wait, now: Time) {
        if !self.is_waiting() {
            (self.waiting_since, self.failed_dials) = (now, 0);
        }
        self.waits[wait as usize] = true;
    }

    /// The dial of its private link has failed, and the wait that led to it goes on.
    pub fn wait_again(&mut self) {
        self.waits[Wait::Private as usize] = true;
    }

    pub fn stop_waiting(&mut self, wait: Wait) {
        self.waits[wait as usize] = false;
    }

    pub fn waiting_since(&self) -> Time {
        self.waiting_since
    }

    pub fn wanted_class(&self) -> LinkClass {
        self.wanted_class
    }

    pub fn want(&mut self, class: LinkClass) {
        self.wanted_class = class;
    }

    pub fn is_locked_out(&self, now: Time) -> bool {
        now < self.locked_out_until
    }

    pub fn note_locked_out(&mut self, now: Time) {
        self.locked_out_until = now + LOCKED_OUT_FOR;
    }

    /// The broker has closed its private link for an error. True if that has just happened before.
    pub fn note_link_error(&mut self, now: Time) -> bool {
        now < std::mem::replace(&mut self.error_repeats_until, now + REPEATED_WITHIN)
    }

    /// Returns how many dials have failed in this wait.
    pub fn note_failed_dial(&mut self) -> usize {
        self.failed_dials += 1;
        self.failed_dials
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, ms};

    #[test]
    fn overlapping_waits_count_as_one() {
        let mut membership = Membership::default();
        membership.start_waiting(Wait::Private, ms(1));
        membership.note_failed_dial();
        membership.start_waiting(Wait::Shared, ms(2));
        assert_eq!((membership.waiting_since(), membership.note_failed_dial()), (ms(1), 2));
        membership.take_private_link(id(1));
        membership.stop_waiting(Wait::Shared);
        assert!(!membership.is_waiting());
        membership.start_waiting(Wait::Shared, ms(3));
        assert_eq!((membership.waiting_since(), membership.note_failed_dial()), (ms(3), 1));
    }
}

//! connection.update-secret. It changes the whole link, so the client gets one to itself for good.

use crate::charge::{StateCharge, allocation};
use crate::close_reason::{Checked, CloseReason};
use crate::frame::{Method, MethodId, code};

/// Updates that a client may send before the first is answered.
const MOST_UNANSWERED: u32 = 64;

/// Deliberately not `Debug`.
#[derive(Default)]
pub struct Secret {
    value: Vec<u8>,
    reason: Vec<u8>,
    /// The private link has not been sent this value.
    unsent: bool,
    in_flight: bool,
    answers_owed: u32,
    /// A token replaces the password, but with built-in users the broker accepts any update and goes
    /// on wanting the old one. Only a refused dial tells which.
    replaces_password: bool,
    /// A dial has been refused since the last one that worked.
    was_refused: bool,
    charge: StateCharge,
}

impl Secret {
    pub fn update(&mut self, value: &[u8], reason: &[u8]) -> Checked {
        if self.answers_owed >= MOST_UNANSWERED {
            let detail = "too many unanswered updates";
            return Err(CloseReason::error(code::RESOURCE_ERROR, MethodId::UPDATE_SECRET, detail));
        }
        (self.value, self.reason) = (value.to_vec(), reason.to_vec());
        (self.unsent, self.replaces_password, self.was_refused) = (true, true, false);
        self.charge.set(self.weight());
        self.answers_owed += 1;
        Ok(())
    }

    pub fn weight(&self) -> usize {
        allocation(self.value.len()) + allocation(self.reason.len())
    }

    pub fn is_due(&self) -> bool {
        self.unsent && !self.in_flight
    }

    pub fn is_settled(&self) -> bool {
        !self.unsent && !self.in_flight
    }

    /// The request to send to the broker, if it lacks the value.
    pub fn take_request(&mut self) -> Option<Method<'_>> {
        self.is_due().then(|| {
            (self.unsent, self.in_flight) = (false, true);
            Method::UpdateSecret { secret: &self.value, reason: &self.reason }
        })
    }

    /// Returns how many answers the client gets now. None are given while a newer value waits.
    pub fn accepted(&mut self) -> u32 {
        self.in_flight = false;
        if self.unsent { 0 } else { std::mem::take(&mut self.answers_owed) }
    }

    pub fn link_lost(&mut self) {
        (self.unsent, self.in_flight) = (true, false);
    }

    /// What to dial with in place of the login's password.
    pub fn password(&self) -> Option<&[u8]> {
        self.replaces_password.then_some(&self.value)
    }

    pub fn dial_succeeded(&mut self) {
        self.was_refused = false;
    }

    /// After a refused dial, switches between the secret and the password. False if both have been tried.
    pub fn try_other_password(&mut self) -> bool {
        let is_first = !std::mem::replace(&mut self.was_refused, true);
        self.replaces_password ^= is_first;
        is_first
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn updated() -> Secret {
        let mut secret = Secret::default();
        secret.update(b"one", b"").unwrap();
        secret
    }

    #[test]
    fn answers_wait_until_the_broker_has_the_newest_value() {
        let mut secret = updated();
        assert!(secret.take_request().is_some());
        secret.update(b"two", b"").unwrap();
        assert!(secret.take_request().is_none());
        assert_eq!(secret.accepted(), 0);
        assert_eq!(secret.take_request(), Some(Method::UpdateSecret { secret: b"two", reason: b"" }));
        assert_eq!((secret.accepted(), secret.is_settled()), (2, true));
        secret.link_lost();
        assert_eq!((secret.take_request().is_some(), secret.accepted()), (true, 0));
    }

    #[test]
    fn a_refused_dial_tries_the_other_password_once() {
        let mut secret = updated();
        assert_eq!(secret.password(), Some(&b"one"[..]));
        assert!(secret.try_other_password() && !secret.try_other_password());
        assert_eq!(secret.password(), None);
        secret.dial_succeeded();
        assert!(secret.try_other_password() && secret.password().is_some());
    }

    #[test]
    fn unanswered_updates_are_bounded() {
        let mut secret = Secret::default();
        assert_eq!((0..1000).take_while(|_| secret.update(b"", b"").is_ok()).count(), MOST_UNANSWERED as usize);
    }
}

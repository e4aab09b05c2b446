//! connection.update-secret. It changes the whole link, so the client gets one to itself for good.

use super::Notice;
use crate::channel::Pin;
use crate::frame::{Method, MethodId, code};
use crate::{ClientId, Core, Policy};

/// Updates that a client may send before the first is answered.
const MOST_UNANSWERED: u32 = 64;

pub struct Secret {
    pub value: Vec<u8>,
    reason: Vec<u8>,
    /// The private link has not been sent this value.
    unsent: bool,
    in_flight: bool,
    answers_owed: u32,
    /// Dial with this value and not the login's password. A token replaces the password, but with
    /// built-in users the broker accepts any update and goes on wanting the old one.
    pub dials: bool,
    /// Refused dials since the last one that worked.
    pub refusals: u8,
}

impl Secret {
    pub fn link_lost(&mut self) {
        (self.unsent, self.in_flight) = (true, false);
    }

    pub fn is_settled(&self) -> bool {
        !self.unsent && !self.in_flight
    }
}

impl<P: Policy> Core<P> {
    pub(super) fn update_secret(&mut self, id: ClientId, value: &[u8], reason: &[u8]) -> Result<(), Box<Notice>> {
        let client = &mut self.census.clients[id];
        let (in_flight, owed) = client.secret.as_ref().map_or((false, 0), |old| (old.in_flight, old.answers_owed));
        if owed >= MOST_UNANSWERED {
            return Err(Notice::error(code::RESOURCE_ERROR, MethodId::UPDATE_SECRET, "too many unanswered updates"));
        }
        let (value, reason, answers_owed) = (value.to_vec(), reason.to_vec(), owed + 1);
        let secret = Secret { value, reason, unsent: true, in_flight, answers_owed, dials: true, refusals: 0 };
        client.secret = Some(Box::new(secret));
        self.pin_all(id, Pin::Connection);
        self.advance_secret(id);
        Ok(())
    }

    pub(crate) fn advance_secret(&mut self, id: ClientId) {
        let client = &self.census.clients[id];
        if !client.is_present() || !client.secret.as_ref().is_some_and(|secret| secret.unsent && !secret.in_flight) {
            return;
        }
        let Some(link) = self.private_link(id) else { return };
        let (Some(secret), link) = (&mut self.census.clients[id].secret, &mut self.links[link]) else { return };
        // Claiming the link may have sent it already.
        if !std::mem::take(&mut secret.unsent) {
            return;
        }
        (secret.in_flight, link.tainted) = (true, true);
        link.send(&mut self.actions, 0, &Method::UpdateSecret { secret: &secret.value, reason: &secret.reason });
    }

    pub(crate) fn secret_accepted(&mut self, id: ClientId) {
        let Some(secret) = &mut self.census.clients[id].secret else { return };
        secret.in_flight = false;
        let owed = if secret.unsent { 0 } else { std::mem::take(&mut secret.answers_owed) };
        if self.census.clients[id].listens() {
            (0..owed).for_each(|_| self.send_to_client(id, 0, &Method::UpdateSecretOk {}));
        }
        self.wake(id);
    }
}

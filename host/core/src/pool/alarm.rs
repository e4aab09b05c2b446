//! A broker's alarm as one pool meets it. The broker stops reading any connection that publishes
//! during one, so publishers wait here together instead of blocking one shared link after another.

use crate::context::Context;
use crate::id::{ClientId, Name};
use crate::session::Session;

#[derive(Default)]
pub struct Alarm {
    /// Those that are not private.
    blocked_links: usize,
    reason: Name,
    waiting: Vec<ClientId>,
}

impl Alarm {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.blocked_links > 0
    }

    pub fn link_blocked(&mut self, reason: &[u8]) {
        self.blocked_links += 1;
        self.reason = reason.into();
    }

    /// Returns the clients that waited, if that ends the alarm.
    pub fn link_unblocked(&mut self) -> Option<Vec<ClientId>> {
        self.blocked_links -= 1;
        (!self.is_on()).then(|| std::mem::take(&mut self.waiting))
    }

    pub fn wait(&mut self, session: &mut Session, cx: &mut Context) {
        if session.flow_mut().await_alarm_end() {
            self.waiting.push(session.id());
            session.block(&self.reason, cx);
        }
    }
}

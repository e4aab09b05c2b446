//! The ways in which a client ends, and its timers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Notice, Phase};
use crate::frame::{Method, MethodId, code};
use crate::timers::Timer;
use crate::toll::Harm;
use crate::{Action, ClientId, Core, Endpoint, Policy, Time, Work};

/// For a closed client to answer. Closing sooner could reset the socket before it reads why.
const ANSWER_WAIT: Duration = Duration::from_secs(2);
/// For a client that has left to take the rest of its output.
const FLUSH_WAIT: Duration = Duration::from_secs(5);
/// Half intervals. RabbitMQ gives up after two to three intervals, and we are no stricter.
const SILENT_TICKS: u8 = 6;

impl<P: Policy> Core<P> {
    /// Sends connection.close. What the client sent before is still passed on.
    pub(crate) fn dismiss(&mut self, id: ClientId, notice: &Notice) {
        self.dismiss_into(id, notice, Phase::Dismissed);
    }

    pub(crate) fn dismiss_into(&mut self, id: ClientId, notice: &Notice, phase: Phase) {
        let client = &self.census.clients[id];
        match client.phase {
            Phase::Dismissed | Phase::Done => return,
            Phase::Salvaging => return self.leave(id, Phase::Dismissed),
            _ => {}
        }
        let (code, text, MethodId(class, method)) = (notice.reply.code, &notice.reply.text, notice.about);
        let info = &client.info;
        if code == code::CONNECTION_FORCED || (code == code::ACCESS_REFUSED && client.recovery.is_some()) {
            // Outages and shutdowns close clients by the thousand, and log for themselves.
            tracing::debug!(client = info.id, code, reason = %text, "closing a client");
        } else {
            let address = info.peer.address.map(tracing::field::display);
            tracing::warn!(client = info.id, address, user = %info.user, code, reason = %text, "closing a client");
        }
        let label = if (200..600).contains(&code) { code.to_string() } else { "other".into() };
        self.shared.metrics.clients_dismissed.with_label_values(&[label]).inc();
        if client.handshake.as_ref().is_some_and(|handshake| handshake.is_mute()) {
            return self.leave(id, Phase::Done);
        }
        self.send_to_client(id, 0, &Method::ConnectionClose { code, text: text.as_bytes(), class, method });
        self.leave(id, phase);
    }

    /// Dismisses a client for which no link can be had, and drops what was waiting for one.
    pub(crate) fn give_up(&mut self, id: ClientId, notice: &Notice) {
        self.dismiss(id, notice);
        self.end_recovery(id, "failed");
        let client = &mut self.census.clients[id];
        (client.wait.shared, client.wait.private) = (false, false);
        let mut dropped = 0;
        for channel in client.channel_ids() {
            dropped += self.abandon_if_stranded(channel);
        }
        self.toll.add(Harm::Publish, dropped, self.census.clients[id].info.id, &notice.reply.text);
    }

    /// Enters one of the closing phases, and starts to free what the client has.
    pub(crate) fn leave(&mut self, id: ClientId, phase: Phase) {
        let client = &mut self.census.clients[id];
        let before = std::mem::replace(&mut client.phase, phase);
        if client.handshake.take().is_some() {
            client.wait.shared = false;
        }
        client.deadline = match phase {
            Phase::Leaving => Time::MAX,
            Phase::Done => self.now + FLUSH_WAIT,
            _ => self.now + ANSWER_WAIT,
        };
        self.timers.arm(Timer::Client(id), client.deadline);
        self.work.push_back(Work::Client(id));
        self.resume_reading(id);
        if phase != Phase::Salvaging && matches!(before, Phase::Open | Phase::Draining | Phase::Salvaging) {
            self.stop_restoring(id);
            for channel in self.census.clients[id].channel_ids() {
                self.clean_up_channel(channel);
            }
        }
    }

    /// Drops the socket without another word.
    pub(crate) fn hang_up(&mut self, id: ClientId) {
        if self.census.clients[id].connected {
            self.actions.push_back(Action::Close(Endpoint::Client(id)));
            self.client_disconnected(id);
        }
    }

    pub(crate) fn client_disconnected(&mut self, id: ClientId) {
        let client = &mut self.census.clients[id];
        if std::mem::take(&mut client.connected) {
            client.socket.silence();
            client.socket.paused = false;
            client.socket.partial = bytes::BytesMut::new();
            client.socket.partial_charge.set(0);
            self.shared.metrics.clients.dec();
            self.leave(id, Phase::Done);
        }
    }

    /// Takes every step that the client's state allows.
    pub(crate) fn review_client(&mut self, id: ClientId) {
        let Some(client) = self.census.clients.get(id) else { return };
        if client.phase == Phase::Handshake {
            return self.advance_handshake(id);
        }
        self.advance_secret(id);
        self.advance_errand(id);
        self.advance_recovery(id);
        self.review_private_link(id);
        let client = &self.census.clients[id];
        let freed = client.channels.is_empty() && client.private.is_none();
        match client.phase {
            Phase::Draining => self.advance_draining(id),
            Phase::Leaving if freed => {
                self.send_to_client(id, 0, &Method::ConnectionCloseOk {});
                self.leave(id, Phase::Done);
            }
            Phase::Done if client.connected && client.socket.outbox.is_empty() => self.hang_up(id),
            Phase::Done if !client.connected && freed => self.forget_client(id),
            _ => {}
        }
    }

    fn forget_client(&mut self, id: ClientId) {
        self.end_recovery(id, "left");
        let Some(client) = self.census.clients.remove(id) else { return };
        self.census.client_index.remove(&client.info.id);
        self.timers.cancel(Timer::Client(id));
        if client.counted {
            self.shared.clients.fetch_sub(1, Relaxed);
        }
        if client.announced {
            self.policy.gone(&client.info);
        }
        if let Some(pool) = client.pool {
            self.leave_pool(pool);
        }
        tracing::debug!(client = client.info.id, "client gone");
    }

    pub(crate) fn client_timer(&mut self, id: ClientId) {
        let Some(client) = self.census.clients.get_mut(id) else { return };
        if client.connected && client.phase != Phase::Done {
            client.socket.tick(&mut self.actions, self.now);
            // Libraries stop their heartbeats when they close.
            if client.socket.silent_ticks >= SILENT_TICKS && !matches!(client.phase, Phase::Leaving | Phase::Dismissed)
            {
                tracing::warn!(client = client.info.id, "missed heartbeats from a client");
                return self.hang_up(id);
            }
            self.timers.arm(Timer::Client(id), client.socket.next_tick());
        }
        if self.now < client.deadline {
            self.timers.arm(Timer::Client(id), client.deadline);
        } else if client.phase == Phase::Handshake {
            self.dismiss(
                id,
                &Notice::general(code::CONNECTION_FORCED, "the handshake outlasted limits.handshake_timeout"),
            );
            self.leave(id, Phase::Done);
        } else if client.phase != Phase::Draining {
            self.hang_up(id);
        }
        self.check_wait(id);
        let client = &mut self.census.clients[id];
        if client.slowed_until > self.now {
            self.timers.arm(Timer::Client(id), client.slowed_until);
        } else if std::mem::take(&mut client.slowed_until) > Time::ZERO {
            self.wake(id);
        }
        self.work.push_back(Work::Client(id));
    }
}

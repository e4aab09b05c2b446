//! An application's connection to the proxy, and whatever concerns all of its channels at once.

mod channels;
pub mod handover;
mod handshake;
pub mod input;
mod registration;
pub mod restore;
pub mod setbacks;
pub mod transfer;

use std::time::Duration;

pub use channels::{Channels, Env};
use handshake::{HANDSHAKE_FRAME_MAX, Handshake, Outcome, Parties};
use registration::Registration;

use crate::channel::handlers::{lane_loss, moves};
use crate::channel::{self, Channel, Escalation, Pin};
use crate::close_reason::CloseReason;
use crate::context::Context;
use crate::frame::{Method, code};
use crate::history::{Event, Kind};
use crate::id::{ChannelId, ClientId, Endpoint, LaneId, Task, Time};
use crate::link::{Links, Owner};
use crate::loss_log::Lost;
use crate::memory::Stall;
use crate::message::Unfinished;
use crate::policy::{ClientInfo, CloseOrigin, Exposure, Login, Peer};
use crate::pool::Pools;
use crate::rabbitmq::{HEARTBEAT_TIMEOUT, crashes_on_forced_close_in_handshake};
use crate::recovery::{Recovery, Replay};
use crate::session::{Phase, Session, Wait};
use crate::socket::{Action, Socket};

/// Nothing wakes a client when its last confirm arrives, so at a shutdown it is asked this often.
const DRAIN_POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stream {
    Readable,
    /// Its input cannot be parsed any further.
    Garbled,
    Closed,
}

pub struct Client {
    session: Session,
    stream: Stream,
    /// Its socket is to end as a lost one does.
    is_cut_off: bool,
    accepted_at: Time,
    registration: Registration,
    handshake: Option<Box<Handshake>>,
    replay: Option<Box<Replay>>,
}

impl Client {
    pub fn accept(id: ClientId, peer: Peer, cx: &mut Context) -> Self {
        let info = ClientInfo { id: cx.shared.next_id(), peer, ..ClientInfo::default() };
        let socket = Socket::new(Endpoint::Client(id), HANDSHAKE_FRAME_MAX);
        let session = Session::new(id, info, socket, cx.now, cx.after(cx.limits().handshake_timeout));
        session.review_at(session.deadline(), cx);
        cx.metrics().clients.inc();
        cx.metrics().clients_accepted.inc();
        Self {
            session,
            stream: Stream::Readable,
            is_cut_off: false,
            accepted_at: cx.now,
            registration: Registration::default(),
            handshake: Some(Box::default()),
            replay: None,
        }
    }

    #[inline]
    pub fn session(&self) -> &Session {
        &self.session
    }

    #[inline]
    pub fn session_mut(&mut self) -> &mut Session {
        &mut self.session
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        self.stream != Stream::Closed
    }

    #[inline]
    pub fn is_in_handshake(&self) -> bool {
        self.handshake.is_some()
    }

    pub fn is_known_to_policy(&self) -> bool {
        self.registration.is_announced()
    }

    /// A count of its queues is under way, or a recovery leaves no room for one.
    pub fn is_counting(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| !replay.only_resubscribes())
    }

    pub fn is_replaying(&self) -> bool {
        self.replay.is_some()
    }

    pub fn accepted_at(&self) -> Time {
        self.accepted_at
    }

    pub fn buffered_bytes(&self) -> usize {
        let handshake = self.handshake.as_ref().map_or(0, |handshake| handshake.buffered_bytes());
        self.session.socket().buffered_bytes() + self.session.usage().total() + handshake
    }

    #[inline]
    pub fn may_read(&self, links: &Links, cx: &Context) -> bool {
        match self.session.phase() {
            Phase::Handshake => !self.handshake.as_ref().is_some_and(|handshake| handshake.is_full()),
            Phase::Draining => false,
            Phase::ClosedByClient | Phase::ClosedByProxy | Phase::Done => true,
            Phase::Open | Phase::ClosedByShutdown => {
                let is_last_call = self.session.recovery().is_some_and(Recovery::is_reading_last);
                self.session.usage().has_room(cx.limits(), is_last_call) && !links.is_stalling(&self.session, cx)
            }
        }
    }

    /// It has sent whole commands that could not be run yet.
    pub fn has_input_waiting(&self) -> bool {
        (self.session.phase().has_live_channels() && self.session.usage().backlog() > 0)
            || self.handshake.as_ref().is_some_and(|it| it.has_input_waiting())
    }

    pub fn unfinished(&self) -> Unfinished {
        let messages = self.handshake.as_ref().map_or(self.session.usage().unfinished(), |it| it.unfinished());
        self.session.socket().unfinished(messages)
    }

    /// It is not being read because a broker would not take its message, and is told so.
    pub fn wait_as_publisher(&mut self, env: &mut Env) {
        self.session.block_if_held(env.cx);
        if let Some(pool) = self.session.membership().pool().filter(|&pool| env.pools[pool].alarm().is_on()) {
            env.pools[pool].alarm_mut().wait(&mut self.session, env.cx);
        }
    }

    /// The state that closing it would free.
    pub fn state_weight(&self, channels: &Channels) -> usize {
        self.session.state_weight()
            + self.replay.as_ref().map_or(0, |replay| replay.weight())
            + channels.of(&self.session).map(Channel::state_weight).sum::<usize>()
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.session.socket().recount() + self.handshake.as_ref().map_or(0, |it| it.weight())
    }

    /// The way into one of its channels. What that needs done to the whole client follows at once.
    #[inline(always)]
    pub fn with_channel<T>(
        &mut self,
        id: ChannelId,
        env: &mut Env,
        act: impl FnOnce(&mut Channel, &mut channel::Env) -> T,
    ) -> T {
        let (result, escalation) = env.enter_channel(id, &mut self.session, act);
        if let Some(escalation) = escalation {
            self.escalate(id, escalation, env);
        }
        result
    }

    pub fn with_each_channel(&mut self, env: &mut Env, mut act: impl FnMut(&mut Channel, &mut channel::Env)) {
        for id in self.session.channels().iter().collect::<Vec<_>>() {
            self.with_channel(id, env, &mut act);
        }
    }

    #[cold]
    fn escalate(&mut self, id: ChannelId, escalation: Escalation, env: &mut Env) {
        match escalation {
            Escalation::Close(reason) => self.close(&reason, env),
            Escalation::CloseAndRelease(reason) => {
                self.close(&reason, env);
                self.with_channel(id, env, Channel::release);
            }
            Escalation::CloseAndFail(reason, channel_reason) => {
                self.close(&reason, env);
                self.with_channel(id, env, |channel, env| channel.fail(channel_reason, CloseOrigin::Broker, env));
            }
            Escalation::GiveUp(reason) => self.give_up(&reason, env),
            Escalation::PinAllChannels => self.pin_all_channels(env),
        }
    }

    fn pin_all_channels(&mut self, env: &mut Env) {
        self.with_each_channel(env, |channel, env| moves::pin_with_consumers(channel, Pin::Connection, env));
    }

    pub fn remove_channel(&mut self, id: ChannelId, env: &mut Env) {
        let Some(mut channel) = env.channels.remove(id) else { return };
        channel.drop_unfinished_message(self.session.usage_mut());
        self.session.channels_mut().remove(channel.number(), id, channel.placement().has_lasting_pin());
        env.cx.timers.cancel(Task::Channel(id));
        env.cx.metrics().channels.dec();
        if channel.is_kept() && !self.session.channels().has_kept() {
            self.session.wake(env.cx);
        }
        env.cx.schedule(Task::Client(self.session.id()));
    }

    /// Parts a lane from the channel or the replay that owns it.
    pub fn detach_lane(&mut self, lane: LaneId, env: &mut Env) {
        if let Some(Owner::Channel(id) | Owner::Parked(id)) = env.pools.links()[lane].owner() {
            return self.with_channel(id, env, |channel, env| channel.detach(lane, env));
        }
        self.replay.iter_mut().for_each(|replay| replay.forget_lane(lane));
        env.pools.links_mut().detach(lane, &mut self.session, env.cx);
    }

    pub fn send_secret(&mut self, env: &mut Env) {
        if let Some(pool) = self.session.membership().pool() {
            let (pool, links) = env.pools.with_links(pool);
            pool.send_secret(&mut self.session, links, env.cx);
        }
    }

    pub fn receive_handshake(&mut self, bytes: &[u8], env: &mut Env) {
        self.run_handshake(env, |handshake, with| handshake.receive(bytes, with));
    }

    pub fn log_in_as_caller(&mut self, name: &str, login: &Login, env: &mut Env) {
        self.run_handshake(env, |handshake, with| {
            handshake.log_in_as_caller(name, login, with).map_or_else(Outcome::Refused, |()| Outcome::Pending)
        });
    }

    /// Once the connection is open, returns what the client has sent ahead of that.
    pub fn advance_handshake(&mut self, env: &mut Env) -> Option<Vec<u8>> {
        self.run_handshake(env, Handshake::advance)
    }

    fn run_handshake(
        &mut self,
        env: &mut Env,
        step: impl FnOnce(&mut Handshake, &mut Parties) -> Outcome,
    ) -> Option<Vec<u8>> {
        let (session, registration) = (&mut self.session, &mut self.registration);
        match step(self.handshake.as_mut()?, &mut Parties { session, registration, pools: env.pools, cx: env.cx }) {
            Outcome::Pending => {}
            Outcome::Opened => return self.handshake.take().map(|handshake| handshake.into_input()),
            Outcome::ClosedByClient => self.enter(Phase::ClosedByClient, env),
            Outcome::WrongProtocol => self.enter(Phase::Done, env),
            Outcome::Refused(reason) => {
                if reason.reply.code == code::FRAME_ERROR {
                    self.stream = Stream::Garbled;
                }
                self.close(&reason, env);
            }
        }
        None
    }

    /// A broker has refused its token under the token's subject. True if it is to try the name that it gave.
    pub fn withdraw_login(&mut self, env: &mut Env) -> bool {
        let has_other_name = self.handshake.as_ref().is_some_and(|handshake| handshake.has_other_name());
        if has_other_name {
            self.session.membership_mut().stop_waiting(Wait::Shared);
            self.registration.withdraw(self.session.info(), env.cx);
        }
        has_other_name
    }

    pub fn try_other_name(&mut self, env: &mut Env) {
        self.run_handshake(env, |handshake, with| {
            handshake.try_other_name(with).map_or_else(Outcome::Refused, |()| Outcome::Pending)
        });
    }

    /// For a login that no broker could be asked about.
    pub fn refuse_login(&mut self, reason: &CloseReason, env: &mut Env) {
        if env.pools.admits_in_outage(&self.session, env.cx)
            || self.handshake.as_mut().is_some_and(|handshake| handshake.postpone_refusal(reason))
        {
            self.session.membership_mut().stop_waiting(Wait::Shared);
            env.cx.schedule(Task::Client(self.session.id()));
        } else {
            self.give_up(reason, env);
        }
    }

    /// Sends connection.close. What the client sent before is still passed on.
    pub fn close(&mut self, reason: &CloseReason, env: &mut Env) {
        self.close_into(Phase::ClosedByProxy, reason, env);
    }

    /// Tells the client of a loss. A library that is not reading learns of it at its next write, as it would on a
    /// direct connection, so the socket is reset without waiting for close-ok.
    pub fn cut_off(&mut self, reason: &CloseReason, env: &mut Env) {
        let was_live = self.session.phase().has_live_channels();
        self.close(reason, env);
        if was_live && reason.reply.code == code::CONNECTION_FORCED {
            self.is_cut_off = true;
            self.enter(Phase::Done, env);
        }
    }

    fn close_into(&mut self, phase: Phase, reason: &CloseReason, env: &mut Env) {
        match self.session.phase() {
            Phase::ClosedByProxy | Phase::Done => return,
            Phase::ClosedByShutdown => return self.enter(Phase::ClosedByProxy, env),
            _ => {}
        }
        let (code, text, info) = (reason.reply.code, &reason.reply.text, self.session.info());
        if info.is_caller || code == code::CONNECTION_FORCED || (code == code::ACCESS_REFUSED && self.session.is_held())
        {
            // Outages and shutdowns close clients by the thousand, and log for themselves.
            tracing::debug!(client = info.id, code, reason = %text, "closing a client");
        } else {
            let address = info.peer.address.map(tracing::field::display);
            tracing::warn!(client = info.id, address, user = %info.user, code, reason = %text, "closing a client");
        }
        self.session.record(Event::replying(Kind::Close, &reason.reply), env.cx);
        let label = if (200..600).contains(&code) { code.to_string() } else { "other".into() };
        env.cx.metrics().clients_closed.with_label_values(&[label]).inc_by((!info.is_caller).into());
        let would_crash =
            code == code::CONNECTION_FORCED && crashes_on_forced_close_in_handshake(self.session.property("product"));
        if self.handshake.as_ref().is_some_and(|handshake| !handshake.has_header() || would_crash) {
            return self.enter(Phase::Done, env);
        }
        self.session.send(0, &reason.connection_close(), env.cx);
        self.enter(phase, env);
    }

    /// Closes a client for which no link can be had, and drops what was waiting for one.
    pub fn give_up(&mut self, reason: &CloseReason, env: &mut Env) {
        let info = self.session.info();
        if reason.reply.code == code::ACCESS_REFUSED
            && let Some((broker_user, _)) = info.names.as_ref().and_then(|names| names.login.as_ref())
        {
            // The client's own password is good, and some libraries never try again after a 403.
            let detail = "the broker refused the login that a plugin gave this client";
            if !self.session.is_held() {
                tracing::warn!(client = info.id, user = %info.user, %broker_user, "{detail}");
            }
            self.cut_off(&CloseReason::general(code::CONNECTION_FORCED, detail), env);
        } else {
            self.cut_off(reason, env);
        }
        self.end_recovery("failed", env);
        self.session.membership_mut().stop_waiting(Wait::Shared);
        self.session.membership_mut().stop_waiting(Wait::Private);
        self.with_each_channel(env, |channel, env| channel.abandon_if_stranded(&reason.reply.text, env));
    }

    /// Reports what will be lost because the process is about to exit.
    pub fn abandon(&mut self, env: &mut Env) {
        let reason = shutdown_reason();
        self.close(&reason, env);
        self.with_each_channel(env, |channel, env| {
            let mut exposure = Exposure::default();
            channel.placement().lanes().for_each(|lane| lane_loss::expose(channel, lane, env.links, &mut exposure));
            env.cx.losses.add(Lost::PublishesInDoubt, exposure.unconfirmed, env.session.info().id, &reason.reply.text);
            channel.abandon(&reason.reply.text, env);
        });
    }

    /// Closes the client to get back the memory that it holds.
    pub fn shed(&mut self, stall: Option<Stall>, env: &mut Env) {
        let what = match stall {
            Some(Stall::Sending) => "has stopped in the middle of a message",
            Some(Stall::Reading) => "does not read what it is sent",
            Some(Stall::Waiting) => "has waited too long for the rest of a message",
            None => "holds the most channels, consumers, declares and deliveries",
        };
        let detail = format_args!("limits.buffer_total is used up, and this client {what}");
        self.close(&CloseReason::general(code::RESOURCE_ERROR, detail), env);
        self.with_each_channel(env, |channel, env| {
            channel.placement().lanes().for_each(|lane| env.links.discard_message(lane))
        });
        if stall == Some(Stall::Reading) {
            self.hang_up(env);
        } else if stall.is_some() {
            self.stream = Stream::Garbled;
            self.session.socket_mut().drop_partial();
        }
    }

    /// Gives its confirms in flight until `deadline` to arrive.
    pub fn shut_down(&mut self, deadline: Time, env: &mut Env) {
        if self.session.info().is_caller {
            // What other clients have sent may wait for its calls. It leaves when those are over.
        } else if self.is_in_handshake() || self.session.is_held() {
            self.give_up(&shutdown_reason(), env);
        } else if self.session.phase() == Phase::Open {
            self.session.lifecycle_mut().drain(deadline);
            self.with_each_channel(env, Channel::stop_consumers);
            env.cx.schedule(Task::Client(self.session.id()));
        }
    }

    /// Enters one of the phases after a close, and starts to free what the client has.
    fn enter(&mut self, phase: Phase, env: &mut Env) {
        let ends_channels = self.session.lifecycle_mut().close(phase, env.cx.now);
        if self.handshake.take().is_some() {
            self.session.membership_mut().stop_waiting(Wait::Shared);
        }
        self.session.review_at(self.session.deadline(), env.cx);
        env.cx.schedule(Task::Client(self.session.id()));
        env.pools.links_mut().resume_reading(&mut self.session, env.cx);
        if !ends_channels {
            return;
        }
        // It gets nothing back. Its held publishes still need the queues and exchanges that would have outlived it.
        if env.channels.have_waiting_publishes(&self.session) {
            self.session.journal_mut().into_iter().for_each(|journal| journal.abandon_own_queues());
        } else {
            self.end_replay(env);
            self.session.recovery_mut().into_iter().for_each(Recovery::skip_replay);
        }
        self.with_each_channel(env, Channel::close_with_connection);
    }

    /// Drops the socket without another word.
    pub fn hang_up(&mut self, env: &mut Env) {
        if self.is_connected() {
            let end = if self.is_cut_off { Action::Reset } else { Action::Close };
            env.cx.actions.push_back(end(Endpoint::Client(self.session.id())));
            self.disconnected(env);
        }
    }

    /// Its socket has ended at the other end.
    pub fn vanish(&mut self, reason: &str, env: &mut Env) {
        if self.session.is_open() {
            let reason = format!("the client's socket ended without connection.close: {reason}");
            self.session.record(Event::new(Kind::Disconnect, &reason), env.cx);
        }
        self.disconnected(env);
    }

    fn disconnected(&mut self, env: &mut Env) {
        if std::mem::replace(&mut self.stream, Stream::Closed) != Stream::Closed {
            self.session.socket_mut().close();
            env.cx.metrics().clients.dec();
            self.enter(Phase::Done, env);
        }
    }

    /// Says whether that interrupted a recovery's replay.
    fn end_replay(&mut self, env: &mut Env) -> bool {
        let Some(replay) = self.replay.take() else { return false };
        if let Some(lane) = replay.lane() {
            self.detach_lane(lane, env);
            env.pools.links_mut().close_lane(lane, env.cx);
        }
        replay.is_recovery()
    }

    /// `outcome` is a label of `amqplug_recoveries_total`.
    pub fn end_recovery(&mut self, outcome: &str, env: &mut Env) -> Option<Box<Recovery>> {
        self.end_replay(env);
        let recovery = self.session.take_recovery()?;
        let outcome = if recovery.only_keeps_publishes() { "failed" } else { outcome };
        env.cx.metrics().recoveries.with_label_values(&[outcome]).inc();
        Some(recovery)
    }

    /// Takes its close as far as it can go. True once nothing is left of it.
    pub fn advance_close(&mut self, env: &mut Env) -> bool {
        let has_link = self.session.membership().private_link().is_some();
        let (is_freed, has_numbers) =
            (self.session.channels().is_empty() && !has_link, self.session.channels().numbered() > 0);
        match self.session.phase() {
            Phase::Draining
                if env.cx.now >= self.session.deadline()
                    || !env.channels.any(&self.session, |channel| !channel.is_quiet()) =>
            {
                self.close_into(Phase::ClosedByShutdown, &shutdown_reason(), env);
            }
            Phase::Draining => self.session.review_at(env.cx.now + DRAIN_POLL, env.cx),
            Phase::ClosedByClient if !has_link && !has_numbers => self.send_close_ok(env),
            Phase::Done if !self.is_connected() => return is_freed,
            Phase::Done if self.session.socket().unsent() == 0 => self.hang_up(env),
            _ => {}
        }
        false
    }

    fn send_close_ok(&mut self, env: &mut Env) {
        self.session.send(0, &Method::ConnectionCloseOk {}, env.cx);
        self.enter(Phase::Done, env);
    }

    pub fn forget(self, pools: &mut Pools, cx: &mut Context) {
        cx.timers.cancel(Task::Client(self.session.id()));
        self.registration.end(self.session.info(), cx);
        pools.part(&self.session, cx);
        tracing::debug!(client = self.session.info().id, "client gone");
    }

    /// Sends the heartbeat that is due. False if the client has missed its own, and has been dropped.
    pub fn run_heartbeat(&mut self, env: &mut Env) -> bool {
        if !self.is_connected() || self.session.phase() == Phase::Done {
            return true;
        }
        self.session.socket_mut().tick(&mut env.cx.actions, env.cx.now);
        if self.session.socket().silent_for() >= HEARTBEAT_TIMEOUT && self.session.phase().expects_heartbeats() {
            tracing::warn!(client = self.session.info().id, "missed heartbeats from a client");
            self.session.record(Event::new(Kind::Close, "missed heartbeats from the client"), env.cx);
            self.hang_up(env);
            return false;
        }
        self.session.review_at(self.session.socket().next_tick(), env.cx);
        true
    }

    /// Ends a phase that has outlasted its deadline.
    pub fn run_deadline(&mut self, env: &mut Env) {
        match self.session.phase() {
            _ if env.cx.now < self.session.deadline() => self.session.review_at(self.session.deadline(), env.cx),
            Phase::Handshake => {
                let detail = "the handshake outlasted limits.handshake_timeout";
                self.close(&CloseReason::general(code::CONNECTION_FORCED, detail), env);
                self.enter(Phase::Done, env);
            }
            Phase::Draining => {}
            _ => self.hang_up(env),
        }
    }
}

fn shutdown_reason() -> Box<CloseReason> {
    CloseReason::general(code::CONNECTION_FORCED, "the proxy is shutting down")
}

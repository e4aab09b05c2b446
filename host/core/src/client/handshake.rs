//! A client's way from its protocol header to connection.open-ok.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Client, Notice, Phase};
use crate::buffer::Charge;
use crate::frame::{Frame, Kind, MIN_FRAME_MAX, Method, PROTOCOL_HEADER, Parsed, Table, Value, code};
use crate::policy::{ClientInfo, LoginVerdict, Peer};
use crate::pool::Login;
use crate::socket::Socket;
use crate::timers::Timer;
use crate::{ClientId, Core, Endpoint, Group, Policy, Settings, Time, Work};

/// What libraries from before AMQP 0-9-1 send; RabbitMQ answers it all the same.
const OLD_PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";
/// Far above the 4096 of the specification, because a password can be an OAuth token.
const HANDSHAKE_FRAME_MAX: u32 = 128 * 1024;
/// Client properties are kept for as long as the client stays.
const MOST_PROPERTY_BYTES: usize = 32 * 1024;
/// Sockets past `limits.clients` that are kept for long enough to be told why they are refused.
const REFUSAL_ROOM: usize = 1024;

#[derive(Default)]
pub struct Handshake {
    pub step: Step,
    /// Everything that has been read and not yet handled.
    input: Vec<u8>,
    pub(super) charge: Charge,
    user: Vec<u8>,
    password: Vec<u8>,
    heartbeat: u16,
    /// The answer to its connection.open, if that is already known.
    refusal: Option<Box<Notice>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Step {
    #[default]
    Header,
    /// Waits for a broker's properties, until this time.
    Greeting(Time),
    StartOk,
    /// Waits for the broker to check its password.
    Password,
    TuneOk,
    Open,
    /// Waits for a plugin's delay to end at this time, and for the broker to accept the login.
    Login(Time),
}

impl Handshake {
    /// It has not said which protocol it speaks, so it cannot be sent a frame.
    pub fn is_mute(&self) -> bool {
        self.step == Step::Header
    }

    /// A client may send ahead of our answers, but only so much.
    pub fn is_full(&self) -> bool {
        self.input.len() > 2 * HANDSHAKE_FRAME_MAX as usize
    }
}

impl<P: Policy> Core<P> {
    pub fn accept(&mut self, peer: Peer) -> ClientId {
        let info = ClientInfo { id: self.shared.last_id.fetch_add(1, Relaxed) + 1, peer, ..ClientInfo::default() };
        let (number, deadline) = (info.id, self.after(self.settings.limits.handshake_timeout));
        let id = self.census.clients.insert_with_key(|id| {
            Client::new(Socket::new(Endpoint::Client(id), HANDSHAKE_FRAME_MAX), info, self.now, deadline)
        });
        self.census.client_index.insert(number, id);
        self.timers.arm(Timer::Client(id), deadline);
        self.shared.metrics.clients.inc();
        self.shared.metrics.clients_accepted.inc();
        if self.stopping || self.census.clients.len() > self.settings.limits.clients.saturating_add(REFUSAL_ROOM) {
            self.hang_up(id);
            self.run();
        }
        id
    }

    pub(crate) fn handshake_input(&mut self, id: ClientId, bytes: &[u8]) {
        let Some(handshake) = &mut self.census.clients[id].handshake else { return };
        let mut input = std::mem::take(&mut handshake.input);
        input.extend_from_slice(bytes);
        let mut rest = &input[..];
        loop {
            match self.handshake_step(id, rest) {
                Ok(Some(after)) => rest = after,
                Ok(None) => break,
                Err(notice) => {
                    self.census.clients[id].garbled = notice.reply.code == code::FRAME_ERROR;
                    self.dismiss(id, &notice);
                    break;
                }
            }
        }
        if let Some(handshake) = &mut self.census.clients[id].handshake {
            input.drain(..input.len() - rest.len());
            handshake.charge.set(input.len());
            handshake.input = input;
        }
    }

    /// Handles the next thing in `bytes` and returns the rest, or None to wait.
    fn handshake_step<'a>(&mut self, id: ClientId, bytes: &'a [u8]) -> Result<Option<&'a [u8]>, Box<Notice>> {
        let step = match &self.census.clients[id].handshake {
            Some(handshake) => handshake.step,
            None => return Ok(None),
        };
        match step {
            Step::Header => return Ok(self.protocol_header(id, bytes)),
            Step::Greeting(_) | Step::Password | Step::Login(_) => return Ok(None),
            Step::StartOk | Step::TuneOk | Step::Open => {}
        }
        let parsed = Frame::parse(bytes, HANDSHAKE_FRAME_MAX).map_err(|why| Notice::general(code::FRAME_ERROR, why))?;
        let Parsed::Frame(frame, rest) = parsed else { return Ok(None) };
        if frame.kind == Kind::Heartbeat {
            return Ok(Some(rest));
        }
        if frame.kind != Kind::Method || frame.channel != 0 {
            return Err(Notice::general(code::UNEXPECTED_FRAME, "expected a method on channel 0 during the handshake"));
        }
        let method = self.parse_method(frame.payload)?;
        self.tap_from_client(id, 0, frame.payload, None);
        match (step, method) {
            (Step::StartOk, Method::ConnectionStartOk { properties, mechanism, response, .. }) => {
                self.start_ok(id, properties, mechanism, response)?;
            }
            (Step::TuneOk, Method::ConnectionTuneOk { channel_max, frame_max, heartbeat }) => {
                self.tune_ok(id, channel_max, frame_max, heartbeat)?;
            }
            (Step::Open, Method::ConnectionOpen { vhost, .. }) => self.log_in(id, vhost)?,
            (_, Method::ConnectionClose { .. }) => self.leave(id, Phase::Leaving),
            _ => return Err(Notice::error(code::COMMAND_INVALID, method.id(), "unexpected method in the handshake")),
        }
        Ok(Some(rest))
    }

    fn set_step(&mut self, id: ClientId, step: Step) {
        if let Some(handshake) = &mut self.census.clients[id].handshake {
            handshake.step = step;
        }
    }

    fn protocol_header<'a>(&mut self, id: ClientId, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (header, rest) = bytes.split_first_chunk()?;
        if header != PROTOCOL_HEADER && header != OLD_PROTOCOL_HEADER {
            let client = &mut self.census.clients[id];
            tracing::info!(client = client.info.id, header = %header.escape_ascii(), "a client does not speak AMQP 0-9-1");
            client.socket.send_bytes(&mut self.actions, PROTOCOL_HEADER);
            self.leave(id, Phase::Done);
            return None;
        }
        if self.greeting.is_known() {
            self.greet(id);
        } else {
            // The other half is left for the login, which takes over the same dial.
            let patience = self.settings.pool.connect_timeout.min(self.settings.limits.handshake_timeout) / 2;
            self.set_step(id, Step::Greeting(self.after(patience)));
            self.timers.arm(Timer::Client(id), self.after(patience));
            self.await_greeting(id);
        }
        Some(rest)
    }

    pub(crate) fn greet(&mut self, id: ClientId) {
        let properties = self.greeting.properties();
        let start = Method::ConnectionStart {
            major: 0,
            minor: 9,
            properties: Table(&properties),
            mechanisms: b"AMQPLAIN PLAIN",
            locales: b"en_US",
        };
        self.send_to_client(id, 0, &start);
        self.set_step(id, Step::StartOk);
    }

    fn start_ok(
        &mut self,
        id: ClientId,
        properties: Table,
        mechanism: &[u8],
        response: &[u8],
    ) -> Result<(), Box<Notice>> {
        let (user, password) = credentials(mechanism, response)?;
        if properties.0.len() > MOST_PROPERTY_BYTES {
            return Err(Notice::general(code::RESOURCE_ERROR, "the client properties are longer than 32 KiB"));
        }
        let (client, limits) = (&mut self.census.clients[id], &self.settings.limits);
        let one_more = |count| (count < limits.clients).then_some(count + 1);
        client.counted = self.shared.clients.fetch_update(Relaxed, Relaxed, one_more).is_ok();
        if !client.counted {
            let detail = format!("the proxy has {} clients, the most that limits.clients allows", limits.clients);
            return Err(Notice::general(code::RESOURCE_ERROR, detail));
        }
        let can = |name| matches!(properties.get("capabilities"), Some(Value::Table(all)) if all.get(name) == Some(Value::Bool(true)));
        client.understands_cancel = can("consumer_cancel_notify");
        client.understands_blocked = can("connection.blocked");
        let info = Arc::make_mut(&mut client.info);
        info.user = String::from_utf8_lossy(user).into();
        info.properties = properties.0.into();
        if let Some(handshake) = &mut client.handshake {
            (handshake.user, handshake.password, handshake.step) = (user.to_vec(), password.to_vec(), Step::Password);
        }
        // Libraries tell a wrong password from other failures by when it is refused. It can be
        // checked this early only if neither the vhost nor a plugin has a say in who is asked.
        match &self.settings.groups[..] {
            [group] if !self.interests.logins => {
                check_guest(&client.info, group, &self.settings)?;
                client.deadline = Time::MAX;
                let (user, password) = (user.to_vec(), password.to_vec());
                self.join_pool(id, Login { group: group.name.clone(), vhost: None, user, password });
                self.work.push_back(Work::Client(id));
            }
            _ => self.tune(id),
        }
        Ok(())
    }

    fn tune(&mut self, id: ClientId) {
        let limits = &self.settings.limits;
        let (channel_max, frame_max, heartbeat) = (limits.channels_per_client, limits.frame_size, limits.heartbeat);
        // The time that the broker took is not the client's.
        let deadline = self.after(limits.handshake_timeout);
        let client = &mut self.census.clients[id];
        client.deadline = client.deadline.min(deadline);
        client.socket.resume(&mut self.actions);
        self.timers.arm(Timer::Client(id), deadline);
        self.send_to_client(id, 0, &Method::ConnectionTune { channel_max, frame_max, heartbeat });
        self.set_step(id, Step::TuneOk);
    }

    /// For a login that no broker could be asked about. It is told at connection.open, since
    /// libraries take an earlier close for a wrong password.
    pub(crate) fn refuse_login(&mut self, id: ClientId, notice: &Notice) {
        let client = &mut self.census.clients[id];
        match client.handshake.as_mut().filter(|handshake| handshake.step == Step::Password) {
            Some(handshake) => {
                (handshake.refusal, client.wait.shared) = (Some(Box::new(notice.clone())), false);
                self.work.push_back(Work::Client(id));
            }
            None => self.give_up(id, notice),
        }
    }

    fn tune_ok(&mut self, id: ClientId, channel_max: u16, frame_max: u32, heartbeat: u16) -> Result<(), Box<Notice>> {
        let (client, limits) = (&mut self.census.clients[id], &self.settings.limits);
        let frame_max = if frame_max == 0 { limits.frame_size } else { frame_max };
        if !(MIN_FRAME_MAX..=limits.frame_size).contains(&frame_max) {
            let detail = format!("frame_max {frame_max} is not between {MIN_FRAME_MAX} and {}", limits.frame_size);
            return Err(Notice::general(code::NOT_ALLOWED, detail));
        }
        client.socket.frame_max = frame_max;
        client.channel_max = limits.channels_per_client.min(if channel_max == 0 { u16::MAX } else { channel_max });
        if let Some(handshake) = &mut client.handshake {
            (handshake.heartbeat, handshake.step) = (heartbeat, Step::Open);
        }
        Ok(())
    }

    fn log_in(&mut self, id: ClientId, vhost: &[u8]) -> Result<(), Box<Notice>> {
        let client = &mut self.census.clients[id];
        Arc::make_mut(&mut client.info).vhost = String::from_utf8_lossy(vhost).into();
        if let Some(refusal) = client.handshake.as_mut().and_then(|handshake| handshake.refusal.take()) {
            return Err(refusal);
        }
        client.announced = true;
        let (delay, routed) = match self.policy.login(&client.info) {
            LoginVerdict::Allow { delay, group } => (delay.min(self.settings.limits.max_hold), group),
            LoginVerdict::Refuse(reply) => return Err(Notice::of(reply)),
        };
        let name = routed.as_deref().unwrap_or_else(|| self.settings.group_name_for(&client.info.vhost));
        let Some(group) = self.settings.group(name) else {
            return Err(Notice::general(code::NOT_ALLOWED, format!("there is no upstream group '{name}'")));
        };
        check_guest(&client.info, group, &self.settings)?;
        let Some(handshake) = &mut client.handshake else { return Ok(()) };
        let (user, password) = (std::mem::take(&mut handshake.user), std::mem::take(&mut handshake.password));
        handshake.step = Step::Login(self.now + delay);
        // From here the dial's own deadline applies.
        client.deadline = Time::MAX;
        client.socket.start_heartbeat(handshake.heartbeat, self.now);
        let login = Login { group: group.name.clone(), vhost: Some(vhost.to_vec()), user, password };
        self.join_pool(id, login);
        self.work.push_back(Work::Client(id));
        Ok(())
    }

    /// Moves on a handshake that waits for the broker or for a time.
    pub(crate) fn advance_handshake(&mut self, id: ClientId) {
        let client = &self.census.clients[id];
        let admitted = self.pool_of(id).is_some_and(|pool| pool.admits(self.now));
        let refused = client.handshake.as_ref().is_some_and(|handshake| handshake.refusal.is_some());
        match client.handshake.as_ref().map(|handshake| handshake.step) {
            Some(Step::Greeting(until)) if self.now >= until || !self.greeting.is_awaited() => {
                self.greet(id);
                self.handshake_input(id, &[]);
            }
            Some(Step::Greeting(until) | Step::Login(until)) if self.now < until => {
                self.timers.arm(Timer::Client(id), until)
            }
            Some(Step::Password) if admitted || refused => {
                self.census.clients[id].wait.shared = false;
                self.tune(id);
                self.handshake_input(id, &[]);
            }
            Some(Step::Login(_)) if admitted => self.admit(id),
            Some(Step::Password | Step::Login(_)) => self.wait_for_shared(id),
            _ => {}
        }
    }

    fn admit(&mut self, id: ClientId) {
        // The login's own dial may be the first to show that the broker is on this machine.
        let group = self.pool_of(id).and_then(|pool| self.settings.group(&pool.login.group));
        if let Some(Err(notice)) = group.map(|group| check_guest(&self.census.clients[id].info, group, &self.settings))
        {
            return self.dismiss(id, &notice);
        }
        let client = &mut self.census.clients[id];
        let Some(handshake) = client.handshake.take() else { return };
        client.phase = Phase::Open;
        client.socket.resume(&mut self.actions);
        self.timers.cancel(Timer::Client(id));
        self.timers.arm(Timer::Client(id), client.socket.next_tick());
        if client.slowed_until > Time::ZERO {
            self.timers.arm(Timer::Client(id), client.slowed_until);
        }
        let info = &client.info;
        tracing::debug!(client = info.id, user = %info.user, vhost = %info.vhost, "client logged in");
        self.send_to_client(id, 0, &Method::ConnectionOpenOk { reserved: &[] });
        self.feed(Endpoint::Client(id), &handshake.input);
    }

    pub(crate) fn after(&self, wait: Duration) -> Time {
        self.now.saturating_add(wait)
    }
}

/// RabbitMQ lets `guest` in from its own machine only, and cannot see past a proxy on that machine.
fn check_guest(client: &ClientInfo, group: &Group, settings: &Settings) -> Result<(), Box<Notice>> {
    let remote = client.peer.address.is_some_and(|address| !address.ip().to_canonical().is_loopback());
    let looks_local = group.upstreams.iter().any(|upstream| upstream.loopback.load(Relaxed));
    if remote && looks_local && &*client.user == "guest" && !settings.auth.allow_remote_guest {
        let detail = "user 'guest' can only connect via localhost; see auth.allow_remote_guest";
        return Err(Notice::general(code::ACCESS_REFUSED, detail));
    }
    Ok(())
}

fn credentials<'a>(mechanism: &[u8], response: &'a [u8]) -> Result<(&'a [u8], &'a [u8]), Box<Notice>> {
    let found = match mechanism {
        b"PLAIN" => {
            let mut parts = response.splitn(3, |&byte| byte == 0).skip(1);
            parts.next().zip(parts.next())
        }
        b"AMQPLAIN" => Table(response).text("LOGIN").zip(Table(response).text("PASSWORD")),
        _ => {
            let detail =
                format!("unknown authentication mechanism '{}'; use PLAIN or AMQPLAIN", mechanism.escape_ascii());
            return Err(Notice::general(code::COMMAND_INVALID, detail));
        }
    };
    found.ok_or_else(|| Notice::general(code::SYNTAX_ERROR, "the login response lacks a user or a password"))
}

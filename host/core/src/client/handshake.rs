//! A client's way from its protocol header to connection.open-ok.

use std::hash::Hash;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::atomic::Ordering::Relaxed;

use super::registration::Registration;
use crate::charge::{self, Charge};
use crate::close_reason::{Checked, CloseReason};
use crate::context::Context;
use crate::frame::{Frame, Kind, MIN_FRAME_MAX, Method, PROTOCOL_HEADER, Parsed, Table, TableBuilder, Value, code};
use crate::id::{Task, Time};
use crate::message::Unfinished;
use crate::names::Names;
use crate::policy::{Admission, ClientInfo, Deferral, Direction, LoginVerdict};
use crate::pool::{Login, PoolKey, Pools};
use crate::rabbitmq::token::Claims;
use crate::rabbitmq::{LOOPBACK_USER, OLD_PROTOCOL_HEADER, errors};
use crate::session::{ChannelTable, Session, Wait};
use crate::settings::{Group, Settings};

/// Far above the 4096 of the specification, because a password can be an OAuth token.
pub const HANDSHAKE_FRAME_MAX: u32 = 128 * 1024;
/// Client properties are kept for as long as the client stays.
const MOST_PROPERTY_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Step {
    #[default]
    Header,
    /// Waits for a broker's properties, until this time.
    ServerProperties(Time),
    StartOk,
    /// Waits for the broker to check its password.
    Password,
    TuneOk,
    Open,
    /// Waits for a verdict that a plugin has deferred.
    Verdict,
    /// Waits for a plugin's delay to end at this time, and for the broker to accept the login.
    Login(Time),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Pending,
    Opened,
    ClosedByClient,
    /// It has been sent the header that we speak.
    WrongProtocol,
    Refused(Box<CloseReason>),
}

/// What a handshake works on.
pub struct Parties<'a> {
    pub session: &'a mut Session,
    pub registration: &'a mut Registration,
    pub pools: &'a mut Pools,
    pub cx: &'a mut Context,
}

/// Deliberately not `Debug`.
#[derive(Default)]
pub struct Handshake {
    step: Step,
    /// Everything that has been read and not yet handled.
    input: Vec<u8>,
    charge: Charge,
    user: Vec<u8>,
    /// The name that came with a token, while `user` is the token's subject.
    other_name: Option<Vec<u8>>,
    /// A broker has refused the token under its subject.
    has_changed_name: bool,
    password: Vec<u8>,
    heartbeat: u16,
    /// The answer to its connection.open, if that is already known.
    refusal: Option<Box<CloseReason>>,
    deferral: Option<Box<Deferral>>,
}

impl Handshake {
    /// Until it has said which protocol it speaks, it cannot be sent a frame.
    pub fn has_header(&self) -> bool {
        self.step != Step::Header
    }

    /// A client may send ahead of our answers, but only so much.
    pub fn is_full(&self) -> bool {
        self.input.len() > 2 * HANDSHAKE_FRAME_MAX as usize
    }

    pub fn buffered_bytes(&self) -> usize {
        self.input.len()
    }

    /// It has sent more than the handshake can take until a broker or a plugin has answered.
    pub fn has_input_waiting(&self) -> bool {
        !self.input.is_empty()
            && matches!(self.step, Step::ServerProperties(_) | Step::Password | Step::Verdict | Step::Login(_))
    }

    pub fn unfinished(&self) -> Unfinished {
        if self.input.is_empty() || self.has_input_waiting() {
            return Unfinished::default();
        }
        let missing = crate::frame::missing(&self.input).filter(|_| self.has_header()).unwrap_or(0);
        Unfinished { held: self.input.capacity(), missing }
    }

    pub fn weight(&self) -> usize {
        let login = self.user.len() + self.password.len() + self.other_name.as_ref().map_or(0, Vec::len);
        charge::allocation(self.input.capacity()) + login
    }

    /// What the client sent ahead of connection.open-ok.
    pub fn into_input(self) -> Vec<u8> {
        self.input
    }

    /// Libraries take a close before connection.open for a wrong password, so a login that no broker
    /// could be asked about is told only then. False if it can be told now.
    pub fn postpone_refusal(&mut self, reason: &CloseReason) -> bool {
        self.refusal = (self.step == Step::Password).then(|| Box::new(reason.clone()));
        self.refusal.is_some()
    }

    pub fn receive(&mut self, bytes: &[u8], with: &mut Parties) -> Outcome {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut rest = &input[..];
        let outcome = loop {
            match self.read(rest, with) {
                Ok(Continue(after)) => rest = after,
                Ok(Break(outcome)) => break outcome,
                Err(reason) => break Outcome::Refused(reason),
            }
        };
        input.drain(..input.len() - rest.len());
        input.shrink_to(2 * input.len());
        self.input = input;
        self.charge.set(self.weight());
        outcome
    }

    /// Handles the next thing in `bytes`, and goes on with the rest.
    fn read<'a>(&mut self, bytes: &'a [u8], with: &mut Parties) -> Checked<ControlFlow<Outcome, &'a [u8]>> {
        match self.step {
            Step::Header => return Ok(self.read_header(bytes, with)),
            Step::ServerProperties(_) | Step::Password | Step::Verdict | Step::Login(_) => {
                return Ok(Break(Outcome::Pending));
            }
            Step::StartOk | Step::TuneOk | Step::Open => {}
        }
        let parsed =
            Frame::parse(bytes, HANDSHAKE_FRAME_MAX).map_err(|why| CloseReason::general(code::FRAME_ERROR, why));
        let Parsed::Frame(frame, rest) = parsed? else { return Ok(Break(Outcome::Pending)) };
        if frame.kind == Kind::Heartbeat {
            return Ok(Continue(rest));
        }
        if frame.kind != Kind::Method || frame.channel != 0 {
            let detail = "expected a method on channel 0 during the handshake";
            return Err(CloseReason::general(code::UNEXPECTED_FRAME, detail));
        }
        let method = errors::parse_method(frame.payload, with.cx.limits().table_depth)?;
        with.session.tap(0, Direction::ToBroker, frame.payload, None, with.cx);
        match (self.step, method) {
            (Step::StartOk, Method::ConnectionStartOk { properties, mechanism, response, .. }) => {
                self.start_ok(properties, credentials(mechanism, response)?, with)?;
            }
            (Step::TuneOk, Method::ConnectionTuneOk { channel_max, frame_max, heartbeat }) => {
                self.tune_ok(channel_max, frame_max, heartbeat, with)?;
            }
            (Step::Open, Method::ConnectionOpen { vhost, .. }) => self.log_in(vhost, with)?,
            (_, Method::ConnectionClose { .. }) => return Ok(Break(Outcome::ClosedByClient)),
            _ => {
                let detail = "unexpected method in the handshake";
                return Err(CloseReason::error(code::COMMAND_INVALID, method.id(), detail));
            }
        }
        Ok(Continue(rest))
    }

    fn read_header<'a>(&mut self, bytes: &'a [u8], with: &mut Parties) -> ControlFlow<Outcome, &'a [u8]> {
        let Some((header, rest)) = bytes.split_first_chunk() else { return Break(Outcome::Pending) };
        if header != PROTOCOL_HEADER && header != OLD_PROTOCOL_HEADER {
            let client = with.session.info().id;
            tracing::info!(client, header = %header.escape_ascii(), "a client does not speak AMQP 0-9-1");
            with.session.socket_mut().send_bytes(&mut with.cx.actions, PROTOCOL_HEADER);
            return Break(Outcome::WrongProtocol);
        }
        if with.pools.server_properties().are_known() {
            self.send_start(with);
        } else {
            // The other half is left for the login, which takes over the same dial.
            let Settings { pool, limits, .. } = &*with.cx.settings;
            let until = with.cx.after(pool.connect_timeout.min(limits.handshake_timeout) / 2);
            self.step = Step::ServerProperties(until);
            with.session.review_at(until, with.cx);
            with.pools.await_server_properties(with.session.id(), with.cx);
        }
        Continue(rest)
    }

    fn send_start(&mut self, with: &mut Parties) {
        let properties = with.pools.server_properties().table();
        let (properties, mechanisms, locales) = (Table(&properties), b"AMQPLAIN PLAIN", b"en_US");
        with.session.send(0, &Method::ConnectionStart { major: 0, minor: 9, properties, mechanisms, locales }, with.cx);
        with.session.socket_mut().resume(&mut with.cx.actions);
        self.step = Step::StartOk;
    }

    fn start_ok(&mut self, properties: Table, (user, password): (&[u8], &[u8]), with: &mut Parties) -> Checked {
        if properties.0.len() > MOST_PROPERTY_BYTES {
            return Err(CloseReason::general(code::RESOURCE_ERROR, "the client properties are longer than 32 KiB"));
        }
        with.registration.count(with.cx)?;
        (self.user, self.password, self.step) = (user.to_vec(), password.to_vec(), Step::Password);
        // Under OAuth the name says nothing, and otherwise a token's claims say nothing. A broker that takes
        // the token under the name of its subject vouches for that subject either way.
        if let Some(claims) = Claims::of(password).filter(|it| it.user.as_bytes() != user)
            && !with.cx.settings.auth.trust_name_with_token
            && !with.cx.shared.named_tokens.get("", self.digest(with.cx))
        {
            self.other_name = Some(std::mem::replace(&mut self.user, claims.user.into()));
        }
        with.session.identify(&self.user, properties);
        // Libraries tell a wrong password from other failures by when it is refused. It can be
        // checked this early only if neither the vhost nor a plugin has a say in who is asked.
        match &with.cx.settings.clone().groups[..] {
            [group] if !with.cx.interests.logins => self.join_pool(group, None, with),
            _ => {
                self.send_tune(with);
                Ok(())
            }
        }
    }

    fn digest(&self, cx: &Context) -> impl Hash + use<> {
        let login = Login { group: "".into(), vhost: None, user: self.user.clone(), password: self.password.clone() };
        PoolKey::of(&login, cx.shared.login_salt)
    }

    pub fn has_other_name(&self) -> bool {
        self.other_name.is_some()
    }

    /// The broker has shown that it does not ignore names.
    pub fn try_other_name(&mut self, with: &mut Parties) -> Checked {
        let (Some(name), Some(pool)) = (self.other_name.take(), with.pools.of(with.session)) else { return Ok(()) };
        let (settings, Login { group, vhost, .. }) = (with.cx.settings.clone(), Login::clone(pool.login()));
        with.session.set_user(&name);
        (self.user, self.has_changed_name) = (name, true);
        self.charge.set(self.weight());
        match (vhost, settings.group(&group)) {
            (Some(_), _) => {
                with.session.set_names(Names::default());
                self.ask_policy(with)
            }
            (None, Some(group)) => self.join_pool(group, None, with),
            (None, None) => Err(CloseReason::general(code::CONNECTION_FORCED, "its upstream group was removed")),
        }
    }

    fn join_pool(&self, group: &Group, vhost: Option<&[u8]>, with: &mut Parties) -> Checked {
        let (user, password) = match with.session.info().names.as_ref().and_then(|names| names.login.clone()) {
            Some((user, password)) => (user.into(), password),
            None => (self.user.clone(), self.password.clone()),
        };
        check_guest(with.session.info(), &user, group, &with.cx.settings)?;
        let vhost = vhost.map(<[u8]>::to_vec);
        with.session.lifecycle_mut().suspend_deadline();
        with.pools.join(Login { group: group.name.clone(), vhost, user, password }, with.session, with.cx);
        with.cx.schedule(Task::Client(with.session.id()));
        Ok(())
    }

    fn send_tune(&mut self, Parties { session, cx, .. }: &mut Parties) {
        let limits = cx.limits();
        let (channel_max, frame_max, heartbeat) = (limits.channels_per_client, limits.frame_size, limits.heartbeat);
        // The time that the broker took is not the client's.
        let deadline = cx.after(limits.handshake_timeout);
        session.lifecycle_mut().resume_deadline(deadline);
        session.review_at(deadline, cx);
        session.socket_mut().resume(&mut cx.actions);
        session.send(0, &Method::ConnectionTune { channel_max, frame_max, heartbeat }, cx);
        self.step = Step::TuneOk;
    }

    /// 0 stands for no limit of the client's own.
    fn tune_ok(&mut self, channel_max: u16, frame_max: u32, heartbeat: u16, with: &mut Parties) -> Checked {
        let limits = with.cx.limits();
        let frame_max = if frame_max == 0 { limits.frame_size } else { frame_max };
        if !(MIN_FRAME_MAX..=limits.frame_size).contains(&frame_max) {
            let detail = format!("frame_max {frame_max} is not between {MIN_FRAME_MAX} and {}", limits.frame_size);
            return Err(CloseReason::general(code::NOT_ALLOWED, detail));
        }
        let channel_max = limits.channels_per_client.min(if channel_max == 0 { u16::MAX } else { channel_max });
        with.session.socket_mut().set_frame_max(frame_max);
        *with.session.channels_mut() = ChannelTable::with_max(channel_max);
        (self.heartbeat, self.step) = (heartbeat, Step::Open);
        Ok(())
    }

    fn log_in(&mut self, vhost: &[u8], with: &mut Parties) -> Checked {
        with.session.set_vhost(vhost);
        if let Some(refusal) = self.refusal.take() {
            return Err(refusal);
        }
        self.ask_policy(with)
    }

    fn ask_policy(&mut self, with: &mut Parties) -> Checked {
        let resumed = Deferral::resume(self.deferral.take());
        let Admission { delay, group: routed, names } =
            match with.registration.announce(with.session.info(), &self.password, resumed, with.cx) {
                LoginVerdict::Allow(admission) => admission,
                LoginVerdict::Refuse(reply) => return Err(CloseReason::of(reply)),
                LoginVerdict::Defer(ticket) => {
                    (self.step, self.deferral) = (Step::Verdict, Some(with.cx.defer(ticket)));
                    with.session.lifecycle_mut().suspend_deadline();
                    with.cx.schedule(Task::Client(with.session.id()));
                    return Ok(());
                }
            };
        // The broker is not going to see the client's own login.
        self.other_name.take_if(|_| names.login.is_some());
        with.session.set_names(names);
        let (settings, vhost) = (with.cx.settings.clone(), with.session.info().broker_vhost().to_owned());
        let name = routed.as_deref().unwrap_or_else(|| settings.group_name_for(&vhost));
        let cutover = with.cx.cutovers.get(&vhost).filter(|rule| rule.concerns(&vhost, name)).cloned();
        let name = cutover.as_ref().map_or(name, |rule| rule.group_for(false));
        with.session.steer(cutover.clone());
        let Some(group) = settings.group(name) else {
            return Err(CloseReason::general(code::NOT_ALLOWED, format!("there is no upstream group '{name}'")));
        };
        self.join_pool(group, Some(vhost.as_bytes()), with)?;
        self.step = Step::Login(with.cx.after_hold(delay));
        with.session.socket_mut().start_heartbeat(self.heartbeat, with.cx.now);
        Ok(())
    }

    /// A caller says nothing before its first channel.open, and gets the pool of `login`.
    pub fn log_in_as_caller(&mut self, name: &str, login: &Login, with: &mut Parties) -> Checked {
        let properties = TableBuilder::default().with("connection_name", Value::Text(name.as_bytes()));
        with.session.become_caller();
        with.session.identify(&login.user, properties.table());
        with.session.set_vhost(login.vhost.as_deref().unwrap_or_default());
        self.tune_ok(0, 0, 0, with)?;
        (self.user, self.password, self.step) = (login.user.clone(), login.password.clone(), Step::Login(with.cx.now));
        self.charge.set(self.weight());
        let settings = with.cx.settings.clone();
        let group = settings
            .group(&login.group)
            .ok_or_else(|| CloseReason::general(code::NOT_ALLOWED, "its upstream group was removed"))?;
        self.join_pool(group, login.vhost.as_deref(), with)
    }

    /// Moves on a handshake that waits for the broker or for a time.
    pub fn advance(&mut self, with: &mut Parties) -> Outcome {
        let now = with.cx.now;
        // A caller's login is that of a client which has been admitted.
        let is_caller = with.session.info().is_caller;
        let is_admitted =
            with.pools.of(with.session).is_some_and(|pool| pool.admits(now) || (is_caller && pool.open_links() > 0))
                || with.pools.admits_in_outage(with.session, with.cx);
        match self.step {
            Step::ServerProperties(until) if now >= until || !with.pools.server_properties().are_coming() => {
                self.send_start(with);
                return self.receive(&[], with);
            }
            Step::ServerProperties(until) | Step::Login(until) if now < until => with.session.review_at(until, with.cx),
            Step::Verdict => match self.deferral.as_ref().and_then(|deferral| deferral.waits_until(now)) {
                Some(until) => with.session.review_at(until, with.cx),
                None => return self.ask_policy(with).map_or_else(Outcome::Refused, |()| Outcome::Pending),
            },
            Step::Password if is_admitted || self.refusal.is_some() => {
                with.session.membership_mut().stop_waiting(Wait::Shared);
                self.send_tune(with);
                return self.receive(&[], with);
            }
            Step::Login(_) if is_admitted => {
                if self.has_changed_name {
                    with.cx.shared.named_tokens.learn("", self.digest(with.cx), true);
                }
                return open(with).map_or_else(Outcome::Refused, |()| Outcome::Opened);
            }
            Step::Password | Step::Login(_) => with.pools.wait_for_broker(with.session, with.cx),
            _ => {}
        }
        Outcome::Pending
    }
}

fn open(Parties { session, pools, cx, .. }: &mut Parties) -> Checked {
    // The login's own dial may be the first to show that the broker is on this machine.
    if let Some(login) = pools.of(session).map(|pool| pool.login())
        && let Some(group) = cx.settings.group(&login.group)
    {
        check_guest(session.info(), &login.user, group, &cx.settings)?;
    }
    session.lifecycle_mut().open();
    session.membership_mut().stop_waiting(Wait::Shared);
    session.socket_mut().resume(&mut cx.actions);
    cx.timers.cancel(Task::Client(session.id()));
    session.review_at(session.socket().next_tick(), cx);
    if session.flow().throttled_until() > Time::ZERO {
        session.review_at(session.flow().throttled_until(), cx);
    }
    if session.destination().is_some() {
        cx.schedule(Task::Client(session.id()));
    }
    let info = session.info();
    if cx.meter.is_on() && !info.is_caller {
        cx.meter.count_login(info);
    }
    tracing::debug!(client = info.id, user = %info.user, vhost = %info.vhost, "client logged in");
    session.send(0, &Method::ConnectionOpenOk { reserved: &[] }, cx);
    Ok(())
}

/// A broker cannot see past a proxy on its own machine, so its rule for `guest` is applied here.
pub(super) fn check_guest(client: &ClientInfo, user: &[u8], group: &Group, settings: &Settings) -> Checked {
    let is_remote = client.peer.address.is_some_and(|address| !address.ip().to_canonical().is_loopback());
    let looks_local = group.upstreams.iter().any(|upstream| upstream.loopback.load(Relaxed));
    if is_remote && looks_local && user == LOOPBACK_USER.as_bytes() && !settings.auth.allow_remote_guest {
        return Err(errors::remote_guest());
    }
    Ok(())
}

/// The user and the password.
fn credentials<'a>(mechanism: &[u8], response: &'a [u8]) -> Checked<(&'a [u8], &'a [u8])> {
    let found = match mechanism {
        b"PLAIN" => {
            let mut parts = response.splitn(3, |&byte| byte == 0).skip(1);
            parts.next().zip(parts.next())
        }
        b"AMQPLAIN" => Table(response).text("LOGIN").zip(Table(response).text("PASSWORD")),
        _ => {
            let detail =
                format!("unknown authentication mechanism '{}'; use PLAIN or AMQPLAIN", mechanism.escape_ascii());
            return Err(CloseReason::general(code::COMMAND_INVALID, detail));
        }
    };
    found.ok_or_else(|| CloseReason::general(code::SYNTAX_ERROR, "the login response lacks a user or a password"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fixture, frame, names, settings, take_output};

    const START_OK: Method =
        Method::ConnectionStartOk { properties: Table(&[]), mechanism: b"PLAIN", response: b"\0u\0p", locale: b"" };
    const OPEN: Method = Method::ConnectionOpen { vhost: b"/", reserved: &[], flags: 0 };

    fn tune_ok(frame_max: u32) -> Vec<u8> {
        frame(0, Method::ConnectionTuneOk { channel_max: 0, frame_max, heartbeat: 0 })
    }

    /// The outcome, and the methods that the client is sent.
    fn run(fixture: &mut Fixture, step: impl FnOnce(&mut Parties) -> Outcome) -> (Outcome, Vec<String>) {
        let Fixture { session, pools, cx, .. } = fixture;
        let outcome = step(&mut Parties { session, registration: &mut Registration::default(), pools, cx });
        (outcome, names(&take_output(session.socket_mut())))
    }

    #[test]
    fn a_login_that_no_broker_could_check_is_refused_only_at_connection_open() {
        let (mut handshake, fixture) = (Handshake::default(), &mut Fixture::connected(settings()));
        let all = [PROTOCOL_HEADER.to_vec(), frame(0, START_OK), tune_ok(0), frame(0, OPEN)].concat();
        assert_eq!(run(fixture, |with| handshake.receive(&all, with)), (Outcome::Pending, vec![]));
        fixture.cx.now += fixture.cx.settings.pool.connect_timeout / 2;
        assert_eq!(run(fixture, |with| handshake.advance(with)), (Outcome::Pending, vec!["connection.start".into()]));
        let reason = CloseReason::general(code::CONNECTION_FORCED, "no broker");
        assert!(handshake.postpone_refusal(&reason));
        let refused = (Outcome::Refused(reason), vec!["connection.tune".into()]);
        assert_eq!(run(fixture, |with| handshake.advance(with)), refused);
    }

    #[test]
    fn a_mistake_gets_its_own_code() {
        for (step, bytes, code) in [
            (Step::StartOk, frame(0, OPEN), code::COMMAND_INVALID),
            (Step::StartOk, frame(1, START_OK), code::UNEXPECTED_FRAME),
            (Step::StartOk, b"GET / HTTP/1.1".to_vec(), code::FRAME_ERROR),
            (Step::TuneOk, tune_ok(MIN_FRAME_MAX - 1), code::NOT_ALLOWED),
        ] {
            let mut handshake = Handshake { step, ..Handshake::default() };
            let (outcome, _) = run(&mut Fixture::connected(settings()), |with| handshake.receive(&bytes, with));
            assert!(matches!(&outcome, Outcome::Refused(reason) if reason.reply.code == code), "{outcome:?}");
        }
    }

    #[test]
    fn a_password_may_hold_the_separator() {
        assert_eq!(credentials(b"PLAIN", b"\0user\0pass\0word"), Ok((&b"user"[..], &b"pass\0word"[..])));
        assert_eq!(credentials(b"PLAIN", b"\0user").unwrap_err().reply.code, code::SYNTAX_ERROR);
    }
}

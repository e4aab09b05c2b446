//! A channel as its client sees it. It outlives the lanes that carry it.
//!
//! Each of its parts keeps its own state and decides for itself. `Channel` holds them together,
//! and does what all of its `handlers` need: sending to the client, getting a lane, and closing.

mod backlog;
mod carryover;
mod closing;
mod consumer;
mod consumers;
mod copies;
mod deliveries;
mod env;
mod filter;
pub mod handlers;
mod hold;
mod holders;
mod marks;
mod pin;
mod placement;
mod publishes;
mod request;
mod surplus;
mod timings;
mod topology;

pub use backlog::{Backlog, Command};
use closing::Closed;
pub use closing::Closing;
pub use consumer::{Consumer, ConsumerState, Stream};
pub use consumers::Consumers;
pub use deliveries::Deliveries;
pub use env::{ConsumerIndex, Env, Escalation};
pub use filter::{Subject, check_verdict};
use marks::Marks;
pub use pin::Pin;
pub use placement::Placement;
use placement::{NoLane, Outstanding};
pub use publishes::{Publishes, check_body_size, check_properties};
pub use request::Request;
use surplus::Surplus;
use timings::Timings;

use crate::charge::StateCharge;
use crate::close_reason::CloseReason;
use crate::frame::{Method, MethodId, code};
use crate::history::{Event, Kind};
use crate::id::{ClientId, LaneId, Name, PoolId, Time};
use crate::lazy::Lazy;
use crate::link::{Lane, Links};
use crate::names::Way;
use crate::policy::{ChannelMode, ChannelState, CloseOrigin, Direction, Reply, local_answer};
use crate::session::{Phase, Session, Usage};
use crate::traffic::Count;
use crate::turns::Turn;

const STALE_MARKS_STAY: std::time::Duration = std::time::Duration::from_millis(50);

/// What a channel that has been woken wants done.
pub enum Next {
    Run(Command),
    Wait,
    Remove,
}

pub struct Channel {
    client: ClientId,
    pool: PoolId,
    number: u16,
    closing: Closing,
    backlog: Backlog,
    placement: Placement,
    publishes: Lazy<Publishes>,
    deliveries: Lazy<Deliveries>,
    surplus: Lazy<Surplus>,
    consumers: Lazy<Consumers>,
    marks: Option<Box<Marks>>,
    publish_timings: Option<Box<Timings>>,
    delivery_timings: Option<Box<Timings>>,
    last_queue: Option<Name>,
    /// Its client has had close-ok in an outage, and may have used the number again.
    turn: Option<Box<Turn>>,
    _charge: StateCharge,
}

impl Channel {
    /// With all of its parts, its lane, its last queue's name, its timer, the first places of its queues, and its places in tables.
    const WEIGHT: usize = size_of::<(Self, Publishes, Deliveries, Surplus, Consumers)>() + Lane::WEIGHT + 768;
    pub fn new(client: ClientId, pool: PoolId, number: u16) -> Self {
        Self {
            client,
            pool,
            number,
            closing: Closing::default(),
            backlog: Backlog::default(),
            placement: Placement::default(),
            publishes: Lazy::default(),
            deliveries: Lazy::default(),
            surplus: Lazy::default(),
            consumers: Lazy::default(),
            marks: None,
            publish_timings: None,
            delivery_timings: None,
            last_queue: None,
            turn: None,
            _charge: StateCharge::of(Self::WEIGHT),
        }
    }

    #[inline]
    pub fn client(&self) -> ClientId {
        self.client
    }

    #[inline]
    pub fn pool(&self) -> PoolId {
        self.pool
    }

    /// For a channel that has no lane but parked ones.
    pub fn set_pool(&mut self, pool: PoolId) {
        self.pool = pool;
    }

    #[inline]
    pub fn number(&self) -> u16 {
        self.number
    }

    #[inline]
    pub fn closing(&self) -> &Closing {
        &self.closing
    }

    /// Its client takes it for closed, and is sent nothing more on it.
    #[inline]
    pub fn is_kept(&self) -> bool {
        self.turn.is_some()
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    #[inline]
    pub fn publishes(&self) -> &Publishes {
        &self.publishes
    }

    #[inline]
    pub fn deliveries(&self) -> &Deliveries {
        &self.deliveries
    }

    pub fn consumers(&self) -> &Consumers {
        &self.consumers
    }

    pub fn state_weight(&self) -> usize {
        let timings = self.publish_timings.iter().chain(&self.delivery_timings).map(|it| it.weight()).sum::<usize>();
        Self::WEIGHT + self.publishes.state_weight() + self.deliveries.weight() + self.consumers.weight() + timings
    }

    #[cfg(test)]
    pub fn recount(&self) -> usize {
        self.backlog.recount() + self.publishes.recount() + self.surplus.recount()
    }

    pub fn subject<'a>(&self, session: &'a Session) -> Subject<'a> {
        Subject {
            session,
            channel: self.number,
            prefetch: self.consumers.qos().per_consumer,
            mode: self.publishes.mode(),
        }
    }

    #[inline]
    fn outstanding(&self) -> Outstanding {
        let transaction = self.publishes.has_uncommitted() || self.deliveries.has_uncommitted();
        let (mode, confirms) = (self.publishes.mode(), self.publishes.awaits_confirms());
        let deliveries =
            self.must_settle_in_place() && self.placement.lane().is_some_and(|lane| self.deliveries.holds_any(lane));
        Outstanding { mode, confirms, transaction, deliveries }
    }

    /// A transaction cannot span two lanes, and no other consumer may start while a sole one holds anything.
    #[inline]
    fn must_settle_in_place(&self) -> bool {
        self.is_transactional() || self.consumers.has_sole()
    }

    /// Its client is on its way to another group, and it has nothing that must be finished where it is.
    #[inline]
    fn awaits_cutover(&self, session: &Session) -> bool {
        session.destination().is_some()
            && !self.holds_up_drain()
            && (session.passage().held_up_by.is_none_or(|number| number == self.number)
                || (session.passage().bars_transactions && self.is_transactional()))
    }

    /// It has an open transaction, or deliveries that it cannot settle once it has moved.
    pub fn holds_up_drain(&self) -> bool {
        self.outstanding().holds_up_drain()
    }

    /// What it has yet to do comes behind a kept channel's.
    pub fn is_in_line(&self, session: &Session) -> bool {
        self.is_kept() || (session.channels().has_kept() && self.backlog.has_publishes())
    }

    #[inline]
    pub fn is_transactional(&self) -> bool {
        self.publishes.mode() == ChannelMode::Transaction
    }

    pub fn has_publishes_in_flight(&self, lane: LaneId, links: &Links) -> bool {
        self.placement.has_publishes_in_flight(lane, self.outstanding(), links)
    }

    /// It cannot outlive its lane.
    pub fn has_unrepeatable_work(&self) -> bool {
        !self.closing.is_released()
            && (self.outstanding().transaction || self.backlog.in_flight().is_some_and(|it| !it.may_be_repeated()))
    }

    #[inline]
    pub fn has_surplus_on(&self, lane: LaneId) -> bool {
        !self.surplus.is_empty() && self.placement.delivery_lane() == Some(lane)
    }

    /// How many of the deliveries that go with its lane could be re-attached.
    pub fn recognisable(&self, lane: LaneId) -> u64 {
        if self.is_transactional() { 0 } else { self.deliveries.recognisable(lane) }
    }

    fn recount_deliveries(&mut self, env: &mut Env) {
        self.consumers.recount(self.deliveries.by_consumer(), env);
        self.surplus.review_all();
        self.review_marks(env);
    }

    /// Deliveries have been taken from the client.
    fn review_marks(&mut self, env: &mut Env) {
        if self.marks.as_mut().is_some_and(|marks| marks.note_stale()) {
            env.wake_at(env.cx.after(STALE_MARKS_STAY));
        }
    }

    /// Nothing is queued, and no request or consumer awaits an answer.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && !self.is_busy()
    }

    #[inline]
    fn is_busy(&self) -> bool {
        self.backlog.in_flight().is_some() || !self.consumers.is_in_sync() || self.placement.is_leaving_consumer_lane()
    }

    /// By a plugin's verdict or fault.
    #[inline]
    pub fn is_paused(&self, session: &Session, now: Time) -> bool {
        self.backlog.paused_until() > now || session.flow().throttled_until() > now
    }

    /// A new command need not wait.
    #[inline]
    pub fn is_ready(&self, session: &Session, now: Time) -> bool {
        self.backlog.is_empty() && self.can_run_next(session, now)
    }

    #[inline]
    fn can_run_next(&self, session: &Session, now: Time) -> bool {
        !self.is_busy() && !self.is_paused(session, now)
    }

    /// For commands that have been run from a copy.
    pub fn drop_waiting(&mut self, count: usize, usage: &mut Usage) {
        (0..count).for_each(|_| _ = self.backlog.pop(usage));
    }

    /// A shutdown need not wait for it.
    pub fn is_quiet(&self) -> bool {
        self.closing.awaits_close_ok()
            || (!self.closing.is_released() && self.is_idle() && !self.publishes.awaits_confirms())
    }

    /// No confirm can reach a client that has been closed, so it will send such a message again.
    #[inline]
    pub fn takes_publishes(&self, session: &Session) -> bool {
        self.closing.is_open()
            && (self.publishes.mode() == ChannelMode::Plain || session.phase() != Phase::ClosedByShutdown)
    }

    pub fn enqueue(&mut self, command: Command, usage: &mut Usage) {
        self.backlog.push_back(command, usage);
    }

    /// Makes `command` the next one, unless the channel has failed meanwhile.
    pub fn put_back(&mut self, command: Command, usage: &mut Usage) {
        if !self.closing.is_released() {
            self.backlog.push_front(command, usage);
        }
    }

    fn pause_until(&mut self, until: Time, env: &mut Env) {
        self.backlog.pause_until(until);
        env.wake_at(until);
    }

    /// Sends the client a method. If a plugin refuses that, the client is sent nothing more but a close.
    #[inline]
    pub fn send(&mut self, method: &Method, env: &mut Env) {
        if !env.session.phase().takes_answers() || !self.closing.takes_methods() || self.is_kept() {
            return;
        }
        if env.cx.interests.wants(Direction::ToClient, method.id())
            && self.filter_or_close(Direction::ToClient, &method.to_vec(), env).is_none()
            && method.id() != MethodId::CHANNEL_OPEN_OK
        {
            return self.mute(env);
        }
        env.session.send(self.number, method, env.cx);
    }

    /// None if that is the end of it: a plugin has absorbed it, or refused it and so failed the channel.
    pub fn filter_request(&mut self, mut request: Request, env: &mut Env) -> Option<Request> {
        self.last_queue
            .iter()
            .for_each(|last| request.fill_in_queue(last, env.session.info().translator(Way::ToBroker)));
        let filtered = self.subject(env.session).filter_request(&mut request, env.cx);
        if !filtered.map_err(|reason| self.fail(reason, CloseOrigin::Plugin, env)).ok()? {
            return Some(request);
        }
        let answer = request.method().and_then(local_answer)?;
        if let Method::QueueDeclareOk { queue, .. } = answer {
            self.last_queue = Some(queue.into());
        }
        if request.wants_answer() {
            self.send(&answer, env);
        }
        None
    }

    /// None if a plugin refuses the method, which closes the channel.
    #[inline(always)]
    fn filter_or_close(&mut self, direction: Direction, payload: &[u8], env: &mut Env) -> Option<()> {
        let filtered = self.subject(env.session).filter_method(direction, payload, env.cx);
        let close = if direction == Direction::ToBroker { Self::fail } else { Self::close };
        filtered.map_err(|reason| close(self, reason, CloseOrigin::Plugin, env)).ok()
    }

    pub fn add_pin(&mut self, pin: Pin, env: &mut Env) {
        self.placement.add_pin(pin, env);
    }

    fn place<T>(
        &mut self,
        step: fn(&mut Placement, Outstanding, &mut Env) -> Result<T, NoLane>,
        env: &mut Env,
    ) -> Result<T, NoLane> {
        let outstanding = self.outstanding();
        step(&mut self.placement, outstanding, env)
    }

    pub fn detach(&mut self, lane: LaneId, env: &mut Env) {
        self.placement.detach(lane, env);
    }

    pub fn start_message(&mut self, method: &[u8], usage: &mut Usage) {
        self.publishes.start_arriving(method, usage);
    }

    pub fn drop_unfinished_message(&mut self, usage: &mut Usage) {
        self.publishes.take_arriving(usage);
    }

    fn nack_unconfirmed(&mut self, env: &mut Env) {
        for nack in self.publishes.nack_all() {
            self.marks.iter_mut().for_each(|marks| marks.note_confirm(&nack, false));
            if let (Some(timings), Method::BasicNack { delivery_tag: tag, .. }) = (&mut self.publish_timings, nack) {
                timings.end(tag..=tag, env.cx.now, |counts| counts.add(Count::Nacked, 1));
            }
            self.send(&nack, env);
        }
    }

    /// Returns the request in flight, unless the channel has failed meanwhile.
    fn end_request(&mut self, env: &mut Env) -> Option<Box<Request>> {
        env.wake();
        self.backlog.end_request().filter(|_| !self.closing.is_released())
    }

    pub fn set_prefetch(&mut self, prefetch: u16) {
        let qos = self.consumers.qos_mut();
        (qos.per_consumer, qos.is_set) = (prefetch, true);
    }

    pub fn stop_consumers(&mut self, env: &mut Env) {
        self.consumers.stop(env);
    }

    pub fn state(&self) -> ChannelState {
        if self.closing.is_open() { ChannelState::Open } else { ChannelState::Closing }
    }

    pub fn close_by_client(&mut self, env: &mut Env) {
        let closed = self.closing.close_by_client();
        self.after_close(closed, env);
    }

    /// Closes the channel for the client, after what it has already sent.
    pub fn close(&mut self, reason: Box<CloseReason>, origin: CloseOrigin, env: &mut Env) {
        if self.closing.is_open() {
            env.record(Event::replying(Kind::ChannelClose, &reason.reply), &[]);
        }
        self.close_unrecorded(reason, origin, env);
    }

    fn close_unrecorded(&mut self, reason: Box<CloseReason>, origin: CloseOrigin, env: &mut Env) {
        self.subject(env.session).show_close(origin, self.state(), &reason.reply, env.cx);
        let closed = self.closing.close_by_proxy(Some(reason));
        self.after_close(closed, env);
    }

    /// Closes the channel for an error. As on a broker, what the client sent after that is dropped.
    pub fn fail(&mut self, reason: Box<CloseReason>, origin: CloseOrigin, env: &mut Env) {
        if !env.session.is_open() || self.is_kept() {
            self.report_dropped_publishes(&reason.reply.text, env);
        }
        self.close(reason, origin, env);
        self.release(env);
    }

    /// The client's connection has ended. Its publishes and acks still reach the broker.
    pub fn close_with_connection(&mut self, env: &mut Env) {
        self.drop_unfinished_message(env.session.usage_mut());
        let reply = Reply::new(code::SUCCESS, "the connection ended");
        self.subject(env.session).show_close(CloseOrigin::ClientGone, self.state(), &reply, env.cx);
        self.backlog.drop_consumes_and_gets(env.session.usage_mut());
        env.links.resume_reading(env.session, env.cx);
        self.consumers.stop(env);
        let closed = self.closing.close_by_proxy(None);
        self.after_close(closed, env);
    }

    fn after_close(&mut self, closed: Closed, env: &mut Env) {
        match closed {
            Closed::First => self.backlog.push_back(Command::Release, env.session.usage_mut()),
            Closed::Again => {}
            Closed::AnswerNow => return self.send_close_method(&Method::ChannelCloseOk {}, env),
        }
        #[cfg(test)]
        if crate::testing::CLOSES_TWICE.get() && self.closing.is_released() {
            self.placement.lanes().for_each(|lane| env.links.send_close(lane, env.cx));
        }
        env.wake();
    }

    /// For a closing channel that is denied an answer or a confirm. The next would be taken for that one.
    fn mute(&mut self, env: &mut Env) {
        self.release(env);
        self.closing.mute();
    }

    /// Releases a channel whose backlog needs a link that it will not get.
    pub fn abandon_if_stranded(&mut self, reason: &str, env: &mut Env) {
        let settles_next = matches!(self.backlog.front(), Some(Command::Settle(..)));
        if self.placement.lane().is_some() || (settles_next && self.placement.consumer_lane().is_some()) {
            env.wake();
        } else {
            self.abandon(reason, env);
        }
    }

    /// Releases the channel, and reports the publishes which that drops.
    pub fn abandon(&mut self, reason: &str, env: &mut Env) {
        self.report_dropped_publishes(reason, env);
        self.release(env);
    }

    fn report_dropped_publishes(&self, reason: &str, env: &mut Env) {
        // A caller repeats its own, and a client takes nothing for sent before its commit is answered.
        let is_known = env.session.info().is_caller || self.is_transactional();
        let dropped = self.backlog.publishes().skip(self.publishes.unconfirmed_resends());
        for publish in dropped.take(if is_known { 0 } else { usize::MAX }) {
            env.cx.metrics().dropped_publishes.inc();
            env.cx.losses.add_publish(env.session.info(), publish.exchange, publish.routing_key, reason);
        }
    }

    /// Its client takes these for sent. One that lacks a confirm or a commit knows to send again.
    pub fn has_publishes_to_keep(&self) -> bool {
        self.publishes.mode() == ChannelMode::Plain && self.backlog.has_publishes()
    }

    /// For a client that has been closed in an outage.
    pub fn keep_only_publishes(&mut self, reason: &str, env: &mut Env) {
        if self.has_publishes_to_keep() {
            self.backlog.drop_failed_requests(env.session.usage_mut());
        } else {
            self.abandon_if_stranded(reason, env);
        }
    }

    /// Its client waits for a close-ok or a cancel-ok.
    pub fn is_ending(&self) -> bool {
        (self.closing.is_closed_by_client() && !self.closing.awaits_close_ok()) || self.backlog.awaits_cancel_ok()
    }

    /// Every way in which a channel ends leads here. It drops what waits, and closes the lanes.
    pub fn release(&mut self, env: &mut Env) {
        if !self.closing.release() {
            return;
        }
        self.backlog.clear(env.session.usage_mut());
        env.links.resume_reading(env.session, env.cx);
        env.wake();
        if let Some(lane) = self.placement.delivery_lane() {
            let (tags, leaves_consumers) = self.consumers.to_cancel_before_close();
            let requeues = leaves_consumers || self.deliveries.holds_any(lane) || !self.surplus.is_empty();
            env.links.close_consuming_lane(lane, tags, requeues, env.cx);
        }
        self.surplus = Lazy::default();
        self.publishes.drop_copies();
        self.placement.close_all_parked(|lane| self.deliveries.has_carried_on(lane), env);
        self.placement.lane().into_iter().for_each(|lane| env.links.close_lane(lane, env.cx));
    }

    /// Completes the client's side of the handshake once the broker has let go.
    fn finish_close(&mut self, env: &mut Env) -> Next {
        if self.placement.lanes().next().is_some() || self.placement.has_parked() {
            return Next::Wait;
        }
        let replies = self.closing.finish(env.session.is_open() && !self.is_kept());
        replies.close().into_iter().for_each(|reason| self.send_close_method(&reason.channel_close(), env));
        (0..replies.close_oks()).for_each(|_| self.send_close_method(&Method::ChannelCloseOk {}, env));
        self.consumers.clear(env);
        self.marks = None;
        if env.session.is_open() && self.closing.awaits_close_ok() { Next::Wait } else { Next::Remove }
    }

    fn send_close_method(&self, method: &Method, env: &mut Env) {
        if env.session.phase().takes_answers() {
            self.subject(env.session).show_method(Direction::ToClient, &method.to_vec(), env.cx);
            env.session.send(self.number, method, env.cx);
        }
    }
}

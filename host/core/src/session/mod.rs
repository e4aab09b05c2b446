//! The state of a client's connection that its channels and its pool share.

mod channel_table;
mod flow;
mod membership;
mod phase;
mod replies;
mod secret;
mod usage;

use std::sync::Arc;
use std::time::Duration;

pub use channel_table::ChannelTable;
pub use flow::Flow;
pub use membership::{LinkClass, Membership, Wait};
pub use phase::{Lifecycle, Phase};
pub use replies::AwaitedReplies;
pub use secret::Secret;
pub use usage::Usage;

use crate::batch::Batch;
use crate::charge::{StateCharge, allocation};
use crate::context::Context;
use crate::cutover::{Passage, Rule};
use crate::frame::{Method, Properties, Table};
use crate::history::Event;
use crate::id::{ClientId, Name, Task, Time};
use crate::journal::Journal;
use crate::lazy::Lazy;
use crate::memory::Growth;
use crate::message::{Content, Edit};
use crate::names::{Names, Way};
use crate::policy::{ClientInfo, Direction, Login, QueueTraits, Terms};
use crate::rabbitmq;
use crate::rabbitmq::hazards::REPLY_TO;
use crate::recovery::Recovery;
use crate::socket::Socket;

/// Output that has not moved for this long shows a client that does not read.
const NOT_READING_AFTER: Duration = Duration::from_millis(500);
const LONGEST_LINK_NAME: usize = 255;
/// Its real socket, its timer, and its places in tables and in the plugins.
const BYTES_ELSEWHERE: usize = 1280;

/// The sessions of a worker, for the pools, which know clients by their ids.
pub trait Sessions {
    /// For a client that owns a link, and so has not been forgotten.
    fn session(&mut self, id: ClientId) -> &mut Session;

    /// For an id from a list of waiters, whose client may have gone.
    fn find_session(&mut self, id: ClientId) -> Option<&mut Session>;
}

pub struct Session {
    id: ClientId,
    info: Arc<ClientInfo>,
    socket: Socket,
    lifecycle: Lifecycle,
    channels: ChannelTable,
    membership: Membership,
    flow: Flow,
    usage: Usage,
    journal: Option<Box<Journal>>,
    secret: Option<Box<Secret>>,
    recovery: Option<Box<Recovery>>,
    awaited_replies: Lazy<AwaitedReplies>,
    /// Since when it may hold deliveries that the broker has taken back, and when the policy is next asked about them.
    delivery_review: Option<Box<(Time, Time)>>,
    /// With the `Context::policy_version` that gave them.
    terms: (Terms, u32),
    cutover: Option<Arc<Rule>>,
    /// It has consumed, polled or declared a temporary queue.
    is_consumer: bool,
    passage: Lazy<Passage>,
    declared_at: Time,
    has_skipped_durable: bool,
    understands_cancel: bool,
    understands_blocked: bool,
    /// When its socket last took data, or first had some to take.
    wrote_at: Time,
    /// By direction.
    messages: [u64; 2],
    charge: StateCharge,
}

impl Session {
    pub fn new(id: ClientId, info: ClientInfo, socket: Socket, now: Time, handshake_deadline: Time) -> Self {
        Self {
            id,
            charge: StateCharge::of(Self::own_weight(&info)),
            info: Arc::new(info),
            socket,
            lifecycle: Lifecycle::new(handshake_deadline),
            channels: ChannelTable::default(),
            membership: Membership::default(),
            flow: Flow::new(now),
            usage: Usage::default(),
            journal: None,
            secret: None,
            recovery: None,
            awaited_replies: Lazy::default(),
            delivery_review: None,
            terms: (Terms::default(), 0),
            cutover: None,
            is_consumer: false,
            passage: Lazy::default(),
            declared_at: now,
            has_skipped_durable: false,
            understands_cancel: false,
            understands_blocked: false,
            wrote_at: now,
            messages: [0; 2],
        }
    }

    fn own_weight(info: &ClientInfo) -> usize {
        size_of::<(Self, AwaitedReplies, Passage)>()
            + BYTES_ELSEWHERE
            + allocation(info.user.len())
            + allocation(info.vhost.len())
            + allocation(info.properties.len())
            + info.names.as_ref().map_or(0, |names| names.weight())
    }

    /// Without its channels.
    pub fn state_weight(&self) -> usize {
        Self::own_weight(&self.info)
            + self.channels.weight()
            + self.awaited_replies.weight()
            + self.journal().map_or(0, Journal::weight)
            + self.secret().map_or(0, Secret::weight)
    }

    fn change_info(&mut self, change: impl FnOnce(&mut ClientInfo)) {
        change(Arc::make_mut(&mut self.info));
        self.charge.set(Self::own_weight(&self.info));
    }

    #[inline]
    pub fn id(&self) -> ClientId {
        self.id
    }

    #[inline]
    pub fn info(&self) -> &Arc<ClientInfo> {
        &self.info
    }

    /// From connection.start-ok.
    pub fn identify(&mut self, user: &[u8], properties: Table) {
        self.understands_cancel = rabbitmq::understands_cancel(properties);
        self.understands_blocked = rabbitmq::understands_blocked(properties);
        self.change_info(|info| info.properties = properties.0.into());
        self.set_user(user);
    }

    pub fn set_user(&mut self, user: &[u8]) {
        self.change_info(|info| info.user = String::from_utf8_lossy(user).into());
    }

    pub fn set_names(&mut self, names: Names) {
        let names = (names != Names::default()).then(|| Arc::new(names));
        if names != self.info.names {
            self.change_info(|info| info.names = names);
        }
    }

    pub fn set_login(&mut self, login: Option<Arc<Login>>) {
        self.change_info(|info| info.login = login);
    }

    pub fn become_caller(&mut self) {
        self.change_info(|info| info.is_caller = true);
    }

    pub fn set_number(&mut self, number: u64) {
        Arc::make_mut(&mut self.info).id = number;
    }

    pub fn set_vhost(&mut self, vhost: &[u8]) {
        self.change_info(|info| info.vhost = String::from_utf8_lossy(vhost).into());
    }

    pub fn understands_cancel(&self) -> bool {
        self.understands_cancel
    }

    pub fn property(&self, name: &str) -> Option<&[u8]> {
        Table(&self.info.properties).text(name).filter(|text| !text.is_empty())
    }

    pub fn name(&self) -> Option<&[u8]> {
        self.property("connection_name")
    }

    /// What its private link is called in the broker: its own name, if it will keep the link for long.
    pub fn link_name(&self) -> Option<Name> {
        self.name().filter(|name| name.len() <= LONGEST_LINK_NAME && self.channels.lasting_pins() > 0).map(Name::from)
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.lifecycle.phase()
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.phase().is_open()
    }

    pub fn deadline(&self) -> Time {
        self.lifecycle.deadline()
    }

    pub fn lifecycle_mut(&mut self) -> &mut Lifecycle {
        &mut self.lifecycle
    }

    #[inline]
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    #[inline]
    pub fn socket_mut(&mut self) -> &mut Socket {
        &mut self.socket
    }

    #[inline]
    pub fn channels(&self) -> &ChannelTable {
        &self.channels
    }

    pub fn channels_mut(&mut self) -> &mut ChannelTable {
        &mut self.channels
    }

    #[inline]
    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    pub fn membership_mut(&mut self) -> &mut Membership {
        &mut self.membership
    }

    #[inline]
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    pub fn flow_mut(&mut self) -> &mut Flow {
        &mut self.flow
    }

    #[inline]
    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    #[inline]
    pub fn usage_mut(&mut self) -> &mut Usage {
        &mut self.usage
    }

    pub fn secret(&self) -> Option<&Secret> {
        self.secret.as_deref()
    }

    pub fn secret_mut(&mut self) -> Option<&mut Secret> {
        self.secret.as_deref_mut()
    }

    pub fn start_secret(&mut self) -> &mut Secret {
        self.secret.get_or_insert_default()
    }

    pub fn journal(&self) -> Option<&Journal> {
        self.journal.as_deref()
    }

    pub fn journal_mut(&mut self) -> Option<&mut Journal> {
        self.journal.as_deref_mut()
    }

    pub fn start_journal(&mut self, now: Time) -> &mut Journal {
        self.journal.get_or_insert_with(|| Journal::new(now))
    }

    /// Its journal, if a server-named queue has had to change its name.
    #[inline]
    pub fn renames(&self) -> Option<&Journal> {
        self.journal.as_deref().filter(|journal| journal.has_renames())
    }

    /// The name that the broker now has for one of its queues, if that is another.
    pub fn broker_name(&self, queue: &[u8]) -> Option<Name> {
        self.renames()?.broker_name(queue).map(Name::from)
    }

    /// The name by which it knows the queue of a declare-ok, if that is another.
    pub fn client_name_in(&self, answer: Method) -> Option<Name> {
        let Method::QueueDeclareOk { queue, .. } = answer else { return None };
        self.renames()?.client_name(queue).map(Name::from)
    }

    /// As far as this client declared the queue.
    pub fn own_queue_traits(&self, queue: &[u8]) -> QueueTraits {
        self.journal().map(|journal| journal.traits(queue)).unwrap_or_default()
    }

    /// As far as any client declared the queue.
    pub fn queue_traits(&self, queue: &[u8], cx: &Context) -> QueueTraits {
        let (known, own) = (cx.shared.known_queues.get(self.info.broker_vhost(), queue), self.own_queue_traits(queue));
        // What others declare can push a queue out of the shared record.
        let latest = if known == QueueTraits::default() { own } else { known };
        QueueTraits { auto_delete: known.auto_delete || own.auto_delete, exclusive: own.exclusive, ..latest }
    }

    #[inline]
    pub fn terms(&mut self, cx: &mut Context) -> Terms {
        if self.terms.1 != cx.policy_version && !self.info.is_caller {
            self.terms = (cx.policy.terms(&self.info), cx.policy_version);
        }
        self.terms.0
    }

    /// A reply sent there would be lost with the client's link.
    fn is_fleeting(&self, address: &[u8]) -> bool {
        address == REPLY_TO || self.journal().is_some_and(|journal| journal.has_transient_queue(address))
    }

    /// For each publish that goes to the broker.
    #[inline]
    pub fn note_reply_address(&mut self, properties: &[u8], cx: &Context) {
        if let Some(Properties { reply_to: Some(address), correlation_id, .. }) = Properties::of_request(properties)
            && self.is_fleeting(address)
        {
            if !cx.has_memory_for(Growth::Optional) {
                self.awaited_replies.forget_all();
            }
            self.awaited_replies.note_request(address, correlation_id.unwrap_or_default(), cx.now);
        }
    }

    #[inline]
    pub fn awaits_replies_from(&self, queue: &[u8]) -> bool {
        !self.awaited_replies.is_empty() && self.is_fleeting(queue)
    }

    #[inline]
    pub fn note_delivery_from(&mut self, queue: &[u8], properties: &[u8]) {
        if self.awaits_replies_from(queue) {
            let id = Properties::parse(properties).ok().and_then(|it| it.correlation_id);
            self.awaited_replies.note_reply(queue, id.unwrap_or_default());
        }
    }

    /// When it sent the latest request that has had no reply.
    pub fn unanswered_request(&self) -> Option<Time> {
        self.awaited_replies.latest(|address| self.is_fleeting(address))
    }

    /// Its reply addresses are gone.
    pub fn take_unanswered_request(&mut self) -> Option<Time> {
        self.unanswered_request().inspect(|_| self.awaited_replies = Lazy::default())
    }

    /// A declare, a get, or a change in the number of its consumers, all of which put off `x-expires`.
    pub fn note_use(&mut self, queue: &[u8], consumers: i32, cx: &Context) {
        self.journal_mut().into_iter().for_each(|journal| journal.renew(queue, consumers, cx.now));
        let expires = cx.shared.known_queues.get(self.info.broker_vhost(), queue).expires;
        if expires || consumers != 0 {
            cx.shared.queue_use.update(self.info.broker_vhost(), queue, |before| {
                Some(before.renewed(consumers, cx.now)).filter(|it| expires || it.has_consumers()).unwrap_or_default()
            });
        }
    }

    /// Terms that leave durable topology alone keep the first release's ways, which knew nothing of expiry.
    pub fn forget_expired_queues(&mut self, at: Time, cx: &mut Context) {
        if self.journal.is_some()
            && self.terms(cx).redeclare_durable
            && let Some(journal) = &mut self.journal
        {
            journal.forget_expired(at, |queue| cx.shared.queue_use.get(self.info.broker_vhost(), queue));
        }
    }

    /// It has declared something durable of which there is no record.
    pub fn has_unrecorded_topology(&self) -> bool {
        self.has_skipped_durable || self.journal().is_some_and(Journal::lacks_durable)
    }

    pub fn note_skipped_durable(&mut self) {
        self.has_skipped_durable = true;
    }

    pub fn delivery_review(&self) -> Option<(Time, Time)> {
        self.delivery_review.as_deref().copied()
    }

    pub fn set_delivery_review(&mut self, review: Option<(Time, Time)>) {
        self.delivery_review = review.map(Box::new);
    }

    /// From now on, what the broker took back from it can come again.
    pub fn start_delivery_review(&mut self, cx: &mut Context) {
        self.set_delivery_review(Some((cx.now, cx.now)));
        cx.schedule(Task::Client(self.id));
    }

    pub fn is_recoverable(&self) -> bool {
        !self.journal().is_some_and(Journal::has_overflowed)
    }

    /// Its exclusive queues and its updated secret went with the link.
    pub fn note_private_link_lost(&mut self) {
        self.journal_mut().into_iter().for_each(Journal::lose_exclusive_queues);
        self.secret_mut().into_iter().for_each(Secret::link_lost);
    }

    /// All of its channels belong on its private link.
    pub fn is_pinned(&self) -> bool {
        self.secret.is_some() || !self.is_recoverable()
    }

    /// After its password was refused. If it asks for a private link again, it did need one.
    pub fn may_do_without_private_link(&self, now: Time) -> bool {
        !self.membership.is_locked_out(now) && self.channels.lasting_pins() == 0 && self.secret.is_none()
    }

    pub fn do_without_private_link(&mut self, cx: &mut Context) {
        self.membership.note_locked_out(cx.now);
        self.withdraw_request_for_private_link(cx);
    }

    /// A channel that still needs the link asks again.
    pub fn withdraw_request_for_private_link(&mut self, cx: &mut Context) {
        self.membership.stop_waiting(Wait::Private);
        self.wake(cx);
    }

    pub(crate) fn steer(&mut self, cutover: Option<Arc<Rule>>) {
        self.cutover = cutover;
    }

    #[inline]
    pub(crate) fn cutover(&self) -> Option<&Rule> {
        self.cutover.as_deref()
    }

    /// The group that a cutover wants it in, unless it is there.
    #[inline]
    pub fn destination(&self) -> Option<&str> {
        let group = self.cutover()?.group_for(self.is_consumer);
        (*self.info.login.as_ref()?.group != *group).then_some(group)
    }

    /// A cutover has emptied its queues, and lets nobody publish until it has arrived.
    pub fn moves_at_rest(&self, now: Time) -> bool {
        let is_at_rest = |rule: &Rule| !rule.is_hurried() && rule.pauses(true, || false, now).is_some();
        self.destination().is_some() && self.cutover().is_some_and(is_at_rest)
    }

    pub(crate) fn passage(&self) -> Passage {
        *self.passage
    }

    pub(crate) fn passage_mut(&mut self) -> &mut Passage {
        &mut self.passage
    }

    pub fn is_consumer(&self) -> bool {
        self.is_consumer
    }

    pub fn note_consumer(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.is_consumer, true) && self.destination().is_some() {
            cx.schedule(Task::Client(self.id));
        }
    }

    pub fn declared_at(&self) -> Time {
        self.declared_at
    }

    pub fn note_declare(&mut self, now: Time) {
        self.declared_at = now;
    }

    /// Adds to the history what has happened to it.
    pub fn record(&self, event: Event, cx: &Context) {
        if !self.info.is_caller {
            cx.record(event.of_client(&self.info));
        }
    }

    /// It is being kept through the loss of a link.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.recovery.is_some()
    }

    /// It is held until its pool's one shared dial shows that the broker is back and takes the login.
    pub fn awaits_shared_dial(&self) -> bool {
        self.secret.is_none() && self.recovery().is_some_and(Recovery::awaits_broker)
    }

    /// By `auth.admit_in_outage`.
    #[inline]
    pub fn is_answered_locally(&self, cx: &Context) -> bool {
        self.recovery().is_some_and(Recovery::awaits_broker)
            && !cx.settings.auth.admit_in_outage.is_zero()
            && !cx.stopping
    }

    pub fn recovery(&self) -> Option<&Recovery> {
        self.recovery.as_deref()
    }

    pub fn recovery_mut(&mut self) -> Option<&mut Recovery> {
        self.recovery.as_deref_mut()
    }

    /// Returns the recovery under way, if there is one.
    pub fn start_recovery(&mut self, start: impl FnOnce() -> Recovery) -> &mut Recovery {
        self.recovery.get_or_insert_with(|| start().into())
    }

    pub fn take_recovery(&mut self) -> Option<Box<Recovery>> {
        self.recovery.take()
    }

    /// Has all of its channels, and then the client, try again.
    pub fn wake(&self, cx: &mut Context) {
        self.channels.iter().for_each(|channel| cx.schedule(Task::Channel(channel)));
        cx.schedule(Task::Client(self.id));
    }

    pub fn review_at(&self, at: Time, cx: &mut Context) {
        cx.timers.arm(Task::Client(self.id), at);
    }

    #[inline]
    pub fn tap(&self, channel: u16, direction: Direction, payload: &[u8], body_size: Option<u64>, cx: &mut Context) {
        if cx.tap.is_on() {
            cx.tap.record(&self.info, channel, direction, payload, body_size);
        }
    }

    #[inline]
    pub fn send(&mut self, channel: u16, method: &Method, cx: &mut Context) {
        let mapped = self.info.translator(Way::ToClient).and_then(|names| names.method(*method).ok());
        let mapped = mapped.as_deref().and_then(|payload| Method::parse(payload).ok());
        let method = mapped.as_ref().unwrap_or(method);
        if cx.tap.is_on() {
            self.tap(channel, Direction::ToClient, &method.to_vec(), None, cx);
        }
        let before = self.start_write(cx.now);
        self.socket.send(&mut cx.actions, channel, method);
        self.usage.add_reply(self.socket.unsent() - before);
    }

    /// Queues appear in it under the names that the client knows.
    #[inline(always)]
    pub fn send_content(&mut self, channel: u16, content: Content, cx: &mut Context) {
        let renamed = self.renames().and_then(|journal| Edit::renaming(&content, |name| journal.client_name(name)));
        let content = content.edited(renamed.as_ref());
        let mapped = self.info.translator(Way::ToClient).and_then(|names| Edit::mapping(&content, names).ok());
        let content = content.edited(mapped.as_ref());
        self.tap(channel, Direction::ToClient, content.method, Some(content.size), cx);
        self.start_write(cx.now);
        self.socket.send_content(&mut cx.actions, channel, content);
    }

    /// For a client that gets each message as the broker sent it, with no tap on.
    pub fn send_batch(&mut self, channel: u16, batch: &Batch, amend: impl FnMut(&mut [u8]), cx: &mut Context) {
        self.start_write(cx.now);
        self.socket.send_batch(&mut cx.actions, channel, batch, amend);
    }

    /// Returns the length of the output so far.
    #[inline]
    fn start_write(&mut self, now: Time) -> usize {
        if self.socket.unsent() == 0 {
            self.wrote_at = now;
        }
        self.socket.unsent()
    }

    #[inline]
    pub fn sent(&mut self, count: usize, now: Time) {
        self.socket.sent(count);
        self.usage.sent(count, self.socket.unsent());
        self.wrote_at = now;
    }

    /// Its output, and what is held back before it.
    #[inline]
    pub fn unread_bytes(&self) -> usize {
        self.socket.unsent() + self.usage.delayed()
    }

    pub fn is_not_reading(&self, now: Time) -> bool {
        self.socket.unsent() > 0 && now.saturating_sub(self.wrote_at) >= NOT_READING_AFTER
    }

    /// Something that kept us from reading it may have ended.
    #[inline]
    pub fn resume_reading(&mut self, cx: &mut Context) {
        if self.socket.is_paused() {
            if !self.usage.has_too_many_replies(cx.limits()) {
                self.flow.note_resumed(cx.now);
            }
            self.socket.resume(&mut cx.actions);
        }
    }

    #[inline]
    pub fn count_messages(&mut self, direction: Direction, count: u64, size: u64, cx: &mut Context) {
        self.messages[direction as usize] += count;
        cx.counts.count(direction, count, size);
    }

    pub fn message_count(&self, direction: Direction) -> u64 {
        self.messages[direction as usize]
    }

    /// Its next events, in both directions, wait this long.
    pub fn throttle(&mut self, wait: Duration, cx: &mut Context) {
        let until = cx.after_hold(wait);
        self.flow.throttle(until);
        self.review_at(until, cx);
    }

    pub fn run_throttle(&mut self, cx: &mut Context) {
        if self.flow.expire_throttle(cx.now) {
            self.wake(cx);
        } else if self.flow.throttled_until() > cx.now {
            self.review_at(self.flow.throttled_until(), cx);
        }
    }

    pub fn block(&mut self, reason: &[u8], cx: &mut Context) {
        if self.flow.block() && self.understands_blocked && self.is_open() {
            self.send(0, &Method::ConnectionBlocked { reason }, cx);
        }
    }

    /// A publish has to wait, which is worth telling the client if the reason is an outage.
    pub fn block_if_held(&mut self, cx: &mut Context) {
        // Some libraries refuse to publish once they are blocked.
        let is_outage = |recovery: &Recovery| self.cutover.is_none() || !recovery.is_young(cx.now);
        if self.recovery().is_some_and(is_outage) && cx.settings.auth.admit_in_outage.is_zero() {
            self.block(b"the proxy is reconnecting to the broker", cx);
        }
    }

    /// Does nothing while an outage or its pool's alarm goes on.
    pub fn unblock(&mut self, cx: &mut Context) {
        if !self.is_held() && self.flow.unblock() && self.understands_blocked && self.is_open() {
            self.send(0, &Method::ConnectionUnblocked {}, cx);
        }
    }

    /// The broker's connection.update-secret-ok.
    pub fn secret_accepted(&mut self, cx: &mut Context) {
        let Some(answers) = self.secret_mut().map(Secret::accepted) else { return };
        if self.phase().takes_answers() {
            (0..answers).for_each(|_| self.send(0, &Method::UpdateSecretOk {}, cx));
        }
        self.wake(cx);
    }
}

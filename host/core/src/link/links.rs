//! A worker's links and lanes, and all that is sent on a lane.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slotmap::SlotMap;

use super::connection::{Link, Role};
use super::lane::{CloseFacts, CloseStep, Lane, Owner};
use super::pending::Requester;
use crate::batch::Batch;
use crate::context::Context;
use crate::frame::Frame;
use crate::frame::{Method, code, flag};
use crate::id::{ClientId, LaneId, LinkId, Name, Task};
use crate::message::{Assembly, Content};
use crate::policy::ChannelMode;
use crate::rabbitmq::FENCE;
use crate::rabbitmq::qos::Qos;
use crate::session::{LinkClass, Session, Sessions};
use crate::socket::Action;
use crate::upstream::Upstream;

/// Unsent deliveries past this stop us reading a private link, which is how its broker is slowed.
const DELIVERY_WINDOW: usize = 512 * 1024;

/// How far a lane's close has come, where that concerns its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closed {
    NotYet,
    /// The broker has all that was sent, so the owner can go on without the lane.
    ForOwner,
    Fully,
}

#[derive(Default)]
pub struct Links {
    /// Boxed, because a slot map never shrinks.
    links: SlotMap<LinkId, Box<Link>>,
    lanes: SlotMap<LaneId, Box<Lane>>,
    /// These two spare each client that waits at `limits.links` a look at all links. Any may be in use again.
    unused: BTreeSet<LinkId>,
    retiring: BTreeSet<LinkId>,
}

macro_rules! index {
    ($id:ty => $field:ident: $output:ty) => {
        impl Index<$id> for Links {
            type Output = $output;

            #[inline(always)]
            fn index(&self, id: $id) -> &$output {
                crate::steps::count(1);
                &self.$field[id]
            }
        }

        impl IndexMut<$id> for Links {
            #[inline]
            fn index_mut(&mut self, id: $id) -> &mut $output {
                &mut self.$field[id]
            }
        }
    };
}

index!(LinkId => links: Link);
index!(LaneId => lanes: Lane);

impl Links {
    #[inline]
    pub fn find(&self, id: LinkId) -> Option<&Link> {
        self.links.get(id).map(|link| &**link)
    }

    #[inline]
    pub fn has_lane(&self, id: LaneId) -> bool {
        self.lanes.contains_key(id)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (LinkId, &Link)> {
        self.links.iter().map(|(id, link)| (id, &**link)).inspect(|_| crate::steps::count(1))
    }

    #[cfg(test)]
    pub fn lanes(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        self.lanes.iter().map(|(id, lane)| (id, &**lane))
    }

    pub fn select(&self, wanted: impl Fn(&Link) -> bool) -> Vec<LinkId> {
        self.iter().filter(|(_, link)| wanted(link)).map(|(id, _)| id).collect()
    }

    #[inline]
    pub fn link_of(&self, lane: LaneId) -> &Link {
        &self.links[self.lanes[lane].link()]
    }

    #[inline]
    fn with_link(&mut self, lane: LaneId) -> (&mut Lane, &mut Link) {
        let lane = &mut self.lanes[lane];
        let link = &mut self.links[lane.link()];
        (lane, link)
    }

    pub fn dial(&mut self, upstream: Arc<Upstream>, is_probe: bool, cx: &mut Context) -> LinkId {
        let id = self.links.insert_with_key(|id| Box::new(Link::new(id, upstream.clone(), is_probe, cx)));
        cx.timers.arm(Task::Link(id), self.links[id].deadline());
        cx.actions.push_back(Action::Dial(id, upstream));
        id
    }

    pub fn remove(&mut self, id: LinkId, cx: &mut Context) {
        cx.timers.cancel(Task::Link(id));
        self.links.remove(id);
        self.unused.remove(&id);
        self.retiring.remove(&id);
    }

    /// After a change that may have left it so.
    pub fn note_unused(&mut self, id: LinkId) {
        self.unused.insert(id);
        self.retiring.remove(&id);
    }

    pub fn first_unused(&mut self) -> Option<LinkId> {
        while self.unused.first().is_some_and(|&id| !self[id].is_unused()) {
            self.unused.pop_first();
        }
        self.unused.first().copied()
    }

    pub fn retiring(&self) -> impl Iterator<Item = &Link> {
        self.retiring.iter().map(|&id| &self[id])
    }

    /// Parts a private link from its client.
    pub fn take_from(&mut self, session: &mut Session, cx: &mut Context) {
        let Some(id) = session.membership().private_link() else { return };
        let link = &mut self.links[id];
        link.set_role(if link.is_dialling() { Role::Spare } else { Role::Retiring });
        link.socket_mut().resume(&mut cx.actions);
        session.membership_mut().lose_private_link();
        self.retiring.insert(id);
    }

    pub fn take_owner(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) -> Option<ClientId> {
        self.links[id].owner().inspect(|&client| self.take_from(sessions.session(client), cx))
    }

    /// Whether its owner has room for more deliveries.
    #[inline]
    pub fn may_read_private(&self, id: LinkId, owner: &Session, cx: &Context) -> bool {
        !owner.is_open()
            // A dial that timed out unread would count against the broker.
            || self.links[id].is_dialling()
            || !self.links[id].socket().is_writable()
            || owner.unread_bytes() <= DELIVERY_WINDOW.min(cx.limits().buffer_per_client).min(cx.budget.delivery_window())
    }

    /// Something that kept us from reading the client or its private link may have ended.
    #[inline]
    pub fn resume_reading(&mut self, session: &mut Session, cx: &mut Context) {
        session.resume_reading(cx);
        if let Some(link) = session.membership().private_link()
            && self.links[link].socket().is_paused()
            && self.may_read_private(link, session, cx)
        {
            self.links[link].socket_mut().resume(&mut cx.actions);
        }
    }

    pub fn start_message(&mut self, id: LaneId, method: &[u8]) {
        self.change_assembly(id, |assembly| *assembly = Some(Assembly::start(method)));
    }

    /// Returns the message once it is whole.
    pub fn assemble(&mut self, id: LaneId, frame: Frame) -> Result<Option<Box<Assembly>>, &'static str> {
        if self.lanes[id].channel().is_none() {
            self.discard_message(id);
        }
        self.change_assembly(id, |assembly| {
            assembly.as_mut().map(|assembly| assembly.take(frame)).transpose()?;
            Ok(assembly.take_if(|assembly| assembly.is_whole()))
        })
    }

    /// Drops the body that is arriving, for a lane whose messages no client will be given.
    pub fn discard_message(&mut self, id: LaneId) {
        self.change_assembly(id, |assembly| assembly.iter_mut().for_each(|assembly| assembly.discard()));
    }

    fn change_assembly<T>(&mut self, id: LaneId, change: impl FnOnce(&mut Option<Box<Assembly>>) -> T) -> T {
        let (lane, link) = self.with_link(id);
        lane.assembly_mut().iter().for_each(|assembly| link.arriving_mut().remove(assembly.unfinished()));
        let result = change(lane.assembly_mut());
        lane.assembly_mut().iter().for_each(|assembly| link.arriving_mut().add(assembly.unfinished()));
        result
    }

    /// Stops reading the client if the lane's link is full, and says so.
    #[inline]
    pub fn stall_if_full(&mut self, lane: LaneId, session: &mut Session, cx: &Context) -> bool {
        let (lane, link) = self.with_link(lane);
        let is_full = link.is_full(cx);
        if is_full && session.flow_mut().stall_on(lane.link()) {
            link.add_stalled(session.id());
        }
        is_full
    }

    pub fn is_stalling(&self, session: &Session, cx: &Context) -> bool {
        let link = session.flow().stalled_on().and_then(|link| self.find(link));
        link.is_some_and(|link| link.is_full(cx) && link.is_open())
    }

    /// Each gets one read now, whoever fills the link first. That is what shares it fairly.
    #[inline]
    pub fn release_stalled(&mut self, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
        for client in self.links[id].take_stalled() {
            let Some(session) = sessions.find_session(client) else { continue };
            session.flow_mut().end_stall().into_iter().for_each(|channel| cx.schedule(Task::Channel(channel)));
            self.resume_reading(session, cx);
        }
    }

    /// Sends connection.unblocked, unless something still blocks the client.
    pub fn unblock(&self, session: &mut Session, cx: &mut Context) {
        if !session.membership().private_link().is_some_and(|link| self.links[link].is_blocked()) {
            session.unblock(cx);
        }
    }

    /// The caller has checked for room. Frames may follow at once, without waiting for open-ok.
    pub fn open_lane(&mut self, link: LinkId, owner: Owner, cx: &mut Context) -> LaneId {
        let id = self.links[link].lanes().spare().unwrap_or_else(|| self.open_spare(link, cx));
        self.links[link].lanes_mut().take_spare(true);
        self.lanes[id].replace_owner(Some(owner));
        id
    }

    fn open_spare(&mut self, link: LinkId, cx: &mut Context) -> LaneId {
        let id = self.lanes.insert_with_key(|id| Box::new(Lane::new(link, self.links[link].lanes_mut().add_spare(id))));
        self.send(id, &Method::ChannelOpen { reserved: &[] }, cx);
        id
    }

    /// Follows the close of a client's lane, so a spare never raises the link's count of channels.
    pub fn keep_spare(&mut self, id: LinkId, is_allowed: bool, cx: &mut Context) {
        let link = &mut self.links[id];
        let is_wanted = link.lanes_mut().note_close(cx.now) && is_allowed && !cx.stopping;
        let is_fit = link.is_open()
            && matches!(link.role(), Role::Shared(LinkClass::Publishers) | Role::Idle)
            && link.is_healthy(cx.now);
        // An idle link is taken to have room, even while its spare is being closed.
        if is_wanted && is_fit && link.room(cx.settings.pool.max_channels) > 1 {
            let lane = self.open_spare(id, cx);
            cx.timers.arm(Task::Lane(lane), self.links[id].lanes().spare_until());
        }
    }

    #[inline]
    fn send(&mut self, id: LaneId, method: &Method, cx: &mut Context) {
        let (lane, link) = self.with_link(id);
        link.send(lane.number(), method, cx);
    }

    pub fn send_request(&mut self, id: LaneId, method: &Method, requester: Requester, cx: &mut Context) {
        let (lane, link) = self.with_link(id);
        if matches!(method, Method::QueueDeclare { flags, .. } if flags & flag::QUEUE_EXCLUSIVE != 0) {
            link.dedicate();
        }
        if lane.note_request(method, requester) {
            link.send(lane.number(), method, cx);
        }
    }

    pub fn send_cancel(&mut self, id: LaneId, tag: &[u8], requester: Requester, cx: &mut Context) {
        self.send_request(id, &Method::BasicCancel { tag, flags: 0 }, requester, cx);
    }

    /// Only for a method that cannot fail, since nobody could place its error.
    pub fn send_no_wait(&mut self, id: LaneId, method: &Method, cx: &mut Context) {
        if self.lanes[id].takes_frames() {
            self.send(id, method, cx);
        }
    }

    /// For a new lane.
    pub fn select_mode(&mut self, id: LaneId, mode: ChannelMode, cx: &mut Context) {
        self.lanes[id].set_mode(mode);
        match mode {
            ChannelMode::Plain => {}
            ChannelMode::Confirm => self.send_request(id, &Method::ConfirmSelect { flags: 0 }, Requester::Lane, cx),
            ChannelMode::Transaction => self.send_request(id, &Method::TxSelect {}, Requester::Lane, cx),
        }
    }

    pub fn sync_qos(&mut self, id: LaneId, wanted: Qos, cx: &mut Context) {
        for request in self.lanes[id].qos_mut().change_to(wanted).iter().flatten() {
            self.send_request(id, request, Requester::Lane, cx);
        }
    }

    #[inline]
    pub fn send_settlement(&mut self, id: LaneId, method: &Method, cx: &mut Context) {
        let (lane, link) = self.with_link(id);
        if lane.note_settlement(cx.now) {
            link.send(lane.number(), method, cx);
        }
    }

    /// Says whether the link is full now.
    #[inline(always)]
    pub fn send_publish(&mut self, id: LaneId, content: Content, is_hazard: bool, cx: &mut Context) -> bool {
        let (lane, link) = self.with_link(id);
        let size = content.size;
        if link.is_open() {
            link.socket_mut().send_content(&mut cx.actions, lane.number(), content);
        }
        self.note_publishes(id, 1, size, is_hazard, cx)
    }

    /// Says whether the link is full now.
    pub fn send_batch(&mut self, id: LaneId, batch: &Batch, cx: &mut Context) -> bool {
        let (lane, link) = self.with_link(id);
        if link.is_open() {
            link.socket_mut().send_batch(&mut cx.actions, lane.number(), batch, |_| ());
        }
        self.note_publishes(id, batch.len() as u64, batch.size(), false, cx)
    }

    #[inline(always)]
    fn note_publishes(&mut self, id: LaneId, count: u64, size: u64, is_hazard: bool, cx: &mut Context) -> bool {
        let (lane, link) = self.with_link(id);
        let was_far_behind = lane.pending().is_far_behind();
        lane.pending_mut().note_publishes(count, size, is_hazard, cx.now);
        if lane.mode() == ChannelMode::Plain
            && let Some(due) = lane.pending_mut().start_fence_timer(cx.now)
        {
            cx.timers.arm(Task::Lane(id), due);
        }
        let (is_congested, is_full) = (link.is_congested(), link.is_full(cx));
        if lane.pending_mut().take_volume_check() && matches!(link.role(), Role::Shared(_)) {
            if was_far_behind || is_congested {
                link.note_saturation(id, cx.now);
            }
            if lane.pending().needs_fence_by_volume() {
                self.fence(id, cx);
            }
        }
        is_full
    }

    /// Makes sure that some answer is coming which covers every publish so far.
    pub fn fence(&mut self, id: LaneId, cx: &mut Context) {
        let lane = &self.lanes[id];
        // In a transaction the commit is the fence, and nothing may be sent while that waits.
        if lane.pending().needs_fence() && lane.mode() != ChannelMode::Transaction {
            self.send_request(id, &FENCE, Requester::Lane, cx);
        }
    }

    /// Sends the fence that is due, and closes a spare that nobody came for.
    pub fn run_lane_timer(&mut self, id: LaneId, cx: &mut Context) {
        if self.lanes[id].pending_mut().expire_fence_timer(cx.now) {
            self.fence(id, cx);
        }
        let (lane, link) = self.with_link(id);
        cx.timers.arm(Task::Lane(id), lane.pending().next_fence());
        let table = link.lanes_mut();
        if table.spare() == Some(id) && cx.now < table.spare_until() {
            cx.timers.arm(Task::Lane(id), table.spare_until());
        } else if table.spare() == Some(id) {
            table.take_spare(false);
            self.close_lane(id, cx);
        }
        cx.schedule(Task::Lane(id));
    }

    pub fn close_lane(&mut self, id: LaneId, cx: &mut Context) {
        self.close_consuming_lane(id, Vec::new(), false, cx);
    }

    /// Starts the lane's one close. Its owner, if it has one, keeps it until the broker has let go.
    pub fn close_consuming_lane(&mut self, id: LaneId, consumers: Vec<Name>, holds_deliveries: bool, cx: &mut Context) {
        if self.lanes[id].start_close(consumers, holds_deliveries, cx.now) {
            cx.schedule(Task::Lane(id));
        }
    }

    /// `channels_are_scarce` if the broker allows this login few of them.
    pub fn advance_close(
        &mut self,
        id: LaneId,
        awaits_confirms: bool,
        channels_are_scarce: bool,
        cx: &mut Context,
    ) -> Closed {
        let (lane, link) = self.with_link(id);
        let is_urgent = link.is_dedicated() || channels_are_scarce;
        let facts = CloseFacts { awaits_confirms, is_urgent, link_is_blocked: link.is_blocked() };
        match lane.advance_close(facts, cx.now) {
            CloseStep::WaitForBroker => {}
            CloseStep::WaitUntil(until) => cx.timers.arm(Task::Lane(id), until),
            CloseStep::Flush(consumers, until) => {
                consumers.iter().for_each(|tag| self.send_cancel(id, tag, Requester::Lane, cx));
                self.send_request(id, &FENCE, Requester::Lane, cx);
                cx.timers.arm(Task::Lane(id), until);
            }
            CloseStep::LingerAlone(until) => {
                cx.timers.arm(Task::Lane(id), until);
                return Closed::ForOwner;
            }
            CloseStep::SendClose => self.send_close(id, cx),
            CloseStep::Finish => return self.take_close_ok(id, cx),
        }
        Closed::NotYet
    }

    pub fn send_close(&mut self, id: LaneId, cx: &mut Context) {
        self.send(id, &Method::ChannelClose { code: code::SUCCESS, text: b"OK", class: 0, method: 0 }, cx);
    }

    /// The broker's channel.close-ok.
    pub fn take_close_ok(&mut self, id: LaneId, cx: &mut Context) -> Closed {
        if self.lanes[id].is_crossed() {
            self.send(id, &Method::ChannelCloseOk {}, cx);
        }
        if self.lanes[id].awaits_close_ok() { Closed::Fully } else { Closed::NotYet }
    }

    /// Answers the broker's channel.close, unless that crossed ours: if our close and close-ok reach
    /// the broker together, it may lose its own close-ok.
    pub fn answer_close(&mut self, id: LaneId, crossed_ours: bool, cx: &mut Context) -> Closed {
        let (lane, link) = self.with_link(id);
        if crossed_ours && link.is_open() {
            cx.timers.arm(Task::Lane(id), lane.cross(cx.now));
            return Closed::ForOwner;
        }
        self.send(id, &Method::ChannelCloseOk {}, cx);
        Closed::Fully
    }

    /// Parts a lane from its owner, who hears nothing more of it, and has the owner go on.
    pub fn detach(&mut self, id: LaneId, session: &mut Session, cx: &mut Context) {
        let (lane, link) = self.with_link(id);
        let Some(owner) = lane.replace_owner(None) else { return };
        link.lanes_mut().note_detached();
        lane.delayed_mut().clear(session.usage_mut());
        if let Owner::Channel(channel) | Owner::Parked(channel) = owner {
            cx.schedule(Task::Channel(channel));
        }
        cx.schedule(Task::Client(session.id()));
    }

    /// Forgets a detached lane, and frees its number. Says whether its link was full.
    pub fn remove_lane(&mut self, id: LaneId, cx: &mut Context) -> bool {
        self.change_assembly(id, Option::take);
        let (lane, link) = self.with_link(id);
        let was_full = link.room(cx.settings.pool.max_channels) == 0;
        link.lanes_mut().remove(lane.number());
        cx.timers.cancel(Task::Lane(id));
        self.lanes.remove(id);
        was_full
    }
}

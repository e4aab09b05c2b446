//! Which lanes a channel has, and its moves between links.

use super::env::{Env, Escalation};
use super::pin::{BRIEFLY, Pin};
use crate::frame::MethodId;
use crate::id::{LaneId, Time};
use crate::link::{Links, Owner, Role};
use crate::policy::ChannelMode;
use crate::rabbitmq::errors;
use crate::recovery::Recovery;
use crate::session::{LinkClass, Wait};

/// Lanes that a channel keeps open for publishes that they may buffer.
const MOST_PARKED: usize = 4;

/// What the broker has yet to acknowledge of a channel, which a move must wait for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outstanding {
    pub mode: ChannelMode,
    pub confirms: bool,
    pub transaction: bool,
    /// Those that it cannot settle once it has moved.
    pub deliveries: bool,
}

impl Outstanding {
    /// It has work that can only be done on its lane.
    pub fn holds_up_drain(self) -> bool {
        self.transaction || self.deliveries
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoLane {
    /// The channel is woken when it is worth asking again.
    Wait,

    /// The client is being given up.
    Refused,
}

pub struct Placement {
    lane: Option<LaneId>,
    /// With `pool.share_consumers`, the lane of its consumers, on a link that carries no publishes.
    consumer_lane: Option<LaneId>,
    is_leaving_consumer_lane: bool,
    /// Those that it has left and keeps open, the oldest first.
    parked: Vec<LaneId>,
    pin: Option<Pin>,
    pinned_until: Time,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            lane: None,
            consumer_lane: None,
            is_leaving_consumer_lane: false,
            parked: Vec::new(),
            pin: None,
            pinned_until: Time::MAX,
        }
    }
}

impl Placement {
    #[inline]
    pub fn lane(&self) -> Option<LaneId> {
        self.lane
    }

    #[inline]
    pub fn consumer_lane(&self) -> Option<LaneId> {
        self.consumer_lane
    }

    /// The one that its deliveries come on.
    #[inline]
    pub fn delivery_lane(&self) -> Option<LaneId> {
        self.consumer_lane.or(self.lane)
    }

    pub fn lanes(&self) -> impl Iterator<Item = LaneId> + use<> {
        self.lane.into_iter().chain(self.consumer_lane)
    }

    #[inline]
    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    pub fn parked(&self) -> &[LaneId] {
        &self.parked
    }

    pub fn start_leaving_consumer_lane(&mut self) {
        self.is_leaving_consumer_lane = self.consumer_lane.is_some();
    }

    #[inline]
    pub fn is_leaving_consumer_lane(&self) -> bool {
        self.is_leaving_consumer_lane
    }

    /// Its consumers' lane, if they are to move.
    #[inline]
    pub fn consumer_lane_to_leave(&mut self, links: &Links) -> Option<LaneId> {
        let lane = self.consumer_lane?;
        self.is_leaving_consumer_lane |= links.link_of(lane).is_draining();
        self.is_leaving_consumer_lane.then_some(lane)
    }

    #[inline]
    pub fn pin(&self) -> Option<Pin> {
        self.pin
    }

    pub fn has_lasting_pin(&self) -> bool {
        self.pin.is_some_and(Pin::lasts)
    }

    /// A lasting pin is never replaced, and a brief one does not cut a suspect's time short.
    pub fn add_pin(&mut self, pin: Pin, env: &mut Env) {
        if self.has_lasting_pin() {
            return;
        }
        if self.pin == Some(Pin::Suspect) && !pin.lasts() {
            self.pinned_until = self.pinned_until.max(env.cx.now + BRIEFLY);
        } else {
            if self.pin.replace(pin) != Some(pin) {
                env.cx.metrics().pins.with_label_values(&[pin.label()]).inc();
            }
            self.pinned_until = pin.duration().map_or(Time::MAX, |duration| env.cx.now + duration);
        }
        if pin.lasts() {
            env.session.channels_mut().note_lasting_pin();
            if env.session.channels().lasting_pins() == 1 {
                env.pool.share_unnamed_link(env.session, env.links, env.cx);
            }
        }
        env.wake_at(self.pinned_until);
    }

    /// For a request that has waited for a private link and no longer needs one, as when another
    /// client has made the same declare meanwhile.
    pub fn drop_precaution(&mut self, env: &mut Env) {
        if self.pin.is_some_and(Pin::is_precaution) && env.session.membership().private_link().is_none() {
            (self.pin, self.pinned_until) = (None, Time::MAX);
            if env.session.membership().waits_for(Wait::Private) && env.session.channels().lasting_pins() == 0 {
                env.session.withdraw_request_for_private_link(env.cx);
            }
        }
    }

    /// Where a lane cannot be closed safely after many publishes, those do not go on a link that was taken for a moment.
    #[inline]
    pub fn end_precaution_for_publishes(&mut self, env: &mut Env) {
        let is_at_risk = |lane: LaneId| {
            env.links[lane].mode() == ChannelMode::Plain
                && env.links.link_of(lane).version().may_drop_publishes_at_close()
        };
        if self.pin.is_some_and(Pin::is_precaution) && self.lane.is_some_and(is_at_risk) {
            (self.pin, self.pinned_until) = (None, Time::MAX);
        }
    }

    /// `is_needed` while the command that set the pin may still be waiting for its link or its answer.
    pub fn expire_pin(&mut self, is_needed: bool, env: &mut Env) {
        if self.pinned_until <= env.cx.now {
            let is_private = |&lane: &LaneId| env.links.link_of(lane).owner().is_some();
            if is_needed
                || self.lane.filter(is_private).is_some_and(|lane| may_buffer(lane, env.links))
                || env.pool.is_channel_limited(env.cx.now)
            {
                self.pinned_until = env.cx.now + BRIEFLY;
            } else {
                (self.pin, self.pinned_until) = (None, Time::MAX);
            }
        }
        env.wake_at(self.pinned_until);
    }

    #[inline]
    pub fn has_publishes_in_flight(&self, lane: LaneId, outstanding: Outstanding, links: &Links) -> bool {
        self.lane == Some(lane)
            && match outstanding.mode {
                ChannelMode::Plain => links[lane].pending().unfenced() > 0,
                ChannelMode::Confirm => outstanding.confirms,
                ChannelMode::Transaction => outstanding.transaction,
            }
    }

    /// Its lane, in the usual case that nothing speaks against using that again.
    #[inline(always)]
    pub fn usable_lane(&self, outstanding: Outstanding, env: &Env) -> Option<LaneId> {
        let (lane, now) = (self.lane?, env.cx.now);
        let link = env.links.link_of(lane);
        // With publishes in flight it stays even on a link that is saturated, as a flooder's own is.
        let suits =
            link.is_healthy(now) || (!link.is_draining() && self.has_publishes_in_flight(lane, outstanding, env.links));
        let is_usable = suits
            && !env.links[lane].is_due_for_reopening(now)
            && self.pin.is_some() == link.owner().is_some()
            && !env.session.is_held();
        is_usable.then_some(lane)
    }

    /// The lane for the channel's next publish or request. It moves the channel if that is called for.
    pub fn acquire_lane(&mut self, outstanding: Outstanding, env: &mut Env) -> Result<LaneId, NoLane> {
        if let Some(lane) = self.usable_lane(outstanding, env) {
            return Ok(lane);
        }
        if is_rebuilding(env) {
            return Err(NoLane::Wait);
        }
        if let Some(lane) = self.lane {
            if !self.is_misplaced(lane, env.links) && !self.would_rather_move(lane, outstanding, env) {
                env.links[lane].cancel_move();
                // A draining private link is falling quiet, so only an open transaction may go on.
                let may_use = !env.links.link_of(lane).is_draining() || outstanding.holds_up_drain();
                return if may_use { Ok(lane) } else { Err(NoLane::Wait) };
            }
            self.leave(lane, outstanding, env)?;
        }
        if env.pool.is_channel_limited(env.cx.now) {
            self.add_pin(Pin::Suspect, env);
        }
        if let Some(lane) = self.unpark(env) {
            env.links.select_mode(lane, outstanding.mode, env.cx);
            return Ok(*self.lane.insert(lane));
        }
        let link = match self.pin {
            None => env.pool.acquire_shared(LinkClass::Publishers, env.session, env.links, env.cx),
            Some(_) => env.pool.acquire_private(env.session, env.links, env.cx).map_err(|reason| {
                env.escalate(Escalation::GiveUp(reason));
                NoLane::Refused
            })?,
        };
        let lane = env.links.open_lane(link.ok_or(NoLane::Wait)?, Owner::Channel(env.id), env.cx);
        env.links.select_mode(lane, outstanding.mode, env.cx);
        Ok(*self.lane.insert(lane))
    }

    /// The lane that the channel's consumers are on or are to go on.
    pub fn acquire_delivery_lane(&mut self, outstanding: Outstanding, env: &mut Env) -> Result<LaneId, NoLane> {
        if self.consumer_lane.is_none() && self.has_lasting_pin() {
            return self.acquire_lane(outstanding, env);
        }
        if is_rebuilding(env) {
            return Err(NoLane::Wait);
        }
        self.fence_publishes(env)?;
        if let Some(lane) = self.consumer_lane {
            return if env.links.link_of(lane).is_draining() { Err(NoLane::Wait) } else { Ok(lane) };
        }
        if env.pool.is_channel_limited(env.cx.now) {
            self.add_pin(Pin::Consume, env);
            return self.acquire_lane(outstanding, env);
        }
        if let Some(lane) = self.lane.filter(|&lane| env.links[lane].pending().published() == 0) {
            self.leave(lane, outstanding, env)?;
        }
        let link = env.pool.acquire_shared(LinkClass::Consumers, env.session, env.links, env.cx).ok_or(NoLane::Wait)?;
        Ok(*self.consumer_lane.insert(env.links.open_lane(link, Owner::Channel(env.id), env.cx)))
    }

    /// What goes on the consumers' lane must not overtake a publish on the other.
    pub fn fence_publishes(&self, env: &mut Env) -> Result<(), NoLane> {
        let Some(lane) = self.lane.filter(|&lane| env.links[lane].pending().unfenced() > 0) else { return Ok(()) };
        env.links.fence(lane, env.cx);
        Err(NoLane::Wait)
    }

    /// An idle channel lets go of a lane that it would have to leave anyway, so that its link can be freed.
    pub fn leave_misplaced_lane(&mut self, outstanding: Outstanding, env: &mut Env) -> Result<(), NoLane> {
        let misplaced = self.lane.filter(|&lane| self.is_misplaced(lane, env.links));
        misplaced.map_or(Ok(()), |lane| self.leave(lane, outstanding, env))
    }

    /// Closes its lane and those parked for publishes, if they are on shared links.
    pub fn leave_shared_lanes(&mut self, outstanding: Outstanding, env: &mut Env) -> Result<(), NoLane> {
        if let Some(lane) = self.lane.filter(|&lane| env.links.link_of(lane).owner().is_none()) {
            self.leave(lane, outstanding, env)?;
        }
        for lane in self.parked.clone() {
            if is_for_publishers(lane, env.links) {
                self.close(lane, env);
            }
        }
        Ok(())
    }

    /// The lane that it has waited too long to leave, for confirms that do not come.
    #[inline]
    pub fn overdue_lane(&self, outstanding: Outstanding, env: &mut Env) -> Option<LaneId> {
        let lane = self.lane.filter(|&lane| env.links[lane].is_move_overdue(env.cx.now))?;
        if !self.is_misplaced(lane, env.links) && !self.would_rather_move(lane, outstanding, env) {
            env.links[lane].cancel_move();
            return None;
        }
        (outstanding.mode == ChannelMode::Confirm && outstanding.confirms && !env.links.link_of(lane).is_blocked())
            .then_some(lane)
    }

    fn is_misplaced(&self, lane: LaneId, links: &Links) -> bool {
        let link = links.link_of(lane);
        match link.owner() {
            // Leaving takes an answer, and none comes while the client leaves its deliveries unread.
            Some(_) => self.pin.is_none() && !link.socket().is_paused(),
            None => self.pin.is_some() || link.is_draining(),
        }
    }

    fn would_rather_move(&self, lane: LaneId, outstanding: Outstanding, env: &Env) -> bool {
        let (link, now) = (env.links.link_of(lane), env.cx.now);
        let in_flight = self.has_publishes_in_flight(lane, outstanding, env.links);
        // A channel with nothing in flight gets away from a neighbour's alarm or flood.
        let is_disturbed = matches!(link.role(), Role::Shared(_))
            && !in_flight
            && (link.is_blocked()
                || (link.is_saturated_by_others(lane, now) && env.pool.offers_healthy_link(env.links, env.cx)));
        // A lasting pin means that the lane may hold consumers and deliveries. Only a lane that has never
        // worked is worth making its publisher wait for the outstanding confirms.
        let is_failing = env.links[lane].is_due_for_reopening(now)
            && !self.has_lasting_pin()
            && !(env.links[lane].has_ever_acked() && in_flight);
        is_disturbed || is_failing
    }

    /// Fails while the broker may not have all that was sent on the lane.
    fn leave(&mut self, lane: LaneId, outstanding: Outstanding, env: &mut Env) -> Result<(), NoLane> {
        if self.has_publishes_in_flight(lane, outstanding, env.links) {
            env.links[lane].start_move(env.cx.now);
            env.wake_at(env.cx.now + BRIEFLY);
            env.links.fence(lane, env.cx);
            return Err(NoLane::Wait);
        }
        let link = env.links.link_of(lane);
        let has_room = !env.pool.has_met_channel_limit() && env.cx.shared.has_spare_links(env.cx.limits().links);
        if may_buffer(lane, env.links) && is_for_publishers(lane, env.links) && !link.is_draining() && has_room {
            if self.parked.len() >= MOST_PARKED {
                let oldest = self.parked.iter().copied().find(|&it| is_for_publishers(it, env.links));
                oldest.into_iter().for_each(|oldest| self.close(oldest, env));
            }
            self.park(lane, env);
        } else {
            self.close(lane, env);
        }
        Ok(())
    }

    fn close(&mut self, lane: LaneId, env: &mut Env) {
        self.detach(lane, env);
        env.links.close_lane(lane, env.cx);
    }

    /// Leaves a lane and keeps it open.
    pub fn park(&mut self, lane: LaneId, env: &mut Env) {
        self.forget(lane);
        self.parked.push(lane);
        env.links[lane].cancel_move();
        env.links[lane].set_parked(true);
    }

    /// A lane on a shared link that it can go back to.
    fn unpark(&mut self, env: &mut Env) -> Option<LaneId> {
        let (links, now) = (&*env.links, env.cx.now);
        let suits = |&lane: &LaneId| {
            is_for_publishers(lane, links)
                && links.link_of(lane).is_healthy(now)
                && !links[lane].is_due_for_reopening(now)
        };
        let lane = self.parked.remove(self.parked.iter().position(suits).filter(|_| self.pin.is_none())?);
        env.links[lane].set_parked(false);
        Some(lane)
    }

    /// Closes the parked lanes on which nothing is `held`. One for publishes stays, unless its link is drained.
    pub fn close_parked(&mut self, held: impl Fn(LaneId) -> bool, env: &mut Env) {
        for lane in self.parked.clone() {
            match is_for_publishers(lane, env.links) {
                true if env.links.link_of(lane).is_draining() => self.close(lane, env),
                false if !held(lane) => env.links.close_lane(lane, env.cx),
                _ => {}
            }
        }
    }

    /// The channel is closing. It waits for the lanes that had deliveries, whose acks its close-ok vouches for.
    pub fn close_all_parked(&mut self, held: impl Fn(LaneId) -> bool, env: &mut Env) {
        for lane in self.parked.clone() {
            match is_for_publishers(lane, env.links) {
                true => self.close(lane, env),
                false => env.links.close_consuming_lane(lane, Vec::new(), held(lane), env.cx),
            }
        }
    }

    fn forget(&mut self, lane: LaneId) {
        self.lane.take_if(|ours| *ours == lane);
        self.consumer_lane.take_if(|ours| *ours == lane);
        self.is_leaving_consumer_lane &= self.consumer_lane.is_some();
        self.parked.retain(|&ours| ours != lane);
    }

    /// The channel hears nothing more of the lane.
    pub fn detach(&mut self, lane: LaneId, env: &mut Env) {
        self.forget(lane);
        env.links.detach(lane, env.session, env.cx);
    }
}

fn is_for_publishers(lane: LaneId, links: &Links) -> bool {
    links.link_of(lane).role() == Role::Shared(LinkClass::Publishers)
}

/// The broker may still keep publishes for a queue that has paused, which a close would drop. Nothing shows when it has none.
fn may_buffer(lane: LaneId, links: &Links) -> bool {
    links[lane].has_had_many_unconfirmed() && links.link_of(lane).version().may_drop_publishes_at_close()
}

/// What the channel uses may not exist at the broker yet.
fn is_rebuilding(env: &Env) -> bool {
    env.session.recovery().is_some_and(Recovery::is_rebuilding)
}

/// A method or header cannot be cut, and one that is too long would end the link. None if it closes the client.
#[inline]
pub fn require_fit(payload_len: usize, about: MethodId, lane: LaneId, env: &mut Env) -> Option<()> {
    let frame_max = env.links.link_of(lane).socket().frame_max();
    if payload_len > frame_max as usize {
        env.escalate(Escalation::CloseAndRelease(errors::frame_too_large(about, payload_len, frame_max)));
        return None;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::MethodId;
    use crate::session::Wait;
    use crate::testing::{Fixture, ms, names, settings, with_publish};

    const PLAIN: Outstanding =
        Outstanding { mode: ChannelMode::Plain, confirms: false, transaction: false, deliveries: false };
    const UNCONFIRMED: Outstanding =
        Outstanding { mode: ChannelMode::Confirm, confirms: true, transaction: false, deliveries: false };

    /// With a lane on a shared link, and a second link to move to.
    fn placed() -> (Placement, Fixture, LaneId) {
        let (mut placement, mut fixture) = (Placement::default(), Fixture::with_links(2, settings()));
        let lane = placement.acquire_lane(PLAIN, &mut fixture.env()).unwrap();
        assert!(matches!(fixture.links().link_of(lane).role(), Role::Shared(LinkClass::Publishers)));
        assert_eq!(names(&fixture.sent_on(lane)), ["channel.open"]);
        (placement, fixture, lane)
    }

    #[test]
    fn with_no_link_the_client_joins_the_queue() {
        let mut fixture = Fixture::with_links(0, settings());
        assert_eq!(Placement::default().acquire_lane(PLAIN, &mut fixture.env()), Err(NoLane::Wait));
        assert!(fixture.session.membership().waits_for(Wait::Shared));
    }

    #[test]
    fn a_pin_moves_it_only_when_the_broker_has_its_publishes() {
        let (mut placement, mut fixture, shared) = placed();
        with_publish(|content| fixture.pools.links_mut().send_publish(shared, content, false, &mut fixture.cx));
        placement.add_pin(Pin::Get, &mut fixture.env());
        assert_eq!(placement.acquire_lane(PLAIN, &mut fixture.env()), Err(NoLane::Wait));
        assert_eq!(names(&fixture.sent_on(shared)), ["basic.publish", "channel.flow"]);
        fixture.pools.links_mut()[shared].pending_mut().take_answer(MethodId::CHANNEL_FLOW_OK, ms(1));
        let private = placement.acquire_lane(PLAIN, &mut fixture.env()).unwrap();
        assert_eq!(fixture.links().link_of(private).owner(), Some(fixture.session.id()));
        assert!(!fixture.links()[shared].is_open() && fixture.links()[shared].owner().is_none());
    }

    #[test]
    fn a_move_waits_for_confirms_but_not_for_ever_and_the_new_lane_gets_the_mode() {
        let (mut placement, mut fixture, _) = placed();
        placement.add_pin(Pin::Get, &mut fixture.env());
        assert_eq!(placement.acquire_lane(UNCONFIRMED, &mut fixture.env()), Err(NoLane::Wait));
        assert_eq!(placement.overdue_lane(UNCONFIRMED, &mut fixture.env()), None);
        fixture.cx.now = ms(30_000);
        assert_eq!(placement.overdue_lane(PLAIN, &mut fixture.env()), None);
        assert_eq!(placement.overdue_lane(UNCONFIRMED, &mut fixture.env()), placement.lane());
        let lane = placement.acquire_lane(Outstanding { confirms: false, ..UNCONFIRMED }, &mut fixture.env()).unwrap();
        assert_eq!(names(&fixture.sent_on(lane)), ["channel.open", "confirm.select"]);
    }

    #[test]
    fn it_leaves_a_blocked_link_unless_its_own_publishes_are_there() {
        let (mut placement, mut fixture, lane) = placed();
        let link = fixture.links()[lane].link();
        fixture.pools.links_mut()[link].block();
        assert_eq!(placement.acquire_lane(UNCONFIRMED, &mut fixture.env()), Ok(lane));
        let next = placement.acquire_lane(PLAIN, &mut fixture.env()).unwrap();
        assert_ne!(fixture.links()[next].link(), link);
    }

    #[test]
    fn pins_end_in_their_own_time() {
        let pin_at = |pins: &[Pin], now, is_needed| {
            let (mut placement, mut fixture) = (Placement::default(), Fixture::with_links(0, settings()));
            pins.iter().for_each(|&pin| placement.add_pin(pin, &mut fixture.env()));
            fixture.cx.now = ms(now);
            placement.expire_pin(is_needed, &mut fixture.env());
            placement.pin()
        };
        assert_eq!(pin_at(&[Pin::Delete], 999, false), Some(Pin::Delete));
        assert_eq!(pin_at(&[Pin::Delete], 1000, false), None);
        assert_eq!(pin_at(&[Pin::Delete], 1000, true), Some(Pin::Delete));
        assert_eq!(pin_at(&[Pin::Suspect, Pin::Delete], 59_000, false), Some(Pin::Suspect));
        assert_eq!(pin_at(&[Pin::Suspect, Pin::Get, Pin::Delete, Pin::Consume], 999_000, false), Some(Pin::Get));
    }

    #[test]
    fn a_private_link_that_is_full_gives_the_client_up() {
        let mut fixture = Fixture::with_links(1, settings());
        let mut env = fixture.env();
        let lanes = [(); 5].map(|()| {
            let mut placement = Placement::default();
            placement.add_pin(Pin::Get, &mut env);
            placement.acquire_lane(PLAIN, &mut env).map(drop)
        });
        assert_eq!(lanes, [Ok(()), Ok(()), Ok(()), Ok(()), Err(NoLane::Refused)]);
        assert!(matches!(env.escalation, Some(Escalation::GiveUp(reason)) if reason.reply.code == 530));
    }
}

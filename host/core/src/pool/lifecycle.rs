//! What happens to a link once it is open: it idles, is blocked or drained, and ends.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Pools;
use crate::context::Context;
use crate::frame::{Method, code};
use crate::history::{Event, Kind};
use crate::id::{ClientId, Endpoint, LaneId, LinkId, Task, Time};
use crate::link::{LinkState, Role};
use crate::policy::{Cause, ClientInfo};
use crate::rabbitmq::replies;
use crate::session::Sessions;
use crate::socket::Action;

/// What the end of a link means for those who depend on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Harmless,
    Lost(Cause),
    /// Our close had no answer, so the link may have been dead while it was taken for a sign of its broker.
    Unanswered,
    /// No broker answered the dial. That concerns every pool which uses the upstream.
    Unreachable,
    /// The broker is there and did not take the login. That concerns this pool alone.
    Refused,
}

/// For a link with no lanes and no owner.
pub(super) fn make_idle(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    let link = &mut pools.links[id];
    let Some(pool) = link.pool().map(|pool| &mut pools.all[pool]) else { return };
    pool.unlist(id, link.role());
    link.set_role(Role::Idle);
    if link.is_dedicated() || link.is_draining() {
        return close_link(pools, id, sessions, cx);
    }
    link.idle_for(cx.settings.pool.idle_timeout, cx);
    pool.add_idle(id, link.name());
    pools.links.note_unused(id);
    pool.wake_waiters(sessions, cx);
}

pub fn idle_timed_out(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    // The last link shows us a deleted user or a lost broker, and outlives a changed password.
    if pools.of_link(id).is_some_and(|pool| pool.open_links() == 1 && pool.has_clients()) {
        pools.links[id].idle_for(cx.settings.pool.idle_timeout.max(Duration::from_secs(1)), cx);
    } else {
        close_link(pools, id, sessions, cx);
    }
}

/// Forgets a detached lane whose close handshake is complete, or whose link is gone.
pub fn free_lane(pools: &mut Pools, lane: LaneId, sessions: &mut dyn Sessions, cx: &mut Context) {
    let id = pools.links[lane].link();
    let was_full = pools.links.remove_lane(lane, cx);
    let link = &pools.links[id];
    match (link.role(), link.pool()) {
        _ if !link.is_open() => {}
        (Role::Private(client), _) if was_full => sessions.session(client).wake(cx),
        (Role::Private(client), _) => cx.schedule(Task::Client(client)),
        (Role::Shared(_) | Role::Retiring, _) if link.lanes().used() == 0 => make_idle(pools, id, sessions, cx),
        (Role::Shared(class), Some(pool)) => {
            pools.all[pool].note_room(id, class);
            if was_full {
                pools.all[pool].wake_waiters(sessions, cx);
            }
        }
        _ => {}
    }
}

/// Gives back a private link that its client no longer needs.
pub fn review_private_link(
    pools: &mut Pools,
    client: ClientId,
    is_replaying: bool,
    sessions: &mut dyn Sessions,
    cx: &mut Context,
) {
    let session = sessions.session(client);
    let (Some(id), Some(pool)) = (session.membership().private_link(), session.membership().pool()) else { return };
    let (link, has_left) = (&pools.links[id], session.channels().is_empty() && !session.is_open());
    if link.is_dialling() && has_left {
        pools.links.take_from(session, cx);
    } else if link.is_open() && link.is_dedicated() && has_left && link.lanes().used() == 0 {
        // The client's close-ok waits for this close, which is what deletes its exclusive queues.
        pools.all[pool].want_spare_link(link.name().is_none());
        close_link(pools, id, sessions, cx);
        cx.schedule(Task::Pool(pool));
    } else if link.is_open() && !link.is_dedicated() && link.lanes().owned() == 0 && !is_replaying {
        let (is_empty, kept_channels_waiting) =
            (link.lanes().used() == 0, link.room(u16::MAX) == 0 || link.is_draining());
        pools.links.take_from(session, cx);
        if is_empty {
            make_idle(pools, id, sessions, cx);
        }
        if kept_channels_waiting {
            sessions.session(client).wake(cx);
        }
    }
}

/// The broker's connection.blocked. True if that holds up the pool's publishers.
pub fn block(pools: &mut Pools, id: LinkId, reason: &[u8], sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
    let link = &mut pools.links[id];
    let Some(pool) = link.pool().filter(|_| link.is_open() && !link.is_blocked()) else { return false };
    link.block();
    if link.upstream().blocked_links.fetch_add(1, Relaxed) == 0 {
        let reason = String::from_utf8_lossy(reason);
        tracing::warn!(upstream = link.upstream().name, %reason, "the broker blocks publishers");
        let event = Event::new(Kind::Alarm, &format!("the broker blocks publishers: {reason}"));
        cx.record(event.at_upstream(&link.upstream().name));
    }
    cx.metrics().blocked_links.inc();
    match link.owner() {
        // Its client can keep us from reading the unblocked, so nobody else may wait for that.
        Some(client) => sessions.session(client).block(reason, cx),
        None => pools.all[pool].alarm_mut().link_blocked(reason),
    }
    link.owner().is_none()
}

pub fn unblock(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    let Some((pool, role)) = pools.links[id].pool().zip(pools.links[id].unblock()) else { return };
    cx.metrics().blocked_links.dec();
    if pools.links[id].upstream().blocked_links.fetch_sub(1, Relaxed) == 1 {
        cx.record(Event::new(Kind::Alarm, "no link is blocked any more").at_upstream(&pools.links[id].upstream().name));
    }
    let (clients, ends_alarm) = match role {
        Role::Private(client) => (Some(vec![client]), false),
        _ => (pools.all[pool].alarm_mut().link_unblocked(), true),
    };
    let Some(clients) = clients else { return };
    for client in clients {
        let Some(session) = sessions.find_session(client) else { continue };
        if ends_alarm {
            session.flow_mut().alarm_ended();
        }
        session.flow_mut().note_resumed(cx.now);
        pools.links.unblock(session, cx);
        session.wake(cx);
    }
    pools.all[pool].wake_waiters(sessions, cx);
}

pub fn drain_if_out_of_rotation(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    if pools.of_link(id).is_some_and(|pool| !pools.links[id].leads_to_any(&pool.upstreams(cx))) {
        drain(pools, id, sessions, cx);
    }
}

/// Channels leave a shared link by themselves. A private one falls quiet, and its client is recovered.
pub fn drain(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    let link = &mut pools.links[id];
    let Some(pool) = link.pool().map(|pool| &mut pools.all[pool]) else { return };
    if !link.start_drain() {
        return;
    }
    if link.role() == Role::Idle {
        return close_link(pools, id, sessions, cx);
    }
    link.restart_drain_timeout(cx.now);
    cx.timers.arm(Task::Link(id), cx.now);
    pool.unlist(id, link.role());
    let channels = link
        .lanes()
        .ids()
        .into_iter()
        .filter_map(|lane| pools.links[lane].channel().or(pools.links[lane].parked_for()));
    channels.for_each(|channel| cx.schedule(Task::Channel(channel)));
}

/// Closes a link in good order. Closing it again does nothing.
pub fn close_link(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    let link = &mut pools.links[id];
    if link.is_dialling() {
        pools.dial_ended(id, "abandoned", cx);
        withdraw(pools, id, LinkState::Ended, sessions, cx);
        cx.actions.push_back(Action::Close(Endpoint::Link(id)));
        release_link(pools, id, sessions, cx);
        pools.links.remove(id, cx);
    } else if link.is_open() {
        link.send(0, &Method::ConnectionClose { code: code::SUCCESS, text: b"OK", class: 0, method: 0 }, cx);
        withdraw(pools, id, LinkState::Closing, sessions, cx);
    }
}

fn withdraw(pools: &mut Pools, id: LinkId, next: LinkState, sessions: &mut dyn Sessions, cx: &mut Context) {
    let link = &pools.links[id];
    if let Some(pool) = link.pool().filter(|_| link.is_open()) {
        pools.all[pool].link_closed(id, link.role());
        unblock(pools, id, sessions, cx);
    }
    pools.links[id].withdraw(next, cx);
    pools.links.release_stalled(id, sessions, cx);
}

/// Takes an ended link out of use. None for a second report of the same end.
pub fn end_link(
    pools: &mut Pools,
    id: LinkId,
    cause: &Cause,
    sessions: &mut dyn Sessions,
    cx: &mut Context,
) -> Option<Ending> {
    let before = pools.links[id].state();
    if pools.links[id].is_dialling() {
        let outcome = match cause {
            _ if pools.links[id].is_half_open() => "abandoned",
            Cause::Closed(_) => "refused",
            _ => "failed",
        };
        pools.dial_ended(id, outcome, cx);
    }
    if matches!(cause, Cause::Closed(_) | Cause::Drained) {
        pools.links[id].note_released();
    }
    withdraw(pools, id, LinkState::Ended, sessions, cx);
    let link = &pools.links[id];
    let in_use = link.lanes().owned() > 0 || link.owner().is_some_and(|client| sessions.session(client).is_open());
    Some(match before {
        LinkState::Ended => return None,
        LinkState::Open => Ending::Lost(cause.clone()),
        LinkState::Closing if link.is_draining() && in_use => Ending::Lost(Cause::Drained),
        LinkState::Closing if matches!(cause, Cause::Dropped(_)) && !cx.stopping => Ending::Unanswered,
        LinkState::Closing | LinkState::AwaitingLogin | LinkState::AwaitingVhost => Ending::Harmless,
        LinkState::Connecting | LinkState::AwaitingStart => Ending::Unreachable,
        LinkState::AwaitingTune | LinkState::AwaitingOpenOk => Ending::Refused,
    })
}

/// Learns what the loss of a link says of its pool and its upstream.
pub fn note_loss(pools: &mut Pools, id: LinkId, cause: &Cause, owner: Option<&ClientInfo>, cx: &Context) {
    let link = &pools.links[id];
    let Some(pool) = link.pool().map(|pool| &mut pools.all[pool]) else { return };
    let label = match cause {
        Cause::Closed(_) if cause.protocol_error().is_some() => "mistake",
        Cause::Closed(_) => "closed",
        Cause::Dropped(_) => "dropped",
        Cause::Silent => "silent",
        Cause::Drained => "drained",
    };
    cx.metrics().links_lost.with_label_values(&[label]).inc();
    let mut is_news = false;
    if let Some(reply) = cause.protocol_error() {
        if replies::is_channel_limit(reply) {
            pool.note_channel_limit(cx.now);
        }
        if owner.is_none() {
            pool.declares_mut().clear();
            is_news = true;
        }
    } else if cause.may_be_restart() {
        let is_brokers_fault = match cause {
            Cause::Closed(reply) if replies::concerns_one_login(reply) => {
                pool.set_verified(false, cx);
                false
            }
            Cause::Closed(_) => true,
            _ => !link.is_behind(),
        };
        pool.doubt_login();
        // One outage ends many links, and is logged for the first.
        is_news = if is_brokers_fault { !link.upstream().down.swap(true, Relaxed) } else { !link.upstream().is_down() };
    }
    if is_news && !cx.stopping {
        tracing::warn!(upstream = link.upstream().name, reason = %cause, "lost a link to the broker");
        let event = Event::new(Kind::Loss, &format!("lost a link: {cause}")).at_upstream(&link.upstream().name);
        cx.record(owner.into_iter().fold(event, Event::of_client));
    }
}

/// After a silent restart, new links are open by the time that the last dead one is found. Returns the time
/// in which the pool had no link to that broker: from the lost one's last sign of life to the oldest's dial.
pub fn possible_restart(pools: &Pools, lost: LinkId) -> Option<Range<Time>> {
    let lost = &pools.links[lost];
    let mut gap = lost.known_alive_at()..Time::MAX;
    let of_pool = lost.pool().into_iter().flat_map(|pool| pools.all[pool].links());
    for link in of_pool.map(|link| &pools.links[link]).filter(|link| link.is_open()) {
        if Arc::ptr_eq(link.upstream(), lost.upstream()) {
            gap.end = gap.end.min(link.dialled_at());
        }
        if gap.is_empty() {
            return None;
        }
    }
    Some(gap)
}

/// Parts an ended link that has no lanes from its owner and its pool.
pub fn release_link(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    if let Some(client) = pools.links.take_owner(id, sessions, cx) {
        sessions.session(client).wake(cx);
    }
    if let Some(is_wanted) = pools.server_properties.link_ended(id) {
        let dial = if is_wanted { pools.dial_for_server_properties(false, cx) } else { None };
        pools.server_properties.wait_for(dial, cx);
    }
    if let Some(pool) = pools.links[id].leave_pool() {
        pools.all[pool].remove_link(id);
        cx.schedule(Task::Pool(pool));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fixture, ms, settings};

    #[test]
    fn the_end_of_a_link_is_reported_once_and_by_how_far_it_had_come() {
        let mut fixture = Fixture::with_links(0, settings());
        let (open, dialling, cause) = (fixture.open_link(), fixture.dial(), Cause::Silent);
        let Fixture { pools, session, cx, .. } = &mut fixture;
        let endings = [open, open, dialling].map(|link| end_link(pools, link, &cause, session, cx));
        assert_eq!(endings, [Some(Ending::Lost(Cause::Silent)), None, Some(Ending::Unreachable)]);
        assert_eq!((cx.shared.links.load(Relaxed), cx.metrics().links.get()), (0, 0));
    }

    #[test]
    fn what_is_read_after_a_pause_does_not_show_that_the_broker_stayed_up() {
        for (was_paused, gap) in [(false, None), (true, Some(ms(0)..ms(5)))] {
            let mut fixture = Fixture::with_links(0, settings());
            let old = fixture.open_link();
            fixture.pools.links[old].set_paused(was_paused);
            fixture.cx.now = ms(5);
            fixture.open_link();
            fixture.pools.links[old].heard(ms(9));
            end_link(&mut fixture.pools, old, &Cause::Silent, &mut fixture.session, &mut fixture.cx);
            assert_eq!(possible_restart(&fixture.pools, old), gap);
        }
    }

    #[test]
    fn the_last_idle_link_stays_while_the_pool_has_clients() {
        let mut fixture = Fixture::with_links(0, settings());
        let links = [fixture.open_link(), fixture.open_link()];
        links
            .into_iter()
            .for_each(|link| idle_timed_out(&mut fixture.pools, link, &mut fixture.session, &mut fixture.cx));
        assert_eq!(links.map(|link| fixture.links()[link].state()), [LinkState::Closing, LinkState::Open]);
        assert_eq!([60_000, 60_001].map(|now| fixture.pools[fixture.pool()].admits(ms(now))), [true, false]);
    }

    #[test]
    fn an_alarm_lasts_until_the_last_link_is_unblocked() {
        let mut fixture = Fixture::with_links(0, settings());
        let (links, id) = ([fixture.open_link(), fixture.open_link()], fixture.pool());
        let Fixture { pools, session, cx, .. } = &mut fixture;
        assert!(links.into_iter().all(|link| block(pools, link, b"memory", session, cx)));
        pools[id].alarm_mut().wait(session, cx);
        let still_blocked = links.map(|link| {
            unblock(pools, link, session, cx);
            session.flow().is_blocked()
        });
        assert_eq!(still_blocked, [true, false]);
    }
}

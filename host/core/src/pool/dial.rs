//! When to dial, and a link's way from there to connection.open-ok.

use std::sync::Arc;
use std::time::Duration;

use super::dialer::{IDLE_PROBE_GAP, POLL, URGENT_PROBE_GAP};
use super::{Pools, lifecycle};
use crate::close_reason::CloseReason;
use crate::context::Context;
use crate::frame::{Method, code};
use crate::history::{Event, Kind};
use crate::id::{ClientId, LinkId, PoolId, Task, Time};
use crate::link::{Link, LinkState, Role};
use crate::policy::{Cause, Reply};
use crate::rabbitmq::{CONNECTION_FREED_WITHIN, replies};
use crate::session::Sessions;
use crate::upstream::Upstream;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dial {
    Started,
    /// The pool will be reviewed again.
    Later,
    /// `limits.links` is reached, which may pass.
    AtLimit(Cause),
    Impossible(Cause),
}

/// Dials for `owner`, or for all who wait for a shared link.
pub fn start(
    pools: &mut Pools,
    id: PoolId,
    owner: Option<ClientId>,
    sessions: &mut dyn Sessions,
    cx: &mut Context,
) -> Dial {
    let pool = &mut pools.all[id];
    let is_urgent = match owner {
        Some(client) => !sessions.session(client).is_held(),
        None => pool.waiters_mut().any_is_urgent(sessions, cx.now),
    };
    if cx.now < pool.backoff().paused_until() {
        return dial_later(id, pool.backoff().paused_until(), cx);
    }
    if !is_urgent && cx.now < pool.backoff().retry_at() {
        return dial_later(id, pool.backoff().retry_at(), cx);
    }
    let (upstreams, role) = (pool.upstreams(cx), owner.map_or(Role::Awaited, Role::Private));
    if upstreams.is_empty() {
        return Dial::Impossible(Cause::Dropped("every upstream is out of rotation".into()));
    }
    if let Some(link) = take_half_open(pools, id, owner.is_none(), &upstreams) {
        assign(pools, link, id, role, sessions, cx);
        return Dial::Started;
    }
    let backoff = pools.all[id].backoff();
    let (upstream, is_probe) = match pools.dialer.healthiest(&upstreams, backoff, cx.now) {
        Some(upstream) if owner.is_some() && pools.dialer.is_busy(&upstream) => {
            return dial_later(id, cx.now + POLL, cx);
        }
        Some(upstream) => (upstream, false),
        None => match pools.dialer.claim_probe(&upstreams, backoff, is_urgent, cx.now) {
            Ok(upstream) => (upstream, true),
            Err(due) => return dial_later(id, due, cx),
        },
    };
    if !make_room(pools, sessions, cx) {
        if is_probe {
            upstream.end_probe();
        }
        return at_link_limit(pools, id, cx);
    }
    let link = pools.start_dial(upstream, is_probe, cx);
    assign(pools, link, id, role, sessions, cx);
    if !is_probe {
        probe_in_background(pools, id, IDLE_PROBE_GAP, sessions, cx);
    }
    Dial::Started
}

/// For those who still wait after a dial was impossible.
pub fn retry_later(pools: &Pools, id: PoolId, cx: &mut Context) {
    dial_later(id, pools.all[id].backoff().retry_at().max(cx.now + POLL), cx);
}

/// A link that was dialled to check the password or to learn the server's properties, if it suits.
fn take_half_open(pools: &mut Pools, id: PoolId, is_shared: bool, upstreams: &[Arc<Upstream>]) -> Option<LinkId> {
    let auth_pool = pools.all[id].auth_pool().filter(|_| is_shared);
    auth_pool.and_then(|auth_pool| pools.all[auth_pool].take_authenticated()).or_else(|| {
        pools.server_properties.link().filter(|&link| {
            let link = &pools.links[link];
            link.pool().is_none() && link.is_dialling() && link.leads_to_any(upstreams)
        })
    })
}

/// False if there is none.
fn close_unused_link(pools: &mut Pools, sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
    pools.links.first_unused().map(|id| lifecycle::close_link(pools, id, sessions, cx)).is_some()
}

/// Reserves a link, closing an unused one if that is what it takes.
fn make_room(pools: &mut Pools, sessions: &mut dyn Sessions, cx: &mut Context) -> bool {
    let limit = cx.limits().links;
    cx.shared.reserve_link(limit) || (close_unused_link(pools, sessions, cx) && cx.shared.reserve_link(limit))
}

/// Frees unused links for a worker that has none to free. A pool's last one goes only if there is no other.
pub fn relieve_shortage(pools: &mut Pools, sessions: &mut dyn Sessions, cx: &mut Context) {
    if !cx.shared.is_short_of_links(cx.limits().links, cx.now) {
        return;
    }
    let mut has_freed = false;
    for id in pools.links.select(Link::is_unused) {
        if pools.of_link(id).is_none_or(|pool| pool.open_links() > 1 || !pool.has_clients()) {
            lifecycle::close_link(pools, id, sessions, cx);
            has_freed = true;
        }
    }
    if !has_freed {
        close_unused_link(pools, sessions, cx);
    }
}

fn at_link_limit(pools: &Pools, id: PoolId, cx: &mut Context) -> Dial {
    let is_nearly_free = |link: &Link| {
        link.role() == Role::Retiring && link.is_open() && !link.is_blocked() && link.lanes().owned() == 0
    };
    if pools.links.retiring().any(is_nearly_free) {
        return dial_later(id, cx.now + POLL, cx);
    }
    cx.shared.note_link_shortage(cx.now);
    Dial::AtLimit(Cause::Closed(link_limit_reply(cx)))
}

pub fn link_limit_reply(cx: &Context) -> Reply {
    let most = cx.limits().links;
    let detail = format_args!("the proxy has {most} broker connections, the most that limits.links allows");
    CloseReason::general(code::RESOURCE_ERROR, detail).reply
}

/// Brings a failed upstream back into use without making anyone wait for it.
fn probe_in_background(pools: &mut Pools, id: PoolId, gap: Duration, sessions: &mut dyn Sessions, cx: &mut Context) {
    for upstream in pools.all[id].upstreams(cx) {
        if !(pools.dialer.is_probe_due(&upstream, gap, cx.now) && upstream.try_start_probe()) {
            continue;
        }
        if cx.shared.reserve_link(cx.limits().links) {
            let link = pools.start_dial(upstream, true, cx);
            assign(pools, link, id, Role::Spare, sessions, cx);
        } else {
            upstream.end_probe();
        }
    }
}

/// The dial that clients wait for may hang on a silent upstream while another has come back.
pub fn probe_other_upstreams(pools: &mut Pools, id: PoolId, sessions: &mut dyn Sessions, cx: &mut Context) {
    if pools.all[id].upstreams(cx).len() > 1 && pools.all[id].is_all_down(cx) {
        probe_in_background(pools, id, URGENT_PROBE_GAP, sessions, cx);
        dial_later(id, cx.now + POLL, cx);
    }
}

/// Dials ahead of need, closes what a shutdown leaves unused, and forgets the pool once nothing uses it.
pub fn tidy(pools: &mut Pools, id: PoolId, sessions: &mut dyn Sessions, cx: &mut Context) {
    let pool = &mut pools.all[id];
    if pool.take_spare_link_request()
        && !cx.stopping
        && let Some(upstream) = pools.dialer.healthiest(&pool.upstreams(cx), pool.backoff(), cx.now)
        && cx.shared.reserve_link(cx.limits().links)
    {
        let link = pools.start_dial(upstream, false, cx);
        assign(pools, link, id, Role::Awaited, sessions, cx);
    }
    if cx.stopping && !pools.all[id].has_clients() {
        let is_unused = |&link: &LinkId| pools.links[link].role() == Role::Idle || pools.links[link].is_dialling();
        let unused: Vec<_> = pools.all[id].links().filter(is_unused).collect();
        unused.into_iter().for_each(|link| lifecycle::close_link(pools, link, sessions, cx));
    }
    if pools.all[id].is_unused()
        && let Some(pool) = pools.all.remove(id)
    {
        pools.by_key.remove(pool.key());
        pool.auth_pool().into_iter().for_each(|auth_pool| pools.leave(auth_pool, cx));
        cx.timers.cancel(Task::Pool(id));
    }
}

fn assign(pools: &mut Pools, id: LinkId, pool: PoolId, role: Role, sessions: &mut dyn Sessions, cx: &mut Context) {
    pools.all[pool].add_link(id, role);
    let mut name = None;
    if let Role::Private(client) = role {
        name = sessions.session(client).link_name();
        sessions.session(client).membership_mut().take_private_link(id);
    }
    pools.links[id].assign(pool, role, name, cx);
    resume_handshake(pools, id, sessions, cx);
}

/// Takes a half-open link further, if it has a pool and the pool has what it waits for.
fn resume_handshake(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    let link = &mut pools.links[id];
    let Some(pool) = link.pool() else { return };
    let login = pools.all[pool].login();
    match (link.state(), &login.vhost) {
        (LinkState::AwaitingLogin, _) => {
            let secret = link.owner().and_then(|client| sessions.session(client).secret()?.password());
            link.send_login(&login.user, &login.password, secret, cx);
        }
        (LinkState::AwaitingVhost, Some(vhost)) => link.send_open(vhost, cx),
        (LinkState::AwaitingVhost, None) => {
            link.set_role(Role::Spare);
            pools.all[pool].keep_authenticated(id);
            pools.set_verified(pool, true, cx);
            pools.all[pool].wake_waiters(sessions, cx);
        }
        _ => {}
    }
}

/// A method from the broker on a link that is dialling. One that is out of place ends the dial.
pub fn handshake(
    pools: &mut Pools,
    id: LinkId,
    method: Method,
    sessions: &mut dyn Sessions,
    cx: &mut Context,
) -> Result<(), Cause> {
    let link = &mut pools.links[id];
    match (link.state(), method) {
        (LinkState::AwaitingStart, Method::ConnectionStart { properties, mechanisms, .. }) => {
            link.started(properties, mechanisms);
            if pools.dialer.note_answer(link.upstream()) {
                tracing::info!(upstream = link.upstream().name, "the broker answers again");
                cx.record(Event::new(Kind::Recovery, "the broker answers again").at_upstream(&link.upstream().name));
            }
            link.end_probe();
            pools.server_properties.learn(properties, link.upstream(), cx);
        }
        (LinkState::AwaitingTune, Method::ConnectionTune { channel_max, frame_max, heartbeat }) => {
            link.tune(channel_max, frame_max, heartbeat, cx);
        }
        (LinkState::AwaitingOpenOk, Method::ConnectionOpenOk { .. }) => link_opened(pools, id, sessions, cx),
        _ => return Err(Cause::Dropped(format!("unexpected {} from the broker", method.id()))),
    }
    pools.links.note_unused(id);
    resume_handshake(pools, id, sessions, cx);
    Ok(())
}

fn link_opened(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) {
    pools.dial_ended(id, "opened", cx);
    let Some(pool) = pools.links[id].pool() else { return };
    pools.links[id].opened(cx);
    pools.all[pool].link_opened();
    pools.all[pool].declares_mut().note_broker(pools.links[id].version().may_refuse_deprecated());
    if !pools.links[id].uses_secret() {
        pools.set_verified(pool, true, cx);
    }
    match pools.links[id].owner() {
        Some(client) => {
            let session = sessions.session(client);
            cx.metrics().observe_wait("private_link", cx.now - session.membership().waiting_since());
            pools.all[pool].hand_over(id, session, &mut pools.links, cx);
        }
        None => lifecycle::make_idle(pools, id, sessions, cx),
    }
    pools.all[pool].wake_waiters(sessions, cx);
    lifecycle::drain_if_out_of_rotation(pools, id, sessions, cx);
}

/// Puts the owner of a failed dial back at the head of the queue, and returns it.
pub fn requeue_owner(pools: &mut Pools, id: LinkId, sessions: &mut dyn Sessions, cx: &mut Context) -> Option<ClientId> {
    let client = pools.links.take_owner(id, sessions, cx)?;
    pools.all[pools.links[id].pool()?].waiters_mut().requeue(sessions.session(client));
    Some(client)
}

/// Learns what a refused login says of the pool's password. True if it is worth another dial at once.
pub fn note_refusal(
    pools: &mut Pools,
    id: LinkId,
    cause: &Cause,
    sessions: &mut dyn Sessions,
    cx: &mut Context,
) -> bool {
    let link = &pools.links[id];
    let (Some(pool), role) = (link.pool(), link.role()) else { return false };
    pools.all[pool].backoff_mut().avoid(link.upstream());
    match cause {
        _ if link.uses_secret() => {}
        Cause::Closed(reply) if replies::is_connection_limit(reply) => {
            pools.all[pool].auth_pool().into_iter().for_each(|auth_pool| pools.set_verified(auth_pool, true, cx));
            // Only a dial shows whether access has been revoked, and an idle link may be what leaves no room for one.
            let is_for_login = role == Role::Awaited && !pools.all[pool].admits(cx.now);
            if let Some(idle) = pools.all[pool].link_to_spare().filter(|_| is_for_login) {
                lifecycle::close_link(pools, idle, sessions, cx);
                pools.all[pool].backoff_mut().pause_until(cx.now + CONNECTION_FREED_WITHIN);
                return true;
            }
        }
        Cause::Closed(reply) if reply.code == code::ACCESS_REFUSED => pools.set_verified(pool, false, cx),
        Cause::Closed(reply) if reply.code == code::NOT_ALLOWED => pools.all[pool].set_verified(false, cx),
        Cause::Closed(_) => pools.all[pool].doubt_login(),
        _ => {}
    }
    false
}

fn dial_later(pool: PoolId, at: Time, cx: &mut Context) -> Dial {
    cx.timers.arm(Task::Pool(pool), at);
    Dial::Later
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::LinkClass;
    use crate::testing::{Fixture, settings};

    #[test]
    fn at_the_limit_an_idle_link_makes_way_and_one_in_use_does_not() {
        let mut settings = settings();
        settings.limits.links = 1;
        let mut fixture = Fixture::with_links(0, settings);
        let (idle, used, id) = (fixture.open_link(), fixture.open_link(), fixture.pool());
        assert_eq!(fixture.links()[idle].state(), LinkState::Closing);
        let env = fixture.env();
        assert_eq!(env.pool.acquire_shared(LinkClass::Publishers, env.session, env.links, env.cx), Some(used));
        let dial = start(&mut fixture.pools, id, None, &mut fixture.session, &mut fixture.cx);
        assert!(matches!(dial, Dial::AtLimit(Cause::Closed(reply)) if reply.text.contains("limits.links")));
    }
}

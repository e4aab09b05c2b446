//! Takes a client to the group that a cutover wants it in: off its shared links, off its private one, and then over.

use std::time::Duration;

use super::channels::Env;
use super::{Client, handshake, restore};
use crate::channel::handlers::moves;
use crate::close_reason::CloseReason;
use crate::frame::code;
use crate::id::LinkId;
use crate::pool::Login;
use crate::session::Wait;

/// Nothing wakes a client when the last of its channels has fallen quiet.
const POLL: Duration = Duration::from_millis(10);

/// Takes the steps that can be taken now. Returns its private link, if that is to be drained first.
pub fn advance(client: &mut Client, env: &mut Env) -> Option<LinkId> {
    let group = client.session.destination()?.to_owned();
    if !client.session.is_open() && !env.channels.have_work_left(&client.session) {
        return None;
    }
    client.session.review_at(env.cx.after(POLL), env.cx);
    let mut has_left = true;
    client.with_each_channel(env, |channel, env| has_left &= moves::leave_shared_links(channel, env));
    match client.session.membership().private_link() {
        _ if !has_left => return None,
        Some(link) if env.pools.links()[link].is_dialling() => {
            env.pools.links_mut().take_from(&mut client.session, env.cx)
        }
        Some(link) => return Some(link),
        None => {}
    }
    change_pool(client, &group, env);
    None
}

fn change_pool(client: &mut Client, group: &str, env: &mut Env) {
    let settings = env.cx.settings.clone();
    let (Some(group), Some(login)) = (settings.group(group), client.session.info().login.clone()) else { return };
    if let Err(reason) = handshake::check_guest(client.session.info(), &login.user, group, &settings) {
        client.session.steer(None);
        return client.give_up(&reason, env);
    }
    // What other clients have deleted is known only of the group where they did.
    restore::prune_journal(&mut client.session, env);
    let session = &mut client.session;
    [Wait::Shared, Wait::Private].into_iter().for_each(|wait| session.membership_mut().stop_waiting(wait));
    session.flow_mut().alarm_ended();
    let pool = env.pools.join(Login { group: group.name.clone(), ..Login::clone(&login) }, session, env.cx);
    session.channels().iter().for_each(|id| env.channels[id].set_pool(pool));
    if session.journal().is_some() || session.is_held() {
        let detail = format_args!("the cutover to the group {} did not succeed for this client", group.name);
        restore::replay_after_cutover(client, &CloseReason::general(code::CONNECTION_FORCED, detail).reply, env);
    } else {
        env.pools.links().unblock(session, env.cx);
        session.wake(env.cx);
    }
}

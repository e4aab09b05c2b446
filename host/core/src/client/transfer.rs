//! Takes a client to the group that a cutover wants it in: off its shared links, off its private one, and then over.

use std::time::Duration;

use super::channels::{Channels, Env};
use super::{Client, handshake, restore};
use crate::channel::Channel;
use crate::channel::handlers::moves;
use crate::close_reason::CloseReason;
use crate::cutover::Passage;
use crate::frame::code;
use crate::id::{LinkId, Task};
use crate::journal::Journal;
use crate::pool::Login;
use crate::session::{Session, Wait};

/// Nothing wakes a client when the last of its channels has fallen quiet. One that takes long is looked at less often.
const SHORTEST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_millis(100);
/// For how long new transactions wait for an open one, and then for how long they do not.
const BARRED_SECONDS: u64 = 2;

/// Takes the steps that can be taken now. Returns its private link, if that is to be drained first.
pub fn advance(client: &mut Client, env: &mut Env) -> Option<LinkId> {
    let group = client.session.destination()?.to_owned();
    if !client.session.is_open() && !env.channels.have_work_left(&client.session) {
        return None;
    }
    let (age, is_hurried) = client.session.cutover().map(|rule| (rule.age(env.cx.now), rule.is_hurried()))?;
    client.session.review_at(env.cx.after((age / 20).clamp(SHORTEST_POLL, LONGEST_POLL)), env.cx);
    if is_held_up(client, age, is_hurried, env) {
        return None;
    }
    if !changes_reply_address(&client.session, env.channels) {
        client.session.take_unanswered_request();
    }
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

/// A reply to a queue that the client has named finds it on either group.
pub fn changes_reply_address(session: &Session, channels: &Channels) -> bool {
    session.journal().is_some_and(Journal::has_server_named_queue)
        || channels.consumers_of(session).any(|(_, _, consumer)| consumer.is_for_direct_reply_to())
}

/// A drain would give such a channel a few seconds, and then close the client.
fn is_held_up(client: &mut Client, age: Duration, is_hurried: bool, env: &mut Env) -> bool {
    let session = &mut client.session;
    let is_draining = session.membership().private_link().is_some_and(|link| env.pools.links()[link].is_draining());
    let may_stay = session.is_open() && !is_hurried && !is_draining;
    let held_up_by = env.channels.of(session).find(|it| may_stay && it.holds_up_drain()).map(Channel::number);
    let bars_transactions = held_up_by.is_some() && (age.as_secs() / BARRED_SECONDS).is_multiple_of(2);
    let passage = Passage { held_up_by, bars_transactions, ..session.passage() };
    if std::mem::replace(session.passage_mut(), passage) != passage {
        session.wake(env.cx);
    }
    held_up_by.is_some()
}

/// Asks the broker how many messages would be lost with the client's link.
pub fn count_unread(client: &mut Client, env: &mut Env) {
    if client.is_counting() {
        return;
    }
    let session = &mut client.session;
    session.passage_mut().unread = 0;
    let has_link = session.membership().private_link().is_some_and(|link| env.pools.links()[link].is_open());
    if let Some(journal) = session.journal().filter(|_| has_link && session.is_open() && !session.is_held())
        && journal.perishable_queues().next().is_some()
    {
        client.replay.get_or_insert_default().count(journal.perishable_queues().cloned());
        env.cx.schedule(Task::Client(session.id()));
    }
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

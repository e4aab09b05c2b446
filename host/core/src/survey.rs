//! Looks at the clients of one vhost for a cutover.

use crate::channel::{Channel, ConsumerState, Stream};
use crate::client::transfer;
use crate::clients::Clients;
use crate::context::Context;
use crate::cutover::{Account, Query, Survey};
use crate::id::LaneId;
use crate::journal::Journal;
use crate::link::Links;
use crate::pool::Pools;
use crate::rabbitmq::REPLY_TIMEOUT;
use crate::recovery::Recovery;
use crate::session::{Phase, Session};
use crate::shared::Status;

pub fn take(query: &Query, clients: &Clients, pools: &Pools, cx: &Context) -> Survey {
    let mut survey = Survey { at: cx.now, ..Survey::default() };
    let is_concerned = |group: &str| group == query.from || group == query.to;
    // A pool outlives clients that connect for a moment.
    for pool in pools.ids().into_iter().map(|id| &pools[id]).filter(|pool| query.after == 0 && pool.open_links() > 0) {
        if pool.members().is_empty()
            && pool.login().vhost.as_deref() == Some(query.vhost.as_bytes())
            && *pool.login().group == query.from
        {
            survey.add_account(&Account { client: 0, login: pool.login().clone() });
        }
    }
    for (index, client) in clients.after(query.after).take(query.limit).enumerate() {
        let (session, info) = (client.session(), client.session().info());
        survey.resume_after = (index + 1 == query.limit).then_some(info.id);
        let account =
            Account::of(info).filter(|it| is_concerned(&it.login.group) && info.broker_vhost() == query.vhost);
        let Some(account) = account.filter(|_| !info.is_caller && session.phase() != Phase::Handshake) else {
            continue;
        };
        let is_old = *account.login.group == query.from;
        survey.add_account(&account);
        let channels = || clients.channels().of(session);
        survey.counts.publishing += u64::from(is_old && channels().any(|it| is_publishing(it, pools.links())));
        survey.counts.unacked += channels().map(|it| unacked_on(&query.from, it, pools)).sum::<u64>();
        let is_to_leave = session.is_open() && (is_old || session.destination().is_some());
        survey.counts.held_up += channels().filter(|it| is_to_leave && it.holds_up_drain()).count() as u64;
        if is_old && session.is_open() {
            let is_asking = session.unanswered_request().is_some_and(|at| cx.now < at + REPLY_TIMEOUT);
            survey.counts.awaiting_replies +=
                u64::from(is_asking && transfer::changes_reply_address(session, clients.channels()));
            survey.counts.unread += session.passage().unread;
            // The broker has more on the way for a client that is slow to read.
            let is_reading = channels().any(|it| it.consumers().iter().any(|(_, it)| it.ends_with_its_link()));
            survey.counts.unread += u64::from(is_reading && session.socket().unsent() > 0);
            survey.counts.counting += u64::from(client.is_counting());
            let unread = session.journal().into_iter().flat_map(Journal::unread_queues);
            survey.unread.extend(unread.map(|queue| (queue.to_vec(), account.clone())));
        }
        if session.is_open() || clients.channels().have_work_left(session) {
            add_client(&mut survey, session, is_old);
            channels().for_each(|channel| add_consumers(&mut survey, channel, is_old, &account));
        }
        if let Some(journal) = session.journal().filter(|_| is_old && session.declared_at() >= query.declared_since) {
            add_topology(&mut survey, journal, &account, query, cx);
        }
    }
    survey
}

fn is_publishing(channel: &Channel, links: &Links) -> bool {
    channel.placement().lane().is_some_and(|lane| channel.has_publishes_in_flight(lane, links))
}

fn unacked_on(group: &str, channel: &Channel, pools: &Pools) -> u64 {
    let is_there =
        |lane: LaneId| pools.of_link(pools.links()[lane].link()).is_some_and(|pool| &*pool.login().group == group);
    let deliveries = channel.deliveries();
    if channel.placement().delivery_lane().is_some_and(is_there) {
        return deliveries.unacked();
    }
    let carried = deliveries.carryover().into_iter().flat_map(|carryover| carryover.held());
    carried.filter(|it| it.at.is_some_and(|(lane, _)| is_there(lane))).count() as u64
}

fn add_client(survey: &mut Survey, session: &Session, is_old: bool) {
    let sides = if session.is_consumer() { &mut survey.counts.consumers } else { &mut survey.counts.publishers };
    *if is_old { &mut sides.old } else { &mut sides.new } += 1;
    survey.counts.moving +=
        u64::from(session.destination().is_some() || session.recovery().is_some_and(Recovery::is_rebuilding));
    if is_old {
        survey.counts.unrecorded += u64::from(!session.is_recoverable() || session.has_unrecorded_topology());
        survey.temporary.extend(session.journal().into_iter().flat_map(Journal::temporary_queues).map(<[u8]>::to_vec));
    }
}

fn add_consumers(survey: &mut Survey, channel: &Channel, is_old: bool, account: &Account) {
    let is_consuming = |state| is_old && !matches!(state, ConsumerState::Held(_)) && channel.closing().is_open();
    for (_, consumer) in channel.consumers().iter().filter(|(_, it)| is_consuming(it.state())) {
        let queue = consumer.queue().to_vec();
        if consumer.ends_with_its_link() {
            survey.counts.unacked_temporary += consumer.unacked();
            survey.temporary.insert(queue);
        } else if consumer.stream() != Stream::No {
            survey.streams.insert(queue);
        } else {
            survey.consumed.entry(queue).or_insert_with(|| (0, account.clone())).0 += 1;
        }
    }
}

fn add_topology(survey: &mut Survey, journal: &Journal, account: &Account, query: &Query, cx: &Context) {
    let is_removed = |entry: &_| cx.shared.topology.status((&query.from, &query.vhost), entry) == Status::Removed;
    for entry in journal.lasting_entries().filter(|entry| !is_removed(entry) && !entry.ends().any(|it| is_removed(&it)))
    {
        if let Some(request) = journal.request_for(&entry) {
            survey.topology.entry(request.to_vec()).or_insert_with(|| account.clone());
        }
    }
}

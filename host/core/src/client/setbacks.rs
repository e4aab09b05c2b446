//! Asks the policy whether a client is to be told of what a loss has cost it.

use std::collections::BTreeMap;

use super::channels::Env;
use crate::channel::{Channel, Consumer};
use crate::close_reason::CloseReason;
use crate::frame::code;
use crate::id::{ConsumerId, LaneId, Time};

use crate::link::{Links, Role};
use crate::policy::{ChannelMode, Holding, Item, QueueTraits, Reply, Setback, SetbackVerdict, Stake};
use crate::recovery::retry;
use crate::session::Session;

/// A client with more queues is shown by this many, those with deliveries first.
const MOST_HOLDINGS: usize = 1024;

/// By queue.
#[derive(Default)]
struct Holdings<'a>(BTreeMap<&'a [u8], (u64, QueueTraits)>);

impl<'a> Holdings<'a> {
    fn add(&mut self, queue: &'a [u8], traits: QueueTraits, deliveries: u64) {
        self.0.entry(queue).or_insert((0, traits)).0 += deliveries;
    }

    /// Returns how many there are. A stream gives nothing to another consumer, so its deliveries do not count.
    fn add_lost(&mut self, channel: &'a Channel, lost: impl Iterator<Item = (Option<ConsumerId>, u64)>) -> u64 {
        let mut total = 0;
        for (id, count) in lost {
            let holder = id.and_then(|id| channel.consumers().holder(id));
            let traits = holder.map(Consumer::traits).unwrap_or_default();
            let count = if traits.stream { 0 } else { count };
            self.add(holder.map_or(&[], Consumer::queue), traits, count);
            total += count;
        }
        total
    }

    fn into_list(self) -> Vec<Holding> {
        let mut all: Vec<_> = self.0.into_iter().collect();
        all.sort_by_key(|&(_, (deliveries, _))| deliveries == 0);
        let show = |(queue, (deliveries, traits))| Holding { queue: text(queue), deliveries, traits };
        all.into_iter().take(MOST_HOLDINGS).map(show).collect()
    }
}

fn text(name: &[u8]) -> String {
    String::from_utf8_lossy(name).into_owned()
}

fn is_lost(lane: LaneId, links: &Links) -> bool {
    !links.link_of(lane).is_open() || links.link_of(lane).role() == Role::Retiring
}

/// For a client that the policy would hold, before its lanes are taken from it. False if it is to be told after all.
pub fn may_hold(session: &mut Session, is_planned: bool, env: &mut Env) -> bool {
    if !session.is_open() {
        return true;
    }
    let (links, mut holdings) = (env.pools.links(), Holdings::default());
    let mut stake = Stake { is_planned, ..Stake::default() };
    for channel in env.channels.of(session) {
        if let Some(lane) = channel.placement().lane().filter(|&lane| is_lost(lane, links)) {
            let is_plain = channel.publishes().mode() == ChannelMode::Plain;
            *if is_plain { &mut stake.uncopied_unconfirmed } else { &mut stake.uncopied_confirmed } +=
                channel.publishes().uncopied(links[lane].pending());
            stake.unrepeatable += u64::from(channel.has_unrepeatable_work());
        }
        let lane = channel.placement().delivery_lane();
        if !channel.closing().is_released() && lane.is_none_or(|lane| is_lost(lane, links)) {
            channel.consumers().iter().for_each(|(_, it)| holdings.add(it.queue(), it.traits(), 0));
            let lost = holdings.add_lost(channel, channel.deliveries().lost(lane));
            stake.untracked_deliveries += lane.map_or(0, |lane| lost.saturating_sub(channel.recognisable(lane)));
        }
    }
    let is_cut_off = session.membership().private_link().is_none_or(|link| !links[link].is_open());
    if let Some(journal) = session.journal().filter(|_| is_cut_off) {
        journal.exclusive_queues().for_each(|queue| holdings.add(queue, journal.traits(queue), 0));
    }
    stake.has_unrecorded_topology = is_cut_off && !is_planned && session.has_unrecorded_topology();
    stake.holdings = holdings.into_list();
    stake.request_age = is_cut_off.then(|| session.take_unanswered_request()).flatten().map(|at| env.cx.now - at);
    env.cx.policy.setback(session.info(), &Setback::LinkLost(stake)) != SetbackVerdict::Tell
}

/// Asks about the deliveries that have not come back to a client, if that is due. Returns what to tell it.
pub fn review_deliveries(session: &mut Session, env: &mut Env) -> Option<Reply> {
    let now = env.cx.now;
    let (since, due) = session.delivery_review().filter(|_| session.is_open() && !session.is_held())?;
    if now < due {
        session.review_at(due, env.cx);
        return None;
    }
    let (mut holdings, mut lost, mut settled_at) = (Holdings::default(), 0, since);
    for channel in env.channels.of(session).filter(|channel| channel.closing().is_open()) {
        lost += holdings.add_lost(channel, channel.deliveries().lost(None));
        settled_at = settled_at.max(channel.deliveries().carryover().map_or(Time::ZERO, |it| it.settled_at()));
    }
    session.set_delivery_review(None);
    if lost == 0 {
        return None;
    }
    let setback =
        Setback::DeliveriesGone { holdings: holdings.into_list(), waited: now - since, idle_for: now - settled_at };
    match env.cx.policy.setback(session.info(), &setback) {
        SetbackVerdict::Keep => None,
        SetbackVerdict::Wait(wait) => {
            let due = env.cx.after_hold(wait.max(retry::LEAST_GAP));
            session.set_delivery_review(Some((since, due)));
            session.review_at(due, env.cx);
            None
        }
        SetbackVerdict::Tell => {
            let detail = format_args!("the broker took back {lost} unacknowledged deliveries when a link was lost");
            Some(CloseReason::general(code::CONNECTION_FORCED, detail).reply)
        }
    }
}

/// What follows from the broker's last word on something that a client had.
pub enum Refused {
    TryAgain,
    GoOnWithout,
    Tell(Reply),
}

pub fn ask_about_refusal(
    session: &Session,
    (item, name): (Item, &[u8]),
    reply: &Reply,
    since: Time,
    env: &mut Env,
) -> Refused {
    if !session.is_open() {
        return Refused::GoOnWithout;
    }
    let setback = Setback::Refused { item, name: text(name), reply: reply.clone(), waited: env.cx.now - since };
    match env.cx.policy.setback(session.info(), &setback) {
        SetbackVerdict::Keep => Refused::GoOnWithout,
        SetbackVerdict::Wait(_) if session.recovery().is_some_and(|it| retry::has_time(env.cx.now, it.deadline())) => {
            Refused::TryAgain
        }
        SetbackVerdict::Wait(_) | SetbackVerdict::Tell => {
            let what = match item {
                Item::Exchange => "an exchange",
                Item::Queue => "a queue",
                Item::Binding => "a binding",
                Item::Consumer => "a consumer",
            };
            let detail = format_args!("cannot restore {what}: {} {}", reply.code, reply.text);
            Refused::Tell(CloseReason::general(code::CONNECTION_FORCED, detail).reply)
        }
    }
}

//! Cancels and closes. They wait for a tick, whose views show whether one would destroy messages.

use std::collections::BTreeSet;

use amqplug_sdk::views::{self, ConsumerQuery};
use amqplug_sdk::{ClientId, ConsumerRef, Reply, actions, info, store};

use crate::rule::Action;

const MOST_DUE: usize = 256;
const MOST_PAGES: usize = 64;

#[derive(Default)]
pub struct Endings {
    /// The tag is empty for a close.
    due: Vec<(Action, ConsumerRef)>,
    /// The store was full, so any client may be one that must be spared.
    has_lost_track: bool,
}

fn key(client: ClientId) -> String {
    format!("spare:{client}")
}

fn redeliveries_key(client: ClientId) -> String {
    format!("redeliveries:{client}")
}

/// Those whose queues or deliveries would not outlive their consumers. None if there are too many to look through.
fn fragile_consumers() -> Option<BTreeSet<ClientId>> {
    let (mut clients, mut after) = (BTreeSet::new(), 0);
    for _ in 0..MOST_PAGES {
        let page = views::list_holders(ConsumerQuery { after, ..ConsumerQuery::default() });
        let Some(last) = page.last() else { return Some(clients) };
        after = last.consumer.id;
        let fragile = page
            .iter()
            .filter(|it| it.expires || it.consumer.no_ack || it.consumer.auto_delete || it.consumer.exclusive);
        clients.extend(fragile.map(|it| it.consumer.handle.client));
    }
    None
}

impl Endings {
    /// For a client that would not learn of all that a close takes from it.
    pub fn spare(&mut self, client: ClientId) {
        self.has_lost_track |= store::set(&key(client), &[], None).is_err();
    }

    /// An ending would requeue these once more, and so use up a quorum queue's delivery limit.
    pub fn count_redeliveries_held(&mut self, client: ClientId, change: i64) {
        match store::add(&redeliveries_key(client), change, None) {
            Ok(..=0) => store::delete(&redeliveries_key(client)),
            Ok(_) => {}
            Err(_) => self.has_lost_track = true,
        }
    }

    pub fn forget(&self, client: ClientId) {
        store::delete(&key(client));
        store::delete(&redeliveries_key(client));
    }

    pub fn plan(&mut self, action: Action, target: ConsumerRef) {
        if self.due.len() < MOST_DUE && !self.due.iter().any(|due| due.1.client == target.client) {
            self.due.push((action, target));
        } else {
            crate::count(action, false);
        }
    }

    pub fn carry_out(&mut self) {
        if self.due.is_empty() {
            return;
        }
        let fragile = fragile_consumers().filter(|_| !self.has_lost_track);
        for (action, target) in self.due.drain(..) {
            let ConsumerRef { client, channel, .. } = target;
            let is_safe = fragile.as_ref().is_some_and(|it| !it.contains(&client))
                && [key(client), redeliveries_key(client)].iter().all(|key| store::get(key).is_none());
            crate::count(action, is_safe);
            if !is_safe {
                continue;
            }
            info!("{} for client {client} on channel {channel}", action.label());
            let reason = common::precondition_failed("closed by the chaos plugin");
            match action {
                Action::Cancel => actions::cancel_consumer(&target, &reason),
                Action::CloseChannel => actions::close_channel(client, channel, &reason),
                _ => actions::close_client(client, &Reply::new(320, "CONNECTION_FORCED - closed by the chaos plugin")),
            }
        }
    }
}

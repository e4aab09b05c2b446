//! The `views` import.

use std::sync::Arc;

use amqplug_core::policy::{ChannelMode, ClientInfo, ConsumerQuery, ConsumerStatus, ConsumerView};
use amqplug_core::{Clients, Time};

use super::Host;
use crate::plugin::bindings::types::{Client, ConsumerRef};
use crate::plugin::bindings::views::{self, Consumer, ConsumerState, Holder};
use crate::plugin::convert::{self, millis, span};
use crate::plugin::spec::Mode;

const MAX_PAGE: u32 = 256;

/// What the views show during a tick.
pub enum ViewSource {
    Live(Box<Clients>, Time),
    /// Given by a test case, in order of id.
    Fixed(Vec<Arc<ClientInfo>>, Vec<ConsumerView>),
}

impl ViewSource {
    fn client(&self, id: u64) -> Option<&Arc<ClientInfo>> {
        match self {
            Self::Live(clients, _) => clients.client(id),
            Self::Fixed(clients, _) => clients.iter().find(|client| client.id == id),
        }
    }

    fn clients_after(&self, after: u64, limit: usize) -> Vec<&Arc<ClientInfo>> {
        match self {
            Self::Live(clients, _) => clients.clients_after(after, limit),
            Self::Fixed(clients, _) => clients.iter().filter(|client| client.id > after).take(limit).collect(),
        }
    }

    fn consumers(&self, query: ConsumerQuery) -> Vec<ConsumerView> {
        let matches = |view: &&ConsumerView| {
            view.id > query.after
                && (query.all_holders || view.is_consuming)
                && query.least_stall(view.traits).is_none_or(|least| view.stalled_for >= least)
                && query.status.is_none_or(|status| view.status == status)
        };
        match self {
            Self::Live(clients, now) => clients.consumers(*now, query),
            Self::Fixed(_, consumers) => consumers.iter().filter(matches).take(query.limit).cloned().collect(),
        }
    }
}

/// The first `limit` items that pass, from as many pages as it takes. `fetch` gives the page after an id.
fn filtered_page<T>(
    (mut after, limit): (u64, usize),
    fetch: impl Fn(u64) -> Vec<T>,
    id: impl Fn(&T) -> u64,
    passes: impl Fn(&T) -> bool,
) -> Vec<T> {
    let pages = std::iter::from_fn(|| {
        let page = fetch(after);
        after = id(page.last()?);
        Some(page)
    });
    pages.flatten().filter(passes).take(limit).collect()
}

impl views::Host for Host {
    fn is_shadow(&mut self) -> bool {
        self.version.spec.mode == Mode::Shadow
    }

    fn broker_vhost(&mut self, id: u64) -> Option<String> {
        self.client_by_id(id).map(|client| client.broker_vhost().into())
    }

    fn current_mode(&mut self) -> views::ChannelMode {
        match self.mode {
            ChannelMode::Plain => views::ChannelMode::Plain,
            ChannelMode::Confirm => views::ChannelMode::Confirm,
            ChannelMode::Transaction => views::ChannelMode::Transaction,
        }
    }

    fn find_client(&mut self, id: u64) -> Option<Client> {
        self.client_by_id(id).map(|client| convert::client(client))
    }

    fn list_clients(&mut self, after: u64, limit: u32) -> Vec<Client> {
        let limit = limit.min(MAX_PAGE) as usize;
        let Some(source) = self.view_source.as_deref() else { return Vec::new() };
        let fetch = |after| source.clients_after(after, limit);
        let page = filtered_page((after, limit), fetch, |client| client.id, |client| self.audience.includes(client));
        page.into_iter().map(|client| convert::client(client)).collect()
    }

    fn list_consumers(&mut self, query: views::ConsumerQuery) -> Vec<Consumer> {
        self.page(query, false).into_iter().map(consumer).collect()
    }

    fn list_holders(&mut self, query: views::ConsumerQuery) -> Vec<Holder> {
        let holder = |view: ConsumerView| Holder {
            consuming: view.is_consuming,
            timeout: view.traits.consumer_timeout.map(millis),
            expires: view.traits.expires,
            consumer: consumer(view),
        };
        self.page(query, true).into_iter().map(holder).collect()
    }
}

impl Host {
    pub(super) fn client_by_id(&self, id: u64) -> Option<&Arc<ClientInfo>> {
        match self.view_source.as_deref() {
            Some(source) => source.client(id).filter(|client| self.audience.includes(client)),
            None => self.client.as_ref().filter(|client| client.id == id),
        }
    }

    fn page(&self, query: views::ConsumerQuery, all_holders: bool) -> Vec<ConsumerView> {
        let query = ConsumerQuery {
            all_holders,
            after: query.after,
            limit: query.limit.min(MAX_PAGE) as usize,
            stalled_for: query.stalled_for.map(span),
            status: query.state.map(|state| match state {
                ConsumerState::Active => ConsumerStatus::Active,
                ConsumerState::Waiting => ConsumerStatus::Waiting,
                ConsumerState::Held => ConsumerStatus::Held,
                ConsumerState::Ending => ConsumerStatus::Ending,
            }),
        };
        let Some(source) = self.view_source.as_deref() else { return Vec::new() };
        if self.audience.is_everyone() {
            return source.consumers(query);
        }
        let is_shown =
            |view: &ConsumerView| source.client(view.client).is_some_and(|client| self.audience.includes(client));
        let fetch = |after| source.consumers(ConsumerQuery { after, ..query });
        filtered_page((query.after, query.limit), fetch, |view| view.id, is_shown)
    }
}

fn consumer(view: ConsumerView) -> Consumer {
    Consumer {
        id: view.id,
        handle: ConsumerRef { client: view.client, channel: view.channel, tag: view.tag },
        queue: view.queue,
        state: match view.status {
            ConsumerStatus::Active => ConsumerState::Active,
            ConsumerStatus::Waiting => ConsumerState::Waiting,
            ConsumerStatus::Held => ConsumerState::Held,
            ConsumerStatus::Ending => ConsumerState::Ending,
        },
        prefetch: view.prefetch,
        no_ack: view.no_ack,
        unacked: view.unacked,
        settled: view.settled,
        stalled_for: millis(view.stalled_for),
        stream: view.traits.stream,
        auto_delete: view.traits.auto_delete,
        exclusive: view.traits.exclusive,
        transactional: view.transactional,
        cancel_notify: view.cancel_notify,
        not_reading: view.not_reading,
    }
}

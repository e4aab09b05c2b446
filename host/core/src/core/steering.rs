//! The calls by which the host moves clients on purpose: the steps of a cutover, and a rebalance.

use std::sync::Arc;
use std::time::Duration;

use super::{Core, Policy};
use crate::client::{handover, transfer};
use crate::cutover::{Account, Notes, Query, Rule, Steering, Survey, Watch};
use crate::link::{Link, Role};
use crate::policy::{Call, CallRequest, CallResult, ClientInfo, Login};
use crate::pool::lifecycle;
use crate::survey;
use crate::upstream::Upstream;

impl<P: Policy> Core<P> {
    /// With None, the vhost's clients stay where they are, and new ones follow the routes.
    pub fn steer(&mut self, vhost: &str, steering: Option<Steering>) {
        let rule = steering.filter(|_| !self.cx.stopping).map(|steering| Arc::new(Rule::new(steering, self.cx.now)));
        match &rule {
            Some(rule) => self.cx.cutovers.insert(vhost.into(), rule.clone()),
            None => self.cx.cutovers.remove(vhost),
        };
        for id in self.clients.ids() {
            let session = self.clients[id].session_mut();
            let login = session.info().login.clone().filter(|_| session.info().broker_vhost() == vhost);
            if let Some(login) = login.filter(|_| !session.info().is_caller) {
                session.steer(rule.clone().filter(|rule| rule.concerns(vhost, &login.group)));
                session.wake(&mut self.cx);
            }
        }
        self.run();
    }

    pub fn survey(&self, query: &Query) -> Survey {
        survey::take(query, &self.clients, &self.pools, &self.cx)
    }

    /// A later survey has the result.
    pub fn count_unread(&mut self, vhost: &str) {
        for id in self.clients.ids() {
            if self.clients[id].session().info().broker_vhost() == vhost {
                self.with_client(id, transfer::count_unread);
            }
        }
        self.run();
    }

    /// Starts or stops noting what a vhost's clients use. Returns what was noted so far.
    pub fn watch(&mut self, vhost: &str, from: &str, goes_on: bool) -> Notes {
        let before = self.cx.watches.extract_if(.., |watch| watch.is_for(vhost, from)).next();
        self.cx.watches.extend(goes_on.then(|| Watch::new(vhost, from)));
        before.map(Watch::finish).unwrap_or_default()
    }

    /// Makes a request in one group under a client's login. Those with the same `line` are made in order, and fail
    /// together.
    pub fn call_as(
        &mut self,
        (account, group, line): (&Account, &str, u32),
        request: CallRequest,
        timeout: Duration,
        on_result: Box<dyn FnOnce(CallResult) + Send>,
    ) {
        let login = Some(Arc::new(Login { group: group.into(), ..Login::clone(&account.login) }));
        let client = Arc::new(ClientInfo { id: account.client, login, is_caller: true, ..ClientInfo::default() });
        // Plugins are numbered from the other end.
        self.start_call(Call { client, author: u64::MAX - u64::from(line), request, timeout, on_result });
    }

    /// The open links to an upstream that are not on their way out.
    pub fn count_staying_links(&self, upstream: &Arc<Upstream>) -> usize {
        self.pools.links().iter().filter(|(_, link)| is_staying(link, upstream)).count()
    }

    /// A client has yet to leave a link that a rebalance has chosen, or to get another.
    pub fn is_rebalancing(&self) -> bool {
        let is_used = |link: &Link| link.lanes().iter().any(|lane| self.pools.links()[lane].channel().is_some());
        self.pools.links().iter().any(|(_, link)| link.is_dialling() || (link.is_rebalanced() && is_used(link)))
            || self.clients.iter().any(|(_, client)| client.session().is_held())
    }

    /// Moves up to `most` of a group's links off an upstream, of those that can go at no cost. Returns how many.
    pub fn move_links(&mut self, group: &str, upstream: &Arc<Upstream>, most: usize, may_hold: bool) -> usize {
        let is_free = |link: &Link| match link.role() {
            Role::Private(client) => {
                may_hold && handover::costs_nothing(&self.clients[client], self.clients.channels())
            }
            _ => link
                .lanes()
                .iter()
                .filter_map(|lane| self.pools.links()[lane].channel())
                .all(|channel| !self.clients.channels()[channel].consumers().has_sole()),
        };
        let is_in_group = |link: &Link| link.pool().is_some_and(|pool| &*self.pools[pool].login().group == group);
        let mut links = self
            .pools
            .links()
            .select(|it| is_staying(it, upstream) && !it.is_blocked() && is_in_group(it) && is_free(it));
        // An idle link would be taken in place of a dial.
        links.sort_by_key(|&id| self.pools.links()[id].role() != Role::Idle);
        links.truncate(most);
        for &id in &links {
            self.pools.links_mut()[id].note_rebalance();
            lifecycle::drain(&mut self.pools, id, &mut self.clients, &mut self.cx);
        }
        self.run();
        links.len()
    }
}

fn is_staying(link: &Link, upstream: &Arc<Upstream>) -> bool {
    link.is_open() && !link.is_draining() && link.role() != Role::Retiring && Arc::ptr_eq(link.upstream(), upstream)
}

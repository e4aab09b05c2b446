//! The calls of an operator: reports, the tap, reloads, drains and the shutdown.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Core, Policy};
use crate::channel::handlers::run;
use crate::client::Client;
use crate::close_reason::CloseReason;
use crate::frame::code;
use crate::id::Task;
use crate::inspect;
use crate::pool::lifecycle;
use crate::report::{ClientReport, ConsumerReport, FlowKey, FlowReport, LinkReport, QueueReport, WaitReport};
use crate::settings::Settings;
use crate::tap::Tapped;
use crate::traffic;

impl<P: Policy> Core<P> {
    /// The connected clients with ids above `after`, in order.
    pub fn client_reports(&self, after: u64, limit: usize) -> Vec<ClientReport> {
        inspect::clients(after, limit, &self.clients, &self.pools, self.cx.now)
    }

    pub fn link_reports(&self) -> Vec<LinkReport> {
        inspect::links(&self.clients, &self.pools, self.cx.now)
    }

    pub fn consumer_reports(&self) -> Vec<ConsumerReport> {
        inspect::consumers(&self.clients, self.cx.now)
    }

    /// What the consumers of each queue hold, by the key of its traffic.
    pub fn queue_reports(&self) -> BTreeMap<traffic::Key, QueueReport> {
        inspect::queues(&self.clients, self.cx.now)
    }

    pub fn flow_reports(&self) -> BTreeMap<FlowKey, FlowReport> {
        inspect::flows(&self.pools)
    }

    pub fn wait_report(&self) -> WaitReport {
        inspect::waits(&self.clients, self.lines.waiting())
    }

    /// Turns the counts by login, exchange and queue on or off.
    pub fn set_metering(&mut self, on: bool) {
        self.cx.meter.switch(on);
    }

    pub fn set_tapping(&mut self, on: bool) {
        self.cx.tap.switch(on);
    }

    /// The frames seen since the last call, and how many more there was no room for.
    pub fn take_tapped(&mut self) -> (Vec<Tapped>, u64) {
        self.cx.tap.take()
    }

    /// Changes the policy between two events.
    pub fn change_policy<T>(&mut self, change: impl FnOnce(&mut P) -> T) -> T {
        let result = change(&mut self.cx.policy);
        self.cx.interests = self.cx.policy.interests();
        self.cx.policy_version = self.cx.policy_version.wrapping_add(1);
        self.run();
        result
    }

    /// Closes a client with 320, if it is on this worker.
    pub fn close_client(&mut self, number: u64) -> bool {
        let id = self.clients.find_by_number(number).filter(|&id| self.clients[id].is_connected());
        if let Some(id) = id {
            self.close(id, &CloseReason::general(code::CONNECTION_FORCED, "closed by the proxy's operator"));
            self.run();
        }
        id.is_some()
    }

    /// Open connections keep what they have negotiated.
    pub fn reconfigure(&mut self, settings: Arc<Settings>) {
        self.pools.dialer_mut().keep_only(&settings);
        self.cx.budget.set_limits(&settings.limits);
        self.cx.settings = settings;
        for id in self.clients.ids() {
            let session = self.clients[id].session_mut();
            self.pools.links_mut().resume_reading(session, &mut self.cx);
            // Another group may be other brokers, which have none of what it has done.
            if self.pools.of(session).is_some_and(|pool| self.cx.settings.group(&pool.login().group).is_none()) {
                self.give_up(id, &CloseReason::general(code::CONNECTION_FORCED, "its upstream group was removed"));
            }
        }
        self.drain_upstreams();
    }

    /// Moves clients off the upstreams whose `draining` flag is set, or that are no longer configured.
    pub fn drain_upstreams(&mut self) {
        for link in self.pools.links().select(|_| true) {
            lifecycle::drain_if_out_of_rotation(&mut self.pools, link, &mut self.clients, &mut self.cx);
        }
        self.review_pools();
    }

    /// Gives confirms in flight `timeout` to arrive, closes clients with 320, then closes links. Idempotent.
    pub fn shut_down(&mut self, timeout: Duration) {
        self.cx.stopping = true;
        std::mem::take(&mut self.cx.cutovers).into_keys().for_each(|vhost| self.steer(&vhost, None));
        for id in self.clients.channels().iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.with_channel(id, run::end_pause);
        }
        for id in self.clients.ids() {
            self.with_client(id, |client, env| client.shut_down(env.cx.after(timeout), env));
        }
        self.serve_all_callers();
        for link in self.pools.links().select(|link| link.pool().is_none()) {
            lifecycle::close_link(&mut self.pools, link, &mut self.clients, &mut self.cx);
        }
        self.review_pools();
    }

    /// For a shutdown that cannot wait any longer. It logs the publishes that are lost by that.
    pub fn abandon(&mut self) {
        for id in self.clients.ids() {
            self.with_client(id, Client::abandon);
        }
        self.run();
        self.cx.flush_losses();
    }

    fn review_pools(&mut self) {
        self.pools.ids().into_iter().for_each(|pool| self.cx.schedule(Task::Pool(pool)));
        self.run();
    }

    /// Shut down, with nothing left open.
    pub fn is_finished(&self) -> bool {
        self.cx.stopping && self.clients.len() == 0 && self.callers.is_empty() && self.pools.links().is_empty()
    }
}

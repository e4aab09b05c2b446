//! `amqplug cutover`: moves a vhost's clients to another group. `docs/cutover.md` has the steps and their reasons.

mod calls;
mod carry;
mod checks;
mod driver;
mod inventory;
mod old_queues;
mod progress;
mod report;
mod topology;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use amqplug_core::Settings;
use amqplug_core::cutover::{Pause, Steering};
use amqplug_core::history::{Event, Kind};
use anyhow::{Context, Result, bail, ensure};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_local};
use tracing::warn;

use super::control::{Connection, Request};
use super::proxy::Proxy;
use crate::logging::history;
use driver::Driver;
use progress::Progress;
pub use report::{Order, Report, Stage};

const MOST: usize = 1024;

struct Running {
    progress: Rc<Progress>,
    task: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// One that is done stays, since it is what keeps the vhost on its new group.
#[derive(Default)]
pub struct Cutovers {
    by_vhost: RefCell<BTreeMap<String, Running>>,
    /// Held from the plan to the start.
    starting: Mutex<()>,
}

impl Cutovers {
    pub fn reports(&self, proxy: &Proxy) -> Vec<Report> {
        let all = self.by_vhost.borrow();
        all.values().map(|running| with_route(running.progress.report.borrow().clone(), proxy)).collect()
    }

    fn progress(&self, vhost: &str) -> Option<Rc<Progress>> {
        self.by_vhost.borrow().get(vhost).map(|running| running.progress.clone())
    }

    /// So that a cutover which takes the place of this one starts from where the clients are.
    fn note_steering(&self, steering: &Steering) {
        self.progress(&steering.vhost).iter().for_each(|it| it.report.borrow_mut().steering = steering.clone());
    }

    /// A report with problems, at the stage `Planned`, means that no client was moved.
    pub async fn order(&self, proxy: &Rc<Proxy>, order: Order, is_given_up: impl Fn() -> bool) -> Result<Report> {
        let _turn = self.starting.lock().await;
        let earlier = self.progress(&order.vhost);
        let is_repeated = |report: &Report| order.to.as_ref().map_or(report.undo, |to| *to == report.to);
        if let Some(same) = earlier.as_ref().filter(|it| is_repeated(&it.report.borrow())) {
            if !order.queues.is_empty() && !order.dry_run {
                let is_running = self.by_vhost.borrow().get(&order.vhost).is_some_and(|it| !it.task.is_finished());
                ensure!(is_running, "the old group had stopped answering, so nothing more is carried over");
                same.add_queues(order.queues);
            }
            same.force.set(same.force.get() || (order.force && !order.dry_run));
            same.now.set(same.now.get() || (order.now && !order.dry_run));
            return Ok(with_route(same.report.borrow().clone(), proxy));
        }
        ensure!(earlier.is_some() || self.by_vhost.borrow().len() < MOST, "there are {MOST} cutovers already");
        let before = earlier.as_ref().map(|it| it.report.borrow().clone());
        let (from, to) = groups(&order, before.as_ref(), &proxy.brokers().settings)?;
        let (vhost, groups) = (order.vhost.clone(), [from.clone(), to.clone()]);
        let (publishers, consumers) = (from.clone(), from.clone());
        let steering = Steering { vhost, groups, publishers, consumers, pause: Pause::Nothing, hurry: order.now };
        let mut driver = Driver::new(proxy, &order, steering);
        before.iter().for_each(|report| driver.add_queues_of(report));
        driver.plan(&order).await;
        ensure!(!is_given_up(), "the command was stopped during the checks");
        let may_go_on = |driver: &Driver| !order.dry_run && (order.force || driver.report().problems.is_empty());
        if may_go_on(&driver) {
            driver.prepare().await?;
        }
        if !may_go_on(&driver) {
            return Ok(with_route(Report { stage: Stage::Planned, ..driver.report().clone() }, proxy));
        }
        ensure!(!proxy.stopping.get(), "the proxy is shutting down");
        check_groups(&from, &to, &proxy.brokers().settings)?;
        self.end(proxy, &order.vhost).await;
        earlier.iter().for_each(|it| driver.start_from(&it.report.borrow().steering));
        Ok(with_route(self.start(driver).await, proxy))
    }

    /// Lets the messages arrive that it is carrying.
    async fn end(&self, proxy: &Proxy, vhost: &str) {
        if let Some(progress) = self.progress(vhost) {
            let _idle = progress.carrying.lock().await;
            self.by_vhost.borrow_mut().remove(vhost);
            let Report { vhost, from, .. } = progress.report.borrow().clone();
            proxy.on_each_worker(move |core| drop(core.watch(&vhost, &from, false))).await;
        }
    }

    async fn start(&self, driver: Driver) -> Report {
        driver.apply().await;
        let report = driver.report().clone();
        let progress = Rc::new(Progress::new(report.clone()));
        let task = spawn_local(driver.run(progress.clone()));
        self.by_vhost.borrow_mut().insert(report.vhost.clone(), Running { progress, task });
        report
    }

    /// Goes on with those of the process that this one replaces.
    pub async fn resume(&self, proxy: &Rc<Proxy>, reports: Vec<Report>) {
        for mut report in reports {
            let settings = proxy.brokers().settings;
            let route = settings.group_name_for(&report.vhost);
            let is_current = route == report.to || (route == report.from && !report.configured);
            if is_current && check_groups(&report.from, &report.to, &settings).is_ok() {
                report.steering.pause = Pause::Nothing;
                self.start(Driver::resume(proxy, report)).await;
            } else {
                announce_end(&report);
            }
        }
    }

    /// After a reload. A cutover gives way to a configuration that has other plans for its vhost or its groups.
    pub async fn review(&self, proxy: &Proxy, old: &Settings) {
        let new = proxy.brokers().settings;
        for report in self.reports(proxy) {
            let route = new.group_name_for(&report.vhost);
            let is_rerouted = route != old.group_name_for(&report.vhost) && route != report.to;
            if is_rerouted || check_groups(&report.from, &report.to, &new).is_err() {
                self.end(proxy, &report.vhost).await;
                announce_end(&report);
                proxy.on_each_worker(move |core| core.steer(&report.vhost, None)).await;
            }
        }
    }
}

fn announce_end(Report { vhost, from, to, .. }: &Report) {
    let what = format!("the configuration has ended the cutover from {from} to {to}; new clients follow its routes");
    warn!(vhost, "{what}");
    history::record(Event::new(Kind::Move, &what).in_vhost(vhost));
}

fn with_route(report: Report, proxy: &Proxy) -> Report {
    Report { configured: proxy.brokers().settings.group_name_for(&report.vhost) == report.to, ..report }
}

/// From and to.
fn groups(order: &Order, earlier: Option<&Report>, settings: &Settings) -> Result<(String, String)> {
    let vhost = &order.vhost;
    let from = earlier.map_or(settings.group_name_for(vhost), |report| &report.to);
    let to = order.to.as_ref().or(earlier.map(|report| &report.from));
    let to = to.with_context(|| format!("the vhost {vhost:?} has had no cutover; name a group with --to"))?;
    if let Some(report) = earlier.filter(|it| it.stage != Stage::Done && it.from != *to) {
        bail!("the vhost {vhost:?} is on its way to {}; let that finish, or undo it", report.to);
    }
    let route = settings.group_name_for(vhost);
    ensure!(from != to, "the vhost {vhost:?} is on the group {to} already");
    ensure!(route == from || route == to, "first route the vhost {vhost:?} to {from} in the configuration, and reload");
    check_groups(from, to, settings)?;
    Ok((from.into(), to.clone()))
}

fn check_groups(from: &str, to: &str, settings: &Settings) -> Result<()> {
    let names = || settings.groups.iter().map(|group| &*group.name).collect::<Vec<_>>().join(", ");
    let find = |name| {
        settings.group(name).with_context(|| {
            format!("there is no group {name:?}; there are: {} (a new one needs `amqplug reload`)", names())
        })
    };
    let (old, new) = (&find(from)?.upstreams, &find(to)?.upstreams);
    match old.iter().find(|upstream| new.iter().any(|other| Arc::ptr_eq(upstream, other))) {
        Some(both) => bail!("{} is in both {from} and {to}, so they are one cluster", both.name),
        None => Ok(()),
    }
}

/// A process of the first release has none.
pub fn ask_predecessor(control: &Path) -> Vec<Report> {
    let reply = Connection::open(control)
        .ok()
        .and_then(|mut it| it.call(&Request::Cutovers, Connection::HANDOVER_TIMEOUT).ok());
    reply.and_then(|reply| serde_json::from_value(reply).ok()).unwrap_or_default()
}

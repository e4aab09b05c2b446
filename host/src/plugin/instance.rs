//! One running guest. It must be dropped after any fault.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use wasmtime::component::{self, ComponentNamedList, Lift, Lower, TypedFunc};
use wasmtime::{Store, UpdateDeadline};

use super::bindings::{
    Delivery, Message, PackedRoute, VERSION, calls, channels, clients, frames, lifecycle, links, messages, outages,
    outcomes, types,
};
use super::convert::Routes;
use super::fault::Fault;
use super::host::{Host, wasi};
use super::load::full_name;
use super::stats::Cause;
use super::subscribed_routes::SubscribedRoutes;
use super::version::Version;

/// How much a guest may hand to the host at a time, unless it works on bodies.
const MAX_TRANSFER: u64 = 16 << 20;

type BatchParams = (u64, u16, &'static str, &'static [u8], &'static [u32]);
type Export<Params, Answer> = Option<TypedFunc<Params, Answer>>;

/// None is the verdict `forward`.
pub type MessageAnswer = wasmtime::Result<Option<Box<messages::MessageVerdict>>>;

/// Each is None if its interface is not exported.
pub struct Exports {
    configure: Export<(&'static str,), (Result<lifecycle::Subscriptions, String>,)>,
    pub tick: Export<(), ()>,
    pub login: Export<(&'static types::Client,), (clients::LoginVerdict,)>,
    pub gone: Export<(u64,), ()>,
    pub on_method: Export<(&'static frames::MethodEvent,), (frames::MethodVerdict,)>,
    on_publish: Export<(Message<'static>,), (messages::MessageVerdict,)>,
    screen_publish: Export<(u64, u16, PackedRoute, u64), (bool,)>,
    on_publishes: Export<BatchParams, (messages::MessageVerdict,)>,
    on_delivery: Export<(Message<'static>, Delivery<'static>), (messages::MessageVerdict,)>,
    pub on_close: Export<(&'static channels::CloseEvent,), (channels::CloseVerdict,)>,
    pub on_cancel: Export<(&'static channels::CancelEvent,), (channels::CancelVerdict,)>,
    pub lost: Export<(&'static links::Loss,), (Option<links::Recovery>,)>,
    pub dial_failed: Export<(&'static links::DialFailure,), (links::DialVerdict,)>,
    pub restored: Export<(links::Restoration,), ()>,
    pub choose_terms: Export<(&'static types::Client,), (Option<outages::Terms>,)>,
    pub on_setback: Export<(&'static types::Client, &'static outages::Setback), (outages::SetbackVerdict,)>,
    pub on_settlement: Export<(&'static outcomes::Settlement,), (calls::Disposition,)>,
    pub on_outcome: Export<(&'static outcomes::Report,), ()>,
    pub on_result: Export<(&'static calls::Context, &'static calls::CallResult), ()>,
}

pub struct Instance {
    store: Store<Host>,
    uses_wasi: bool,
    pub exports: Exports,
}

impl Instance {
    /// Instantiates the plugin and calls `configure`, all within `limit`.
    pub fn start(
        version: &Arc<Version>,
        limit: Duration,
        is_on_trial: bool,
    ) -> Result<(Self, lifecycle::Subscriptions, SubscribedRoutes), Fault> {
        let (spec, code) = (&version.spec, &version.code);
        let mut store = Store::new(code.linked.engine(), Host::new(version.clone()));
        store.data_mut().timer.limit = limit;
        store.data_mut().is_on_trial = is_on_trial;
        store.limiter(|host| &mut host.memory);
        store.set_hostcall_fuel(MAX_TRANSFER as usize);
        store.set_max_component_handles(wasi::MAX_HANDLES);
        store.epoch_deadline_callback(|mut store| {
            let timer = &mut store.data_mut().timer;
            if timer.check_in() {
                return Ok(UpdateDeadline::Continue(1));
            }
            let text = format!("it ran past its deadline of {}", humantime::format_duration(timer.limit));
            Err(Fault::new(Cause::Deadline, text).into())
        });
        let guest = match code.uses_wasi {
            true => without_waiting(code.linked.instantiate_async(&mut store)),
            false => code.linked.instantiate(&mut store),
        }?;
        let exports = Exports::find(&mut store, guest)?;
        let mut instance = Self { store, uses_wasi: code.uses_wasi, exports };
        instance.host().routes = Some(SubscribedRoutes::default());
        let answer = instance.call(instance.exports.configure, (&version.settings.json,));
        let host = instance.host();
        host.timer.stop();
        host.timer.limit = spec.deadline;
        host.is_on_trial = false;
        // No client is there to act on yet.
        host.actions.clear();
        host.requests = None;
        let routes = host.routes.take().unwrap_or_default();
        match answer {
            Ok((Ok(subscriptions),)) => Ok((instance, subscriptions, routes)),
            Ok((Err(reason),)) => Err(Fault::new(Cause::Invalid, format!("it refused its settings: {reason}"))),
            Err(error) => {
                let fault = instance.explain(error.into());
                Err(Fault { text: format!("configure failed: {fault}"), ..fault })
            }
        }
    }

    /// Lets the guest return as much as its memory can hold.
    pub fn allow_bodies(&mut self, memory: u64) {
        self.store.set_hostcall_fuel(usize::try_from(memory.max(MAX_TRANSFER)).unwrap_or(usize::MAX));
    }

    #[inline]
    pub fn host(&mut self) -> &mut Host {
        self.store.data_mut()
    }

    /// The caller stops the host's timer afterwards.
    #[inline]
    pub fn call<P, R>(&mut self, export: Export<P, R>, params: P) -> wasmtime::Result<R>
    where
        P: ComponentNamedList + Lower,
        R: ComponentNamedList + Lift + 'static,
    {
        let Some(function) = export else { wasmtime::bail!("the function is not exported") };
        if !self.uses_wasi {
            return function.call(&mut self.store, params);
        }
        let answer = without_waiting(function.call_async(&mut self.store, params));
        let printed = self.host().wasi.end_call();
        if answer.is_err() && !printed.is_empty() {
            self.host().note_error(&Vec::from(printed).join(" | "));
        }
        answer
    }

    #[inline]
    pub fn on_publish(&mut self, message: Message) -> MessageAnswer {
        if self.exports.screen_publish.is_some()
            && message.metadata.is_none()
            && message.body.is_none()
            && let Some(route) = PackedRoute::new(message.exchange, message.routing_key)
            && self.call(self.exports.screen_publish, (message.client, message.channel, route, message.size))?.0
        {
            return Ok(None);
        }
        self.call(self.exports.on_publish, (message,)).map(unless_forward)
    }

    /// The answer is for the publish after those in the host's `batch`.
    pub fn on_publishes(&mut self, client: u64, channel: u16, routes: &Routes) -> MessageAnswer {
        let Routes { names, counts, sizes, .. } = routes;
        self.call(self.exports.on_publishes, (client, channel, names, counts, sizes)).map(unless_forward)
    }

    pub fn on_delivery(&mut self, message: Message, delivery: Delivery) -> MessageAnswer {
        self.call(self.exports.on_delivery, (message, delivery)).map(unless_forward)
    }

    /// Adds the guest's last logged error to a trap.
    pub fn explain(&mut self, mut fault: Fault) -> Fault {
        let logged = self.host().last_error.take().filter(|(at, _)| at.elapsed() < Duration::from_millis(100));
        if let (Cause::Trap, Some((_, text))) = (fault.cause, logged) {
            fault.add_last_error(&text);
        }
        fault
    }
}

/// The verdict is some 400 bytes long, and moving it about shows in a profile.
#[inline]
fn unless_forward((verdict,): (messages::MessageVerdict,)) -> Option<Box<messages::MessageVerdict>> {
    if matches!(verdict, messages::MessageVerdict::Forward) { None } else { Some(Box::new(verdict)) }
}

/// WASI is linked as asynchronous functions, but nothing that a guest is granted ever waits.
fn without_waiting<T>(future: impl Future<Output = wasmtime::Result<T>>) -> wasmtime::Result<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => Err(wasi::tried_to_sleep().into()),
    }
}

impl Exports {
    fn find(store: &mut Store<Host>, guest: component::Instance) -> Result<Self, Fault> {
        Ok(Self {
            configure: export(store, guest, "lifecycle", "configure")?,
            tick: export(store, guest, "lifecycle", "tick")?,
            login: export(store, guest, "clients", "login")?,
            gone: export(store, guest, "clients", "gone")?,
            on_method: export(store, guest, "frames", "on-method")?,
            on_publish: export(store, guest, "messages", "on-publish")?,
            screen_publish: export(store, guest, "screening", "screen-publish")?,
            on_publishes: export(store, guest, "batches", "on-publishes")?,
            on_delivery: export(store, guest, "messages", "on-delivery")?,
            on_close: export(store, guest, "channels", "on-close")?,
            on_cancel: export(store, guest, "channels", "on-cancel")?,
            lost: export(store, guest, "links", "lost")?,
            dial_failed: export(store, guest, "links", "dial-failed")?,
            restored: export(store, guest, "links", "restored")?,
            choose_terms: export(store, guest, "outages", "choose-terms")?,
            on_setback: export(store, guest, "outages", "on-setback")?,
            on_settlement: export(store, guest, "outcomes", "on-settlement")?,
            on_outcome: export(store, guest, "outcomes", "on-outcome")?,
            on_result: export(store, guest, "results", "on-result")?,
        })
    }
}

fn export<P, R>(
    store: &mut Store<Host>,
    guest: component::Instance,
    interface: &str,
    name: &str,
) -> Result<Export<P, R>, Fault>
where
    P: ComponentNamedList + Lower,
    R: ComponentNamedList + Lift,
{
    let Some(exported) = guest.get_export_index(&mut *store, None, &full_name(interface)) else { return Ok(None) };
    let mismatch = |reason: String| {
        Fault::new(
            Cause::Invalid,
            format!("its {interface}.{name} does not match version {VERSION} of the WIT: {reason}"),
        )
    };
    let index = guest.get_export_index(&mut *store, Some(&exported), name);
    let index = index.ok_or_else(|| mismatch("the function is missing".into()))?;
    guest.get_typed_func(store, index).map(Some).map_err(|error| mismatch(format!("{error:#}")))
}

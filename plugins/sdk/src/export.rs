//! What `export!` expands to: the one instance of the plugin, behind the generated `Guest` traits.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::thread::LocalKey;

use crate::bindings::base::exports::amqplug::plugin::lifecycle;
use crate::bindings::channels::exports::amqplug::plugin::channels;
use crate::bindings::clients::exports::amqplug::plugin::clients;
use crate::bindings::frames::exports::amqplug::plugin::frames;
use crate::bindings::links::exports::amqplug::plugin::links;
use crate::bindings::messages::exports::amqplug::plugin::{batches, messages, screening};
use crate::bindings::outages::exports::amqplug::plugin::outages;
use crate::bindings::outcomes::exports::amqplug::plugin::outcomes;
use crate::bindings::results::exports::amqplug::plugin::results;
use crate::*;

/// Makes a type the plugin of this crate, and exports the listed traits' interfaces and no others.
///
/// Write `export!(MyFilter: Messages, Clients)`, or `export!(MyTimer)` for a plugin that only ticks.
#[macro_export]
macro_rules! export {
    ($plugin:ty $(: $($interface:ident),+ $(,)?)?) => {
        const _: () = {
            struct AmqplugSlot;

            impl $crate::export::Slot for AmqplugSlot {
                type Plugin = $plugin;

                fn get() -> &'static ::std::thread::LocalKey<::std::cell::RefCell<Option<$plugin>>> {
                    ::std::thread_local! {
                        static PLUGIN: ::std::cell::RefCell<Option<$plugin>> =
                            const { ::std::cell::RefCell::new(None) };
                    }
                    &PLUGIN
                }
            }

            #[allow(dead_code)]
            type AmqplugGuest = $crate::export::Guest<AmqplugSlot>;

            // Native linkers do not take the symbol names of the component model.
            #[cfg(target_arch = "wasm32")]
            const _: () = {
                $crate::__export_interface!(Plugin, AmqplugGuest);
                $($($crate::__export_interface!($interface, AmqplugGuest);)+)?
            };

            #[cfg(not(target_arch = "wasm32"))]
            const _: fn() = || {
                fn implements<G: $crate::export::Lifecycle, P: $crate::Plugin $($(+ $crate::$interface)+)?>() {}
                let _ = AmqplugSlot;
                implements::<AmqplugGuest, $plugin>();
            };
        };
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __export_interface {
    (Plugin, $guest:ident) => {
        $crate::bindings::base::export_lifecycle!($guest with_types_in $crate::bindings::base);
    };
    (Clients, $guest:ident) => {
        $crate::bindings::clients::export_clients!($guest with_types_in $crate::bindings::clients);
    };
    (Frames, $guest:ident) => {
        $crate::bindings::frames::export_frames!($guest with_types_in $crate::bindings::frames);
    };
    (Messages, $guest:ident) => {
        $crate::bindings::messages::export_messages!($guest with_types_in $crate::bindings::messages);
    };
    (Channels, $guest:ident) => {
        $crate::bindings::channels::export_channels!($guest with_types_in $crate::bindings::channels);
    };
    (Links, $guest:ident) => {
        $crate::bindings::links::export_links!($guest with_types_in $crate::bindings::links);
    };
    (Outcomes, $guest:ident) => {
        $crate::bindings::outcomes::export_outcomes!($guest with_types_in $crate::bindings::outcomes);
    };
    (Results, $guest:ident) => {
        $crate::bindings::results::export_results!($guest with_types_in $crate::bindings::results);
    };
    (Outages, $guest:ident) => {
        $crate::bindings::outages::export_outages!($guest with_types_in $crate::bindings::outages);
    };
}

pub use lifecycle::Guest as Lifecycle;

/// Where the instance lives. A static cannot be generic, so the macro declares it.
pub trait Slot {
    type Plugin: Plugin;

    fn get() -> &'static LocalKey<RefCell<Option<Self::Plugin>>>;

    fn with<R>(call: impl FnOnce(&mut Self::Plugin) -> R) -> R {
        Self::get().with_borrow_mut(|plugin| call(plugin.as_mut().expect("the host calls configure first")))
    }
}

/// Every string and list of an event is an allocation.
#[cfg(all(target_arch = "wasm32", feature = "allocator"))]
#[global_allocator]
static ALLOCATOR: talc::wasm::WasmDynamicTalc = talc::wasm::new_wasm_dynamic_allocator();

pub struct Guest<S>(PhantomData<S>);

/// A panic is a bare trap to the host, so its text has to go out beforehand.
fn log_panic(panic: &std::panic::PanicHookInfo) {
    let text = panic.payload().downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.payload().downcast_ref::<String>().map(String::as_str)).unwrap_or("");
    let (file, line) = panic.location().map_or(("?", 0), |at| (at.file(), at.line()));
    crate::error!("panicked at {file}:{line}: {text}");
}

impl<S: Slot> lifecycle::Guest for Guest<S> {
    fn configure(json: String) -> Result<Subscriptions, String> {
        std::panic::set_hook(Box::new(log_panic));
        let (plugin, subscriptions) = S::Plugin::configure(settings::from_proxy(&json)?)?;
        S::get().set(Some(plugin));
        Ok(subscriptions)
    }

    fn tick() {
        S::with(Plugin::tick)
    }
}

impl<S: Slot<Plugin: Clients>> clients::Guest for Guest<S> {
    fn login(client: Client) -> LoginVerdict {
        S::with(|plugin| plugin.login(client))
    }

    fn gone(client: ClientId) {
        S::with(|plugin| plugin.gone(client))
    }
}

impl<S: Slot<Plugin: Frames>> frames::Guest for Guest<S> {
    fn on_method(event: MethodEvent) -> MethodVerdict {
        S::with(|plugin| plugin.on_method(event))
    }
}

thread_local! {
    /// The verdict on a screened publish, kept until the host asks for it, so that the plugin sees each publish once.
    static SCREENED: Cell<Option<Box<MessageVerdict>>> = const { Cell::new(None) };
}

impl<S: Slot<Plugin: Messages>> screening::Guest for Guest<S> {
    fn screen_publish(client: ClientId, channel: u16, route: screening::PackedRoute, size: u64) -> bool {
        let words = <[u64; 11]>::from(route.words).map(u64::to_le_bytes);
        let (exchange, rest) = words.as_flattened().split_at(route.exchange_length.into());
        let text = |bytes| str::from_utf8(bytes).unwrap_or_default().to_owned();
        let (exchange, routing_key) = (text(exchange), text(&rest[..route.routing_key_length.into()]));
        let message = Message { client, channel, exchange, routing_key, size, metadata: None, body: None };
        S::with(|plugin| match plugin.on_publish(message) {
            MessageVerdict::Forward => true,
            other => {
                SCREENED.set(Some(Box::new(other)));
                false
            }
        })
    }
}

impl<S: Slot<Plugin: Messages>> batches::Guest for Guest<S> {
    fn on_publishes(
        client: ClientId,
        channel: u16,
        routes: String,
        counts: Vec<u8>,
        sizes: Vec<u32>,
    ) -> MessageVerdict {
        S::with(|plugin| batch::judge(plugin, client, channel, &routes, &counts, &sizes))
    }
}

impl<S: Slot<Plugin: Messages>> messages::Guest for Guest<S> {
    fn on_publish(message: Message) -> MessageVerdict {
        SCREENED.take().map_or_else(|| S::with(|plugin| plugin.on_publish(message)), |verdict| *verdict)
    }

    fn on_delivery(message: Message, delivery: Delivery) -> MessageVerdict {
        S::with(|plugin| plugin.on_delivery(message, delivery))
    }
}

impl<S: Slot<Plugin: Channels>> channels::Guest for Guest<S> {
    fn on_close(event: CloseEvent) -> CloseVerdict {
        S::with(|plugin| plugin.on_close(event))
    }

    fn on_cancel(event: CancelEvent) -> CancelVerdict {
        S::with(|plugin| plugin.on_cancel(event))
    }
}

impl<S: Slot<Plugin: Outages>> outages::Guest for Guest<S> {
    fn choose_terms(client: Client) -> Option<outages::Terms> {
        S::with(|plugin| plugin.choose_terms(client))
    }

    fn on_setback(client: Client, setback: outages::Setback) -> outages::SetbackVerdict {
        S::with(|plugin| plugin.on_setback(client, setback))
    }
}

impl<S: Slot<Plugin: Outcomes>> outcomes::Guest for Guest<S> {
    fn on_settlement(settlement: outcomes::Settlement) -> calls::Disposition {
        S::with(|plugin| plugin.on_settlement(settlement))
    }

    fn on_outcome(report: outcomes::Report) {
        S::with(|plugin| plugin.on_outcome(report))
    }
}

impl<S: Slot<Plugin: Results>> results::Guest for Guest<S> {
    fn on_result(context: calls::Context, result: calls::CallResult) {
        S::with(|plugin| plugin.on_result(context, result))
    }
}

impl<S: Slot<Plugin: Links>> links::Guest for Guest<S> {
    fn lost(loss: Loss) -> Option<Recovery> {
        S::with(|plugin| plugin.lost(loss))
    }

    fn dial_failed(failure: DialFailure) -> DialVerdict {
        S::with(|plugin| plugin.dial_failed(failure))
    }

    fn restored(restoration: Restoration) {
        S::with(|plugin| plugin.restored(restoration))
    }
}

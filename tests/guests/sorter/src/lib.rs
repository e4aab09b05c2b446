//! An SDK plugin that does to each publish what its routing key says, and numbers them all in its store.

use std::time::Duration;

use amqplug_sdk::bindings::base::amqplug::plugin::batch_verdicts;
use amqplug_sdk::*;

#[derive(serde::Deserialize)]
struct Sorter {
    /// A plugin that wants the properties gets no batches.
    batches: bool,
    /// Exchanges and routing keys to subscribe to.
    #[serde(default)]
    routes: Vec<(String, String)>,
    /// Whether it also copies a header in deliveries, and looks for one in ticks.
    #[serde(default)]
    elsewhere: bool,
    /// It adds its routes and subscribes to nothing.
    #[serde(default)]
    forgetful: bool,
}

impl Plugin for Sorter {
    type Settings = Self;

    fn configure(sorter: Self) -> Result<(Self, Subscriptions), String> {
        let parts = if sorter.batches { MessageParts::ROUTE } else { MessageParts::PROPERTIES };
        sorter.routes.iter().for_each(|(exchange, key)| subscription::add_route(exchange, key));
        if sorter.forgetful {
            return Ok((sorter, Subscriptions::new()));
        }
        let publishes = Subscriptions::new().publishes(parts);
        let wanted = if sorter.elsewhere {
            publishes.deliveries(parts).tick_every(Duration::from_millis(20))
        } else {
            publishes
        };
        Ok((sorter, wanted))
    }

    fn tick(&mut self) {
        metrics::count(if headers::get("n").is_some() { "stale_total" } else { "clean_total" }, &[], 1);
    }
}

impl Messages for Sorter {
    fn on_publish(&mut self, message: Message) -> MessageVerdict {
        let number = store::add("seen", 1, None).expect("the store has room");
        match message.routing_key.as_str() {
            "mark" => return Change::new().set_header("mark", true).into(),
            "number" => return Change::new().set_header("n", number).set_header("size", message.size as i64).into(),
            "same" => return Change::new().set_header("n", 7).into(),
            "zero" => return Change::new().set_header("z", if number % 2 == 0 { 0.0 } else { -0.0 }).into(),
            "twice" => return Change::new().set_header("n", 1).set_header("n", 2).into(),
            "strip" => return Change::new().remove_header("n").into(),
            "strip-odd" => return Change::new().remove_header("\u{fffd}").into(),
            "large" => return Change::new().set_header("large", "x".repeat(2000)).into(),
            "unusual" => return Change::new().set_header("x-amqp-1.0-note", true).into(),
            "nan" => return Change::new().set_header("n", f64::NAN).into(),
            "copy" => {
                let [number, odd] = ["n", "\u{fffd}"].map(|name| headers::get(name).unwrap_or(Value::Void));
                return Change::new().set_header("copy", number).set_header("odd", odd).into();
            }
            "widen" => subscription::add_route("*", "*"),
            "reject" => return MessageVerdict::reject(403, "rejected"),
            "hold" => return MessageVerdict::Hold(5),
            "absorb" => verdicts::absorb(),
            "close" => actions::close_channel(message.client, message.channel, &Reply::new(403, "closed")),
            "panic" => panic!("as told"),
            "loop" => loop {
                std::hint::black_box(());
            },
            "greedy" => {
                let taken = (0..1000).filter(|_| batch_verdicts::forward()).count();
                metrics::count("taken_total", &[], taken as u64);
            }
            key if key.starts_with("echo") => {
                return Change { routing_key: Some(format!("{}:{key}!", message.exchange)), ..Change::new() }.into();
            }
            _ => {}
        }
        MessageVerdict::Forward
    }

    fn on_delivery(&mut self, _: Message, _: Delivery) -> MessageVerdict {
        Change::new().set_header("copy", headers::get("n").unwrap_or(Value::Void)).into()
    }
}

export!(Sorter: Messages);

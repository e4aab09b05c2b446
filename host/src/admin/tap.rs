//! Frames for `amqplug tap`, chosen and decoded away from the workers.

use std::collections::BTreeMap;
use std::time::SystemTime;

use amqplug_core::Tapped;
use amqplug_core::frame::{Method, MethodId, describe};
use amqplug_core::policy::Direction;
use serde::{Deserialize, Serialize};

use crate::net::TapBatch;

/// A frame is shown if it matches every kind of filter given.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub struct Filter {
    /// Only this client, by its number in `amqplug clients`; may be repeated
    #[arg(long = "client", value_name = "ID")]
    pub clients: Vec<u64>,

    /// Only clients of this user; may be repeated
    #[arg(long = "user", value_name = "USER")]
    pub users: Vec<String>,

    /// Only clients of this vhost; may be repeated
    #[arg(long = "vhost", value_name = "VHOST")]
    pub vhosts: Vec<String>,

    /// Only this method (basic.publish) or class (queue); may be repeated
    #[arg(long = "method", value_name = "METHOD", value_delimiter = ',', value_parser = method_or_class)]
    pub methods: Vec<String>,
}

/// The field names are part of `--json` output.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Event {
    Frame(Box<Frame>),
    Gap { dropped: u64 },
}

#[derive(Serialize, Deserialize)]
pub struct Frame {
    pub time: String,
    pub client: u64,
    pub user: String,
    pub vhost: String,
    pub channel: u16,
    /// `to_broker` or `to_client`.
    pub direction: String,
    pub method: String,
    pub arguments: BTreeMap<String, String>,
    pub body_size: Option<u64>,
}

impl Filter {
    pub(super) fn events(&self, batch: &TapBatch) -> Vec<Event> {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let frames = batch.frames.iter().filter(|frame| self.matches(frame));
        let gap = (batch.dropped > 0).then_some(Event::Gap { dropped: batch.dropped });
        gap.into_iter().chain(frames.map(|frame| Event::Frame(Box::new(decode(frame, &time))))).collect()
    }

    fn matches(&self, frame: &Tapped) -> bool {
        fn allows<T>(filter: &[T], matches: impl FnMut(&T) -> bool) -> bool {
            filter.is_empty() || filter.iter().any(matches)
        }

        let method = MethodId::of(&frame.payload).name().unwrap_or_default();
        allows(&self.clients, |&id| id == frame.client.id)
            && allows(&self.users, |user| *user == *frame.client.user)
            && allows(&self.vhosts, |vhost| *vhost == *frame.client.vhost)
            && allows(&self.methods, |wanted| is_named(method, wanted))
    }
}

fn is_named(method: &str, wanted: &str) -> bool {
    method == wanted || method.split('.').next() == Some(wanted)
}

fn method_or_class(text: &str) -> Result<String, String> {
    let wanted = text.trim().trim_end_matches(".*").to_lowercase().replace('_', "-");
    let ids = (0..=u8::MAX).flat_map(|class| (0..=u8::MAX).map(move |method| MethodId(class.into(), method.into())));
    let known: Vec<_> = ids.filter_map(MethodId::name).collect();
    if known.iter().any(|method| is_named(method, &wanted)) {
        return Ok(wanted);
    }
    Err(match crate::config::nearest(&wanted, known) {
        Some(guess) => format!("no such method; did you mean {guess}?"),
        None => "no such method; give a class or a method, such as basic or basic.publish".into(),
    })
}

fn decode(frame: &Tapped, time: &str) -> Frame {
    // A frame with a secret comes cut short, does not parse, and so shows no arguments.
    let arguments = Method::parse(&frame.payload).map(|method| describe(&method)).unwrap_or_default();
    let method = MethodId::of(&frame.payload).to_string();
    let arguments = arguments.into_iter().filter_map(|(name, value)| match name {
        "flags" => Some((name.into(), set_flags(&method, value.parse().ok()?)?)),
        _ => Some((name.into(), value)),
    });
    Frame {
        time: time.into(),
        client: frame.client.id,
        user: frame.client.user.to_string(),
        vhost: frame.client.vhost.to_string(),
        channel: frame.channel,
        direction: if frame.direction == Direction::ToBroker { "to_broker" } else { "to_client" }.into(),
        arguments: arguments.collect(),
        method,
        body_size: frame.body_size,
    }
}

/// The names of the bits that are set in a method's flags, if any is.
fn set_flags(method: &str, bits: u8) -> Option<String> {
    let names: &[&str] = match method {
        "channel.flow" | "channel.flow-ok" => &["active"],
        "exchange.declare" => &["passive", "durable", "auto_delete", "internal", "no_wait"],
        "exchange.delete" => &["if_unused", "no_wait"],
        "queue.declare" => &["passive", "durable", "exclusive", "auto_delete", "no_wait"],
        "queue.delete" => &["if_unused", "if_empty", "no_wait"],
        "exchange.bind" | "exchange.unbind" | "queue.bind" | "queue.purge" | "basic.cancel" | "confirm.select" => {
            &["no_wait"]
        }
        "basic.qos" => &["global"],
        "basic.consume" => &["no_local", "no_ack", "exclusive", "no_wait"],
        "basic.publish" => &["mandatory", "immediate"],
        "basic.deliver" | "basic.get-ok" => &["redelivered"],
        "basic.get" => &["no_ack"],
        "basic.ack" => &["multiple"],
        "basic.nack" => &["multiple", "requeue"],
        "basic.reject" | "basic.recover" | "basic.recover-async" => &["requeue"],
        _ => &[],
    };
    let set: Vec<_> = names.iter().enumerate().filter(|(bit, _)| bits >> bit & 1 == 1).map(|(_, name)| *name).collect();
    (!set.is_empty()).then(|| set.join(","))
}

//! `amqplug consumers`

use amqplug_core::report::ConsumerReport;

use super::ControlArgs;
use super::table::{age, table};
use crate::admin::control::Request;

const HEADINGS: [&str; 10] =
    ["CLIENT", "CHANNEL", "QUEUE", "STATE", "ACKS", "PREFETCH", "UNACKED", "SETTLED", "STALLED", "TAG"];

pub fn run(control: &ControlArgs) -> anyhow::Result<()> {
    control.show(Request::Consumers, |consumers: Vec<ConsumerReport>| table(HEADINGS, consumers.into_iter().map(row)))
}

fn row(consumer: ConsumerReport) -> [String; 10] {
    [
        consumer.client.to_string(),
        consumer.channel.to_string(),
        consumer.queue,
        format!("{:?}", consumer.state).to_lowercase(),
        if consumer.no_ack { "no" } else { "yes" }.into(),
        consumer.prefetch.to_string(),
        consumer.unacked.to_string(),
        consumer.settled.to_string(),
        age(consumer.stalled_seconds),
        consumer.tag,
    ]
}

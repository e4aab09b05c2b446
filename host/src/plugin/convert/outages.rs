//! The events and verdicts of `outages`.

use amqplug_core::policy::{Holding, Item, Setback, SetbackVerdict, Terms};

use super::{millis, show_reply, span};
use crate::plugin::bindings::outages;

pub fn terms(terms: outages::Terms) -> Terms {
    let outages::Terms { resend_confirmed, resend_unconfirmed, reattach, redeclare_durable } = terms;
    Terms { resend_confirmed, resend_unconfirmed, reattach, redeclare_durable }
}

fn holdings(all: &[Holding]) -> Vec<outages::Holding> {
    let show = |Holding { queue, deliveries, traits }: &Holding| outages::Holding {
        queue: queue.clone(),
        deliveries: *deliveries,
        exclusive: traits.exclusive,
        auto_delete: traits.auto_delete,
        single_active_consumer: traits.single_active_consumer,
    };
    all.iter().map(show).collect()
}

pub fn setback(setback: &Setback) -> outages::Setback {
    match setback {
        Setback::LinkLost(stake) => outages::Setback::LinkLost(outages::Stake {
            planned: stake.is_planned,
            holdings: holdings(&stake.holdings),
            uncopied_confirmed: stake.uncopied_confirmed,
            uncopied_unconfirmed: stake.uncopied_unconfirmed,
            untracked_deliveries: stake.untracked_deliveries,
            unrepeatable: stake.unrepeatable,
            unrecorded_topology: stake.has_unrecorded_topology,
            request_age: stake.request_age.map(millis),
        }),
        Setback::DeliveriesGone { holdings: all, waited, idle_for } => {
            outages::Setback::DeliveriesGone(outages::Gone {
                holdings: holdings(all),
                waited: millis(*waited),
                idle_for: millis(*idle_for),
            })
        }
        Setback::Refused { item, name, reply, waited } => outages::Setback::Refused(outages::Refusal {
            item: match item {
                Item::Exchange => outages::Item::Exchange,
                Item::Queue => outages::Item::Queue,
                Item::Binding => outages::Item::Binding,
                Item::Consumer => outages::Item::Consumer,
            },
            name: name.clone(),
            reply: show_reply(reply),
            waited: millis(*waited),
        }),
    }
}

/// None for no opinion.
pub fn setback_verdict(verdict: outages::SetbackVerdict) -> Option<SetbackVerdict> {
    match verdict {
        outages::SetbackVerdict::Pass => None,
        outages::SetbackVerdict::Keep => Some(SetbackVerdict::Keep),
        outages::SetbackVerdict::Tell => Some(SetbackVerdict::Tell),
        outages::SetbackVerdict::Wait(millis) => Some(SetbackVerdict::Wait(span(millis))),
    }
}

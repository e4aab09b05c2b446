//! `amqplug rebalance`

use super::ControlArgs;
use super::table::{optional, table};
use crate::admin::control::Request;
use crate::admin::rebalance::Outcome;

const UNEVEN: &str = "Links stay where they are if a move would cost their client something: an exclusive or \
                      auto-delete queue, a single active consumer or a transaction, or any consumer without the \
                      reconnect plugin.\n";

pub fn run(control: &ControlArgs) -> anyhow::Result<()> {
    control.show(Request::Rebalance, |Outcome { moved, even, nodes }| {
        let rows = nodes.into_iter().map(|node| {
            let note = optional(node.unreachable.map(|why| format!("left out: {why}")));
            [node.upstream, node.group, node.links_before.to_string(), node.links_after.to_string(), note]
        });
        let table = table(["UPSTREAM", "GROUP", "LINKS BEFORE", "LINKS NOW", "NOTE"], rows);
        format!("moved {moved} links\n{table}{}", if even { "" } else { UNEVEN })
    })
}

//! Spreads each group's links evenly over its nodes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use amqplug_core::Upstream;
use amqplug_core::history::{Event, Kind};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tracing::info;

use super::proxy::Proxy;
use crate::logging::history;

/// So that a node which has just come back is not met by every client at once.
const MOST_AT_ONCE: usize = 256;
const SETTLE_TIMEOUT: Duration = Duration::from_secs(8);
/// Within the time that the command waits.
const TIMEOUT: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(50);

/// The field names are part of `--json` output.
#[derive(Serialize, Deserialize)]
pub struct Node {
    pub group: String,
    pub upstream: String,
    pub links_before: usize,
    pub links_after: usize,
    /// Why it was left out.
    pub unreachable: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub moved: usize,
    /// The reachable nodes of each group differ by one link at most.
    pub even: bool,
    pub nodes: Vec<Node>,
}

pub(super) async fn run(proxy: &Proxy) -> Result<Outcome> {
    let _alone = proxy.rebalancing.try_lock().ok().context("another rebalance is running")?;
    let (brokers, deadline) = (proxy.brokers(), Instant::now() + TIMEOUT);
    let mut outcome = Outcome { even: true, ..Outcome::default() };
    for group in &brokers.settings.groups {
        let nodes = brokers.settings.in_rotation(&group.name);
        let failures = brokers.revive(&nodes).await;
        let reachable: Vec<_> =
            nodes.iter().zip(&failures).filter(|(_, it)| it.is_none()).map(|it| it.0.clone()).collect();
        let before = count(proxy, &nodes).await;
        outcome.moved += level(proxy, &group.name, &reachable, deadline).await;
        outcome.even &= spread(&count(proxy, &reachable).await) <= 1;
        let counts = before.into_iter().zip(count(proxy, &nodes).await);
        for ((node, unreachable), (links_before, links_after)) in nodes.iter().zip(failures).zip(counts) {
            let (group, upstream) = (group.name.to_string(), node.name.clone());
            outcome.nodes.push(Node { group, upstream, links_before, links_after, unreachable });
        }
    }
    info!(moved = outcome.moved, "rebalanced");
    history::record(Event::new(Kind::Move, &format!("a rebalance moved {} links", outcome.moved)));
    Ok(outcome)
}

/// Returns how many links it moved. It stops at a round that brings the nodes no closer.
async fn level(proxy: &Proxy, group: &str, nodes: &[Arc<Upstream>], deadline: Instant) -> usize {
    let (mut moved, mut counts) = (0, count(proxy, nodes).await);
    while spread(&counts) > 1 && Instant::now() < deadline && !proxy.stopping.get() {
        for (node, excess) in nodes.iter().zip(excesses(&counts)) {
            moved += move_links(proxy, group, node, excess.min(MOST_AT_ONCE)).await;
        }
        settle(proxy).await;
        let before = std::mem::replace(&mut counts, count(proxy, nodes).await);
        if excesses(&counts).iter().sum::<usize>() >= excesses(&before).iter().sum() {
            break;
        }
    }
    moved
}

async fn move_links(proxy: &Proxy, group: &str, node: &Arc<Upstream>, most: usize) -> usize {
    let (mut moved, may_hold) = (0, proxy.plugins.can_recover());
    for worker in &proxy.workers {
        let (group, node, left) = (group.to_owned(), node.clone(), most - moved);
        moved += worker.run(move |core| core.move_links(&group, &node, left, may_hold)).await.unwrap_or(0);
    }
    moved
}

async fn settle(proxy: &Proxy) {
    let deadline = Instant::now() + SETTLE_TIMEOUT;
    // A publisher dials only at its next message.
    sleep(4 * POLL).await;
    while Instant::now() < deadline && proxy.on_each_worker(|core| core.is_rebalancing()).await.contains(&true) {
        sleep(POLL).await;
    }
}

async fn count(proxy: &Proxy, nodes: &[Arc<Upstream>]) -> Vec<usize> {
    let mut counts = Vec::new();
    for node in nodes {
        let node = node.clone();
        counts.push(proxy.on_each_worker(move |core| core.count_staying_links(&node)).await.iter().sum());
    }
    counts
}

fn spread(counts: &[usize]) -> usize {
    counts.iter().max().unwrap_or(&0) - counts.iter().min().unwrap_or(&0)
}

/// What each has above its share. Those with the most keep the odd ones.
fn excesses(counts: &[usize]) -> Vec<usize> {
    let total: usize = counts.iter().sum();
    let excess = |(index, &own): (usize, &usize)| {
        let rank = counts.iter().enumerate().filter(|&(other, &its)| (its, other) > (own, index)).count();
        own.saturating_sub(total / counts.len() + usize::from(rank < total % counts.len()))
    };
    counts.iter().enumerate().map(excess).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn as_few_links_move_as_leave_the_nodes_even() {
        assert_eq!(excesses(&[10, 0]), [5, 0]);
        assert_eq!(excesses(&[2, 2, 0]), [1, 0, 0]);
        assert_eq!(excesses(&[3, 4, 3]), [0, 0, 0]);
        assert_eq!(excesses(&[]), [0; 0]);
    }
}

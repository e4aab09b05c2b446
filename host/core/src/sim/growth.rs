//! Ten times the work takes about ten times the steps.

use std::sync::Arc;

use super::rig::Rig;
use crate::frame::{Method, Table, flag};
use crate::policy::{ActionKind, PluginAction, Reply};
use crate::steps::STEPS;
use crate::testing::{PUBLISH, consume, declare, frame, ms, settings};
use crate::{Endpoint, Settings, Upstream};

const SIZE: usize = 300;
const CLOSE: Method = Method::ChannelClose { code: 200, text: b"", class: 0, method: 0 };
const PREFETCH_ONE: Method = Method::BasicQos { prefetch_size: 0, prefetch: 1, flags: 0 };

fn grows_linearly(size: usize, work: impl Fn(usize)) {
    let [small, large] = [size, 10 * size].map(|size| {
        STEPS.set(0);
        work(size);
        STEPS.get()
    });
    assert!(small >= size && large < 15 * small, "{small} steps for {size}, and {large} for ten times as many");
}

fn shuffled(count: usize) -> Vec<usize> {
    let mut numbers: Vec<_> = (1..=count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut numbers);
    numbers
}

/// Consumer N holds delivery N.
fn with_consumers(count: usize, change: impl FnOnce(&mut Settings)) -> (Rig, Endpoint) {
    let mut rig = Rig::new(change);
    let client = rig.log_in("u", 1);
    rig.send(client, 1, PREFETCH_ONE);
    (1..=count).for_each(|n| rig.send(client, 1, consume("q", &n.to_string(), 0)));
    (1..=count).for_each(|n| rig.deliver(&n.to_string(), n as u64));
    (rig, client)
}

fn ack(delivery_tag: usize) -> Method<'static> {
    Method::BasicAck { delivery_tag: delivery_tag as u64, flags: 0 }
}

fn start_outage(rig: &mut Rig) {
    rig.is_down = true;
    rig.cut_links();
}

fn end_outage(rig: &mut Rig) {
    rig.is_down = false;
    rig.wait(ms(2000));
}

#[test]
fn recovering_the_consumers_of_one_channel_and_passing_on_what_waited_for_their_acks() {
    grows_linearly(SIZE, |count| {
        let (mut rig, client) = with_consumers(count, |_| ());
        rig.cut_links();
        rig.wait(ms(1000));
        (1..=count).for_each(|n| rig.deliver(&n.to_string(), n as u64));
        assert_eq!((rig.count("basic.consume"), rig.count("basic.deliver")), (2 * count, count));
        shuffled(count).into_iter().for_each(|n| rig.send(client, 1, ack(n)));
        assert_eq!(rig.count("basic.deliver"), 2 * count);
    });
}

#[test]
fn recovering_the_channels_of_one_client() {
    grows_linearly(SIZE, |count| {
        let mut rig = Rig::new(|_| ());
        let client = rig.log_in("u", count as u16);
        shuffled(count).into_iter().for_each(|n| rig.send(client, n as u16, consume("q", "t", 0)));
        rig.cut_links();
        rig.wait(ms(1000));
        assert_eq!(rig.count("basic.consume"), 2 * count);
    });
}

#[test]
fn closing_channels_in_an_outage() {
    grows_linearly(SIZE, |count| {
        let mut rig = Rig::new(|_| ());
        let client = rig.log_in("u", count as u16);
        (1..=count).for_each(|n| rig.send(client, n as u16, consume("q", "t", 0)));
        start_outage(&mut rig);
        (1..=count).for_each(|n| rig.send(client, n as u16, CLOSE));
        assert_eq!(rig.count("channel.close-ok"), count);
    });
}

#[test]
fn cancelling_consumers_behind_a_publish_in_an_outage() {
    grows_linearly(SIZE, |count| {
        let (mut rig, client) = with_consumers(count, |_| ());
        start_outage(&mut rig);
        rig.send_message(client, 1, PUBLISH, b"");
        for n in shuffled(count) {
            rig.send(client, 1, Method::BasicCancel { tag: n.to_string().as_bytes(), flags: 0 });
        }
        end_outage(&mut rig);
        assert_eq!(rig.count("basic.cancel-ok"), count);
    });
}

#[test]
fn acks_in_random_order() {
    grows_linearly(10 * SIZE, |count| {
        let (mut rig, client) = with_consumers(1, |_| ());
        (2..=count).for_each(|n| rig.deliver("1", n as u64));
        shuffled(count).into_iter().for_each(|n| rig.send(client, 1, ack(n)));
        assert_eq!(rig.count("basic.ack"), count);
    });
}

#[test]
fn nacks_on_a_link_that_consumers_share() {
    grows_linearly(SIZE, |count| {
        let (mut rig, client) = with_consumers(count, |it| it.pool.share_consumers = true);
        (1..=count).for_each(|n| rig.send(client, 1, Method::BasicNack { delivery_tag: n as u64, flags: 0 }));
        assert_eq!(rig.count("basic.nack"), count);
    });
}

#[test]
fn reaping_consumers_before_or_after_a_loss() {
    for is_lost in [false, true] {
        grows_linearly(SIZE, |count| {
            let mut rig = Rig::new(|_| ());
            let client = rig.log_in("u", 1);
            let number = rig.core.client_reports(0, 1)[0].id;
            (1..=count).for_each(|n| rig.send(client, 1, consume("q", &n.to_string(), 0)));
            (0..3 * count).for_each(|n| rig.deliver(&(1 + n % count).to_string(), 1 + n as u64));
            if is_lost {
                rig.cut_links();
                rig.wait(ms(1000));
            }
            for n in shuffled(count) {
                let kind = ActionKind::CancelConsumer { channel: 1, tag: n.to_string(), reason: Reply::new(406, "") };
                rig.core.change_policy(|policy| policy.actions.push_back(PluginAction { client: number, kind }));
                rig.settle();
            }
            assert_eq!(rig.count("basic.cancel"), 2 * count, "one to the broker, and one to the client");
        });
    }
}

#[test]
fn giving_up_consumers_whose_queue_has_gone() {
    grows_linearly(SIZE, |count| {
        let (mut rig, _) = with_consumers(count, |_| ());
        let (link, lane) = rig.consuming.unwrap();
        for n in 1..=count {
            rig.send(link, lane, Method::BasicCancel { tag: n.to_string().as_bytes(), flags: 1 });
            rig.wait(ms(1));
        }
        rig.wait(ms(2000));
        assert_eq!(rig.count("basic.cancel"), 2 * count, "one to free the tag, and one to the client");
    });
}

#[test]
fn moving_consumers_to_another_node() {
    for shares in [false, true] {
        grows_linearly(SIZE, |count| {
            let (mut rig, client) = with_consumers(count, |it| it.pool.share_consumers = shares);
            (1..=count / 2).for_each(|n| rig.send(client, 1, ack(n)));
            let mut moved = settings();
            moved.groups[0].upstreams = vec![Arc::new(Upstream::new("other".into(), true))];
            (moved.pool.share_consumers, moved.pool.heartbeat) = (shares, 0);
            rig.core.reconfigure(moved.into());
            rig.wait(ms(2000));
            (count / 2 + 1..=count).for_each(|n| rig.send(client, 1, ack(n)));
            assert_eq!((rig.count("basic.consume"), rig.count("basic.ack")), (2 * count, count));
        });
    }
}

#[test]
fn deleting_the_exchanges_and_queues_of_a_large_journal() {
    for flags in [0, flag::DURABLE] {
        grows_linearly(SIZE, |count| {
            let (mut rig, ticket, arguments) = (Rig::new(|_| ()), 0, Table::default());
            let client = rig.log_in("u", 1);
            for name in (0..count).map(|n| n.to_string()) {
                let (exchange, queue) = (name.as_bytes(), name.as_bytes());
                rig.send(client, 1, Method::ExchangeDeclare { ticket, exchange, kind: b"direct", flags, arguments });
                rig.send(client, 1, declare(&name, flags));
                rig.send(
                    client,
                    1,
                    Method::QueueBind { ticket, queue, exchange, routing_key: b"", flags: 0, arguments },
                );
            }
            rig.cut_links();
            rig.wait(ms(1000));
            for name in (0..count).map(|n| n.to_string()) {
                rig.send(client, 1, Method::ExchangeDelete { ticket, exchange: name.as_bytes(), flags: 0 });
                rig.send(client, 1, Method::QueueDelete { ticket, queue: name.as_bytes(), flags: 0 });
            }
            assert_eq!(rig.count("queue.bind"), 2 * count);
        });
    }
}

#[test]
fn releasing_held_publishers_onto_many_links() {
    grows_linearly(SIZE, |count| {
        let mut rig = Rig::new(|it| it.pool.max_channels = 4);
        let clients: Vec<_> = (0..count).map(|_| rig.log_in("u", 1)).collect();
        clients.iter().for_each(|&client| rig.send(client, 1, PREFETCH_ONE));
        start_outage(&mut rig);
        clients.iter().for_each(|&client| rig.send_message(client, 1, PUBLISH, b""));
        end_outage(&mut rig);
        assert_eq!(rig.count("basic.publish"), count);
    });
}

#[test]
fn releasing_held_consumers_with_one_login_or_one_each() {
    for has_own_login in [false, true] {
        grows_linearly(SIZE, |count| {
            let mut rig = Rig::new(|_| ());
            for n in 0..count {
                let client = rig.log_in(&(if has_own_login { n } else { 0 }).to_string(), 1);
                rig.send(client, 1, consume("q", "t", 0));
            }
            start_outage(&mut rig);
            end_outage(&mut rig);
            rig.wait(ms(5000));
            assert_eq!(rig.count("basic.consume"), 2 * count);
        });
    }
}

#[test]
fn waiting_at_the_limit_of_links() {
    grows_linearly(SIZE, |count| {
        let mut rig = Rig::new(|it| it.limits.links = count / 2);
        let clients: Vec<_> = (0..count).map(|_| rig.log_in("u", 1)).collect();
        clients.iter().for_each(|&client| rig.send(client, 1, consume("q", "t", 0)));
        clients[..count / 2].iter().for_each(|&client| rig.send(client, 1, CLOSE));
        rig.wait(ms(2000));
        assert_eq!(rig.count("basic.consume"), count);
    });
}

#[test]
fn shutting_down_a_client_with_many_channels() {
    grows_linearly(SIZE, |count| {
        let mut rig = Rig::new(|_| ());
        let client = rig.log_in("u", count as u16);
        (1..=count).for_each(|n| rig.send(client, n as u16, consume("q", "t", 0)));
        rig.core.shut_down(ms(1000));
        rig.wait(ms(5000));
        assert!(rig.core.is_finished());
    });
}

#[test]
fn another_client_is_served_in_the_middle_of_long_work() {
    let mut rig = Rig::new(|it| it.limits.tasks_at_once = 100);
    let [large, other] = [2000, 0].map(|channels| rig.log_in("u", channels));
    rig.core.ended(large, "reset");
    rig.core.receive(other, &[frame(1, Method::ChannelOpen { reserved: &[] }), frame(1, CLOSE)].concat());
    assert_eq!(rig.core.output_len(other), 16 + 12, "open-ok and close-ok");
    assert!(rig.core.channel_count() > 1000);
    rig.settle();
    assert_eq!(rig.core.channel_count(), 0);
}

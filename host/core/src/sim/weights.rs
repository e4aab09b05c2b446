//! What the budget counts for each kind of thing is no less than the allocator gives it.

use super::rig::Rig;
use crate::frame::{Method, Table, flag};
use crate::testing::{PUBLISH, consume, declare, ms};
use crate::{Endpoint, buffer, charge};

const COUNT: u16 = 2000;

/// `add` makes one more of something.
fn is_counted(prepare: impl FnOnce(&mut Rig, Endpoint), mut add: impl FnMut(&mut Rig, Endpoint, u16)) {
    let mut rig = Rig::new(|it| it.limits.buffer_per_client = usize::MAX);
    buffer::limit_spares(0);
    let client = rig.log_in("u", 1);
    prepare(&mut rig, client);
    let before = charge::held();
    let taken = allocation_counter::measure(|| (2..COUNT).for_each(|n| add(&mut rig, client, n))).bytes_current;
    let counted = (charge::held().buffers + charge::held().state - before.buffers - before.state) as i64;
    assert!(taken <= counted && counted <= 4 * taken, "{counted} bytes are counted, and {taken} taken");
}

#[test]
fn clients_with_a_login_and_a_link_each() {
    is_counted(
        |_, _| (),
        |rig, _, n| {
            let client = rig.log_in(&n.to_string(), 1);
            rig.send(client, 1, declare("q", flag::QUEUE_EXCLUSIVE));
            rig.send(client, 1, consume("q", "t", 0));
        },
    );
}

#[test]
fn idle_clients() {
    is_counted(|_, _| (), |rig, _, _| _ = rig.log_in("u", 0));
}

#[test]
fn channels_that_have_been_used() {
    is_counted(
        |_, _| (),
        |rig, client, n| {
            rig.send(client, n, Method::ChannelOpen { reserved: &[] });
            rig.send(client, n, Method::ConfirmSelect { flags: 0 });
            rig.send(client, n, consume("q", "t", 0));
            rig.deliver("t", 1);
            rig.send(client, n, Method::BasicAck { delivery_tag: 1, flags: 0 });
        },
    );
}

#[test]
fn consumers() {
    is_counted(|_, _| (), |rig, client, n| rig.send(client, 1, consume("q", &n.to_string(), 0)));
}

#[test]
fn deliveries_that_await_their_acks_through_a_loss() {
    let prepare =
        |rig: &mut Rig, client| ["0", "1"].into_iter().for_each(|tag| rig.send(client, 1, consume("q", tag, 0)));
    for last_before_loss in [COUNT - 1, COUNT] {
        is_counted(prepare, |rig, _, n| {
            rig.deliver(&(n % 2).to_string(), n.into());
            if n == last_before_loss {
                rig.cut_links();
                rig.wait(ms(1000));
            }
        });
    }
}

#[test]
fn declares_and_bindings() {
    for flags in [0, flag::DURABLE] {
        is_counted(
            |_, _| (),
            |rig, client, n| {
                let (name, arguments) = (format!("queue-number-{n}"), Table::default());
                rig.send(client, 1, declare(&name, flags));
                let queue = name.as_bytes();
                rig.send(
                    client,
                    1,
                    Method::QueueBind {
                        ticket: 0,
                        queue,
                        exchange: b"amq.topic",
                        routing_key: queue,
                        flags: 0,
                        arguments,
                    },
                );
            },
        );
    }
}

#[test]
fn commands_that_wait_in_an_outage() {
    let prepare = |rig: &mut Rig, client| {
        rig.send(client, 1, consume("q", "t", 0));
        rig.is_down = true;
        rig.cut_links();
        rig.send_message(client, 1, PUBLISH, b"");
    };
    for size in [0, 100, 20_000] {
        is_counted(prepare, |rig, client, _| rig.send_message(client, 1, PUBLISH, &vec![0; size]));
    }
    is_counted(prepare, |rig, client, _| rig.send(client, 1, declare("q", 0)));
    is_counted(prepare, |rig, client, _| rig.send(client, 1, Method::BasicAck { delivery_tag: 0, flags: 1 }));
}

/// The allocator's rounding and the real socket come on top, and all of it is to be well below a TCP relay's.
#[test]
fn an_idle_client_with_a_channel_takes_little() {
    let mut rig = Rig::new(|_| ());
    buffer::limit_spares(0);
    rig.log_in("u", 1);
    let taken = allocation_counter::measure(|| (0..COUNT).for_each(|_| _ = rig.log_in("u", 1))).bytes_current;
    assert!(taken / i64::from(COUNT) <= 1500, "{} bytes each", taken / i64::from(COUNT));
}

//! A relay that makes a broker seem far away.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::server::Server;

pub const ROUND_TRIP: Duration = Duration::from_millis(20);

pub fn start(broker_port: u16) -> Result<Server> {
    Server::start(move |near| {
        let far = TcpStream::connect((Ipv4Addr::LOCALHOST, broker_port))?;
        far.set_nodelay(true)?;
        thread::scope(|scope| {
            scope.spawn(|| carry(&near, &far));
            carry(&far, &near);
        });
        Ok(())
    })
}

/// Delays each read on its own, so that what is pipelined stays pipelined.
fn carry(mut from: &TcpStream, mut to: &TcpStream) {
    let (sender, in_flight) = sync_channel::<(Instant, Vec<u8>)>(256);
    thread::scope(|scope| {
        scope.spawn(move || {
            for (due, bytes) in in_flight {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if to.write_all(&bytes).is_err() {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Write);
        });
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if sender.send((Instant::now() + ROUND_TRIP / 2, buffer[..count].to_vec())).is_err() {
                break;
            }
        }
        drop(sender);
    });
}

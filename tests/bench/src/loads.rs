//! The traffic. Each load checks, on a connection straight to the broker, that all of it arrived.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::client::{Acks, Client, PATIENCE, publication};
use crate::contender::Control;
use crate::process::Process;
use crate::report::median;
use crate::server::Server;

pub const SMALL: usize = 256;

pub struct Trial<'a> {
    /// Where the load connects.
    pub port: u16,
    /// The broker itself, to set up and to check.
    pub broker_port: u16,
    pub null_broker: &'a Server,
    pub proxy: Option<&'a Process>,
    pub control: Option<&'a Control>,
    /// How many messages, requests or clients.
    pub count: u64,
    pub smoke: bool,
}

/// What one unit of work took. Without a proxy there is no CPU time, and NaN stands for it.
#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    pub cpu_seconds: f64,
}

/// Queues that are deleted with it, and a connection to the broker that watches them.
pub struct Queues {
    pub names: Vec<String>,
    observer: Client,
}

impl Queues {
    pub fn declare(trial: &Trial, count: usize) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let name = |_| format!("bench.{:07}.{:06}", std::process::id(), SERIAL.fetch_add(1, Relaxed));
        let mut queues = Self { names: (0..count).map(name).collect(), observer: Client::connect(trial.broker_port)? };
        queues.names.iter().try_for_each(|name| queues.observer.declare(name))?;
        Ok(queues)
    }

    pub fn await_depth(&mut self, expected: u64) -> Result<()> {
        let started = Instant::now();
        for name in &self.names {
            loop {
                let depth = self.observer.depth(name)?;
                if depth == expected {
                    break;
                }
                ensure!(started.elapsed() < PATIENCE, "{name} holds {depth} messages and should hold {expected}");
                sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // If the broker has gone, the load has reported it.
        let _ = self.names.iter().try_for_each(|name| self.observer.delete(name));
    }
}

/// Runs `work` for each item on a thread of its own.
fn together<T: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a load panicked"))
    })
}

fn connect(port: u16, count: usize) -> Result<Vec<Client>> {
    (0..count).map(|index| Client::connect(port).with_context(|| format!("client {index}"))).collect()
}

fn close(clients: Vec<Client>) -> Result<()> {
    clients.into_iter().try_for_each(Client::close)
}

impl Trial<'_> {
    fn cost(&self, units: u64, work: impl FnOnce() -> Result<()>) -> Result<Cost> {
        let cpu = || self.proxy.map_or(Ok(f64::NAN), Process::cpu_seconds);
        let (cpu_before, started) = (cpu()?, Instant::now());
        work()?;
        let seconds = started.elapsed().as_secs_f64();
        Ok(Cost { seconds: seconds / units as f64, cpu_seconds: (cpu()? - cpu_before) / units as f64 })
    }

    fn resident_kib(&self) -> Result<f64> {
        self.proxy.map_or(Ok(f64::NAN), Process::resident_kib)
    }

    fn share(&self, clients: usize) -> u64 {
        self.count.div_ceil(clients as u64)
    }

    fn fill(&self, port: u16, queues: &mut Queues, size: usize) -> Result<Cost> {
        let mut clients = connect(port, queues.names.len())?;
        let each = self.share(clients.len());
        let cost = self.cost(each * clients.len() as u64, || {
            let jobs = clients.iter_mut().zip(&queues.names);
            together(jobs, |(client, queue)| client.publish(&publication(queue, size), 0..each))?;
            queues.await_depth(each)
        })?;
        close(clients)?;
        Ok(cost)
    }

    fn drain(&self, queues: &mut Queues, size: usize, acks: Acks) -> Result<Cost> {
        let mut clients = connect(self.port, queues.names.len())?;
        let each = self.share(clients.len());
        let cost = self.cost(each * clients.len() as u64, || {
            together(clients.iter_mut().zip(&queues.names), |(client, queue)| client.consume(queue, each, size, acks))
        })?;
        // A message whose ack was lost is back in its queue after this.
        close(clients)?;
        queues.await_depth(0)?;
        Ok(cost)
    }

    /// Pipelined and without confirms, each client to a queue of its own.
    pub fn publish(&self, clients: usize) -> Result<Cost> {
        self.fill(self.port, &mut Queues::declare(self, clients)?, SMALL)
    }

    /// Pipelined, from one client.
    pub fn publish_confirmed(&self) -> Result<Cost> {
        const WINDOW: u64 = 1000;
        let (mut queues, mut client) = (Queues::declare(self, 1)?, Client::connect(self.port)?);
        client.select_confirms()?;
        let message = publication(&queues.names[0], SMALL);
        let cost = self.cost(self.count, || client.publish_confirmed(&message, self.count, WINDOW))?;
        client.close()?;
        queues.await_depth(self.count)?;
        Ok(cost)
    }

    /// From queues that were filled beforehand.
    pub fn deliver(&self, clients: usize, acks: Acks) -> Result<Cost> {
        let mut queues = Queues::declare(self, clients)?;
        self.fill(self.broker_port, &mut queues, SMALL)?;
        self.drain(&mut queues, SMALL, acks)
    }

    /// All published, then all consumed.
    pub fn in_and_out(&self, size: usize, acks: Acks) -> Result<Cost> {
        let mut queues = Queues::declare(self, 1)?;
        let (inward, outward) = (self.fill(self.port, &mut queues, size)?, self.drain(&mut queues, size, acks)?);
        Ok(Cost { seconds: inward.seconds + outward.seconds, cpu_seconds: inward.cpu_seconds + outward.cpu_seconds })
    }

    /// The median time, and the mean CPU time, of doing `work` again and again.
    fn one_by_one(&self, mut work: impl FnMut(u64) -> Result<()>) -> Result<Cost> {
        let mut times = Vec::new();
        let cost = self.cost(self.count, || {
            (0..self.count).try_for_each(|number| {
                let started = Instant::now();
                work(number)?;
                times.push(started.elapsed().as_secs_f64());
                Ok(())
            })
        })?;
        Ok(Cost { seconds: median(&times), ..cost })
    }

    /// A passive queue.declare, which only the broker can answer.
    pub fn round_trip(&self) -> Result<Cost> {
        let mut queues = Queues::declare(self, 1)?;
        let mut client = Client::connect(self.port)?;
        client.publish(&publication(&queues.names[0], SMALL), 0..1)?;
        queues.await_depth(1)?;
        let cost = self.one_by_one(|_| {
            ensure!(client.depth(&queues.names[0])? == 1, "wrong queue depth");
            Ok(())
        })?;
        client.close()?;
        Ok(cost)
    }

    fn visit(&self, queue: &str, number: u64) -> Result<()> {
        let mut client = Client::connect(self.port)?;
        client.publish(&publication(queue, SMALL), number..number + 1)?;
        client.close()
    }

    /// Connect, open a channel, publish, close the channel, close.
    pub fn short_lived(&self) -> Result<Cost> {
        let mut queues = Queues::declare(self, 1)?;
        let cost = self.one_by_one(|number| self.visit(&queues.names[0], number))?;
        queues.await_depth(self.count)?;
        Ok(cost)
    }

    pub fn short_lived_together(&self, clients: usize) -> Result<Cost> {
        let mut queues = Queues::declare(self, clients)?;
        let each = self.share(clients);
        self.cost(each * clients as u64, || {
            together(&queues.names, |queue| (0..each).try_for_each(|number| self.visit(queue, number)))?;
            queues.await_depth(each)
        })
    }

    /// A hundred clients at a time send a batch each and wait for its confirm, and then the next hundred.
    pub fn take_turns(&self, clients: usize) -> Result<Cost> {
        const AT_ONCE: usize = 100;
        const BATCH: u64 = 20;
        let mut queues = Queues::declare(self, 1)?;
        let message = publication(&queues.names[0], SMALL);
        let mut clients = connect(self.port, if self.smoke { clients.min(2 * AT_ONCE) } else { clients })?;
        clients.iter_mut().try_for_each(Client::select_confirms)?;
        let per_lap = BATCH * clients.len() as u64;
        let laps = self.count.div_ceil(per_lap);
        let mut lap = || {
            clients.chunks_mut(AT_ONCE).try_for_each(|group| {
                group.iter_mut().try_for_each(|client| client.publish(&message, 0..BATCH))?;
                group.iter_mut().try_for_each(Client::await_confirms)
            })
        };
        lap()?;
        let cost = self.cost(laps * per_lap, || (0..laps).try_for_each(|_| lap()))?;
        queues.await_depth((laps + 1) * per_lap)?;
        Ok(cost)
    }

    /// JSON with a message id, in batches whose confirms are awaited.
    fn publish_orders(&self, mut client: Client, route: [&str; 2], headers: &[u8]) -> Result<Cost> {
        const BATCH: u64 = 500;
        let order = format!(r#"{{"id": 1, "items": [{{"count": 2}}, {{"count": 1}}], "note": "{:196}"}}"#, "");
        ensure!(order.len() == SMALL, "an order has {} bytes", order.len());
        client.select_confirms()?;
        let cost = self.cost(self.count, || {
            (0..self.count).step_by(BATCH as usize).try_for_each(|first| {
                client.publish_with_ids(route, headers, order.as_bytes(), first..self.count.min(first + BATCH))
            })
        })?;
        client.close()?;
        Ok(cost)
    }

    pub fn orders(&self) -> Result<Cost> {
        let mut queues = Queues::declare(self, 1)?;
        let cost = self.publish_orders(Client::connect(self.port)?, ["", &queues.names[0]], b"")?;
        queues.await_depth(self.count)?;
        Ok(cost)
    }

    /// Each is delayed by an hour. Also returns the most seconds by which short delays are late while those wait.
    pub fn delayed(&self) -> Result<(Cost, f64)> {
        const FIRST_LEVEL: &str = "amqplug.delay.v1.13";
        let header = |millis: u32| [&b"\x07x-delayI"[..], &millis.to_be_bytes()].concat();
        let (mut queues, mut client) = (Queues::declare(self, 1)?, Client::connect(self.port)?);
        let name = queues.names[0].clone();
        client.declare_delayed_exchange(&name)?;
        client.bind(&name, &name)?;
        let cost = self.publish_orders(client, [&name, ""], &header(3_600_000))?;

        let (mut client, mut latest) = (Client::connect(self.port)?, 0.0);
        client.select_confirms()?;
        // The worst for rounding, and one that passes four queues.
        for (arrived, millis) in (1..).zip(if self.smoke { &[1][..] } else { &[1, 3501] }) {
            let started = Instant::now();
            client.publish_with_ids([&name, ""], &header(*millis), b"short", 0..1)?;
            queues.await_depth(arrived)?;
            let late = started.elapsed().as_secs_f64() - f64::from(*millis) / 1e3;
            ensure!(late >= 0.0, "a delay of {millis} ms ended early");
            latest = late.max(latest);
        }
        client.close()?;
        ensure!(queues.observer.purge(FIRST_LEVEL)? == self.count, "not all messages wait in {FIRST_LEVEL}");
        queues.observer.delete_exchange(&name)?;
        Ok((cost, latest))
    }

    /// Each is delivered, nacked and copied to wait for an hour.
    pub fn retried(&self) -> Result<Cost> {
        let mut queues = Queues::declare(self, 1)?;
        self.fill(self.broker_port, &mut queues, SMALL)?;
        let (queue, mut client) = (queues.names[0].clone(), Client::connect(self.port)?);
        let (back, wait) = (format!("amqplug.retry.v1.{queue}.back"), format!("amqplug.retry.v1.{queue}.3600000ms"));
        let cost = self.cost(self.count, || {
            client.fail(&queue, self.count, SMALL)?;
            client.close()
        })?;
        queues.await_depth(0)?;
        ensure!(queues.observer.purge(&wait)? == self.count, "not all messages wait in {wait}");
        [&back, &wait].into_iter().try_for_each(|exchange| queues.observer.delete_exchange(exchange))?;
        queues.names.push(wait);
        Ok(cost)
    }

    /// Connects `count` clients to a proxy that has served only one before.
    pub fn idle(&self) -> Result<Idle> {
        let mut queues = Queues::declare(self, 1)?;
        let message = publication(&queues.names[0], SMALL);
        self.visit(&queues.names[0], 0)?;
        let before = self.resident_kib()?;
        let mut clients = connect(self.port, self.count as usize)?;
        let opened = self.resident_kib()?;
        for client in &mut clients {
            client.select_confirms()?;
            client.publish(&message, 0..1)?;
            client.await_confirms()?;
        }
        queues.await_depth(self.count + 1)?;
        let rest = Duration::from_millis(if self.smoke { 50 } else { 1500 });
        sleep(rest);
        let resting = self.cost(1, || {
            sleep(rest);
            Ok(())
        })?;
        Ok(Idle {
            kib_opened: (opened - before) / self.count as f64,
            kib_used: (self.resident_kib()? - before) / self.count as f64,
            links: self.null_broker.connections().saturating_sub(1),
            cpu_share: resting.cpu_seconds / resting.seconds,
        })
    }

    /// The seconds from the start of the process to a first client's open channel, and the KiB resident then.
    pub fn start_up(&self) -> Result<(f64, f64)> {
        let client = Client::connect(self.port)?;
        let seconds = self.proxy.map_or(f64::NAN, |proxy| proxy.started.elapsed().as_secs_f64());
        let resident = self.resident_kib()?;
        client.close()?;
        Ok((seconds, resident))
    }
}

pub struct Idle {
    /// For each client, with a channel open.
    pub kib_opened: f64,
    /// For each client, after a confirmed publish.
    pub kib_used: f64,
    /// The broker's connections, less the observer's.
    pub links: usize,
    pub cpu_share: f64,
}

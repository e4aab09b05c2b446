//! Runs a table's workloads, taking the columns in turn so that a noisy moment hits them alike.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::contender::Running;
use crate::loads::Trial;
use crate::options::Options;
use crate::plan::{Broker, Table, Workload};
use crate::report::Row;
use crate::server::Server;
use crate::{delay, null_broker};

const WARM_UP_FRACTION: u64 = 10;
const SMOKE_FRACTION: u64 = 200;
/// A column that would take longer for a round gets less to do.
const ROUND_SECONDS: f64 = 2.5;

struct Stage<'a> {
    table: &'a Table,
    options: &'a Options,
    null_broker: Server,
    broker_port: u16,
    /// The broker, or the relay before it.
    upstream_port: u16,
}

pub fn measure(table: &Table, options: &Options) -> Result<Vec<Row>> {
    let null_broker = null_broker::start()?;
    let broker_port = match table.broker {
        Broker::Null => null_broker.port,
        _ => options.rabbitmq_port.context("this table needs --rabbitmq-port")?,
    };
    let relay = (table.broker == Broker::DistantRabbitMq).then(|| delay::start(broker_port)).transpose()?;
    let upstream_port = relay.as_ref().map_or(broker_port, |relay| relay.port);
    let stage = Stage { table, options, null_broker, broker_port, upstream_port };
    let mut rows = Vec::new();
    for workload in &table.workloads {
        let started = Instant::now();
        rows.extend(stage.compare(workload).with_context(|| format!("{}/{}", table.name, workload.name))?);
        eprintln!("{}/{}: {:.1} s", table.name, workload.name, started.elapsed().as_secs_f64());
    }
    Ok(rows)
}

impl Stage<'_> {
    fn compare(&self, workload: &Workload) -> Result<Vec<Row>> {
        let columns = self.table.columns.len();
        let mut entrants = Vec::new();
        for column in 0..columns {
            entrants.push(self.prepare(workload, column)?);
        }
        let mut rows: Vec<_> =
            workload.rows.iter().map(|&label| Row { label, cells: vec![Vec::new(); columns] }).collect();
        for round in 0..self.options.rounds {
            for column in (0..columns).map(|place| (place + round) % columns) {
                let figures = match &entrants[column] {
                    (Some(running), count) => self.run(workload, column, running, *count)?,
                    (None, count) => self.run(workload, column, &self.start(column)?, *count)?,
                };
                rows.iter_mut().zip(figures).for_each(|(row, figure)| row.cells[column].push(figure));
            }
        }
        Ok(rows)
    }

    /// Warms a column up. Returns its proxy, unless each round starts one, and its count for a round.
    fn prepare(&self, workload: &Workload, column: usize) -> Result<(Option<Running>, u64)> {
        if self.options.smoke {
            return Ok((None, workload.count.div_ceil(SMOKE_FRACTION)));
        }
        // Even a proxy that is not kept fills the caches.
        let running = self.start(column)?;
        if workload.from_cold {
            return Ok((None, workload.count));
        }
        let (count, started) = (workload.count.div_ceil(WARM_UP_FRACTION), Instant::now());
        self.run(workload, column, &running, count)?;
        let affordable = (count as f64 * ROUND_SECONDS / started.elapsed().as_secs_f64()) as u64;
        Ok((Some(running), affordable.clamp(count, workload.count)))
    }

    fn start(&self, column: usize) -> Result<Running> {
        self.table.columns[column].start(self.upstream_port)
    }

    fn run(&self, workload: &Workload, column: usize, running: &Running, count: u64) -> Result<Vec<f64>> {
        let (proxy, control) = (running.proxy.as_ref(), running.control.as_ref());
        let (null_broker, smoke) = (&self.null_broker, self.options.smoke);
        let trial =
            Trial { port: running.port, broker_port: self.broker_port, null_broker, proxy, control, count, smoke };
        (workload.load)(&trial).with_context(|| {
            let log = proxy.map(|proxy| format!(", whose log ends:\n{}", proxy.last_words()));
            format!("through {}{}", self.table.columns[column].name, log.unwrap_or_default())
        })
    }
}

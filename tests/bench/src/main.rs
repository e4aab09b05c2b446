//! The benchmark. `tests/bench/run` builds it and gives it a proxy, a broker and filters.

mod amqp;
mod client;
mod contender;
mod delay;
mod latency;
mod loads;
mod null_broker;
mod options;
mod plan;
mod process;
mod report;
mod rounds;
mod server;

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::options::Options;
use crate::plan::{Broker, Table};

fn main() -> Result<()> {
    let Some(options) = Options::parse()? else { return Ok(()) };
    let cache = tempfile::tempdir()?;
    let tables = choose(plan::tables(&options, cache.path()), &options.chosen)?;
    if options.list {
        for table in &tables {
            let broker = if table.broker == Broker::Null { "null broker" } else { "RabbitMQ" };
            let workloads: Vec<_> = table.workloads.iter().map(|workload| workload.name).collect();
            println!("{:10}{broker:13}{}", table.name, workloads.join(" "));
        }
        return Ok(());
    }

    let descriptors = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;
    let publish = |name: &str, text: &str| {
        println!("## {name}\n\n{text}");
        options.page.as_ref().map_or(Ok(()), |page| report::update_page(page, name, text))
    };
    publish("machine", &report::machine(options.rounds))?;
    for table in &tables {
        publish(table.name, &report::markdown(table, &rounds::measure(table, &options)?))?;
    }
    Ok(())
}

fn choose(mut tables: Vec<Table>, chosen: &[String]) -> Result<Vec<Table>> {
    let names = |name: &str, table: &str, workload: &str| name == table || name == format!("{table}/{workload}");
    for name in chosen {
        let known = |table: &Table| table.workloads.iter().any(|workload| names(name, table.name, workload.name));
        ensure!(tables.iter().any(known), "no table or workload is called {name}; see --list");
    }
    for table in &mut tables {
        let wanted = |workload| chosen.is_empty() || chosen.iter().any(|name| names(name, table.name, workload));
        table.workloads.retain(|workload| wanted(workload.name));
    }
    tables.retain(|table| !table.workloads.is_empty());
    Ok(tables)
}

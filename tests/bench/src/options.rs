//! The command line.

use std::path::{PathBuf, absolute};

use anyhow::{Context, Result, ensure};
use lexopt::prelude::*;

use crate::contender::Filter;

const OTHER_ARGUMENTS: &str = "-l 127.0.0.1 -p {port} -b {http_port} amqp://127.0.0.1:{upstream_port}";
const USAGE: &str = "\
Usage: tests/bench/run [OPTIONS] [TABLE | TABLE/WORKLOAD]...

Measures amqplug beside a direct connection and HAProxy, and prints Markdown tables.

  --list                 Name the tables and their workloads
  --rounds N             Rounds of each workload [5]
  --smoke                One tiny round: checks that all works, and its figures mean nothing
  --other BINARY         A further column; may be repeated
  --other-args TEXT      Its arguments [amqproxy's: OTHER_ARGUMENTS]
  --filter NAME=FILE     A column of the filters table; may be repeated [one in each language]
  --filter-config TOML   The settings of the filter before it, as in '{ key = 1 }'
  --amqplug BINARY       The binary to measure [a release build of this checkout]
  --under COMMAND        Run amqplug under a tool that keeps its process id, such as taskset
  --rabbitmq-port PORT   A RabbitMQ on 127.0.0.1 that lets guest in [a throwaway one]
  --write PAGE           Also put the tables into PAGE, at its <!-- bench TABLE --> marks
";

#[derive(Default)]
pub struct Options {
    pub amqplug: PathBuf,
    pub under: Vec<String>,
    pub rabbitmq_port: Option<u16>,
    pub others: Vec<PathBuf>,
    pub other_arguments: String,
    pub filters: Vec<(String, Filter)>,
    pub rounds: usize,
    pub smoke: bool,
    pub list: bool,
    pub page: Option<PathBuf>,
    /// Empty for everything.
    pub chosen: Vec<String>,
}

impl Options {
    /// None once it has printed the help.
    pub fn parse() -> Result<Option<Self>> {
        let mut options =
            Self { amqplug: "amqplug".into(), other_arguments: OTHER_ARGUMENTS.into(), rounds: 5, ..Self::default() };
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("amqplug") => options.amqplug = parser.value()?.into(),
                Long("under") => options.under = parser.value()?.string()?.split_whitespace().map(Into::into).collect(),
                Long("rabbitmq-port") => options.rabbitmq_port = Some(parser.value()?.parse()?),
                Long("other") => options.others.push(parser.value()?.into()),
                Long("other-args") => options.other_arguments = parser.value()?.string()?,
                Long("filter") => {
                    let filter = parser.value()?.string()?;
                    let (name, path) = filter.split_once('=').context("--filter takes NAME=FILE")?;
                    options.filters.push((name.to_owned(), Filter { path: absolute(path)?, config: "{}".to_owned() }));
                }
                Long("filter-config") => {
                    let (_, filter) = options.filters.last_mut().context("--filter-config must follow a --filter")?;
                    filter.config = parser.value()?.string()?;
                }
                Long("rounds") => options.rounds = parser.value()?.parse()?,
                Long("smoke") => (options.smoke, options.rounds) = (true, 1),
                Long("list") => options.list = true,
                Long("write") => options.page = Some(parser.value()?.into()),
                Short('h') | Long("help") => {
                    print!("{}", USAGE.replace("OTHER_ARGUMENTS", OTHER_ARGUMENTS));
                    return Ok(None);
                }
                Value(name) => options.chosen.push(name.string()?),
                _ => return Err(argument.unexpected().into()),
            }
        }
        ensure!(options.rounds > 0, "--rounds must be at least 1");
        let whole_tables = !options.smoke && !options.chosen.iter().any(|name| name.contains('/'));
        ensure!(options.page.is_none() || whole_tables, "--write takes only whole tables from a real run");
        Ok(Some(options))
    }
}

//! The command line: one file for each subcommand.

mod check;
mod clients;
mod close;
mod completions;
mod consumers;
mod control;
mod cutover;
mod drain;
mod events;
mod links;
mod man;
pub mod plugin;
mod rebalance;
mod reload;
mod status;
pub mod table;
mod tap;
mod top;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{ArgAction, CommandFactory, Parser, Subcommand};

pub use control::ControlArgs;

use crate::config::{Flags, nearest, redact};
use crate::{admin, logging};

/// An AMQP 0-9-1 connection pooling proxy for RabbitMQ, with WebAssembly policy plugins.
#[derive(Parser)]
#[command(name = "amqplug", version, disable_version_flag = true)]
#[command(args_conflicts_with_subcommands = true, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,

    #[command(flatten)]
    flags: Flags,

    /// Print version
    #[arg(short, short_alias = 'V', long, action = ArgAction::Version)]
    version: (),
}

#[derive(Subcommand)]
enum Command {
    /// Validate a configuration and its plugins without listening
    Check(Box<check::Args>),
    /// Show a running proxy's totals and upstreams
    Status(ControlArgs),
    /// List a running proxy's clients
    Clients(ControlArgs),
    /// List the broker connections, and which client has each channel on them
    Links(ControlArgs),
    /// List the consumers, with what each has not acked and for how long
    Consumers(ControlArgs),
    /// Watch the busiest logins, clients, exchanges, queues and plugins
    Top(top::Args),
    /// Show who was closed, what was lost and what was changed, with the time and the reason
    Events(events::Args),
    /// Print the methods that pass between the proxy and its clients
    Tap(tap::Args),
    /// Close one client's connection
    Close(close::Args),
    /// Take an upstream out of rotation and move its clients
    Drain(drain::Args),
    /// Spread the broker connections evenly over the nodes again
    Rebalance(ControlArgs),
    /// Move a vhost to another group of brokers, with no client disconnected
    Cutover(cutover::Args),
    /// Make the proxy read its configuration again, as SIGHUP does, and report the outcome
    Reload(reload::Args),
    /// Write, try, load and unload plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Print a shell's completion script
    Completions(completions::Args),
    /// Write the man pages
    Man(man::Args),
}

/// Runs the `amqplug` command with this process's arguments.
pub fn run() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => return fail(&error.to_string(), ExitCode::from(2)),
        Err(help) => help.exit(),
    };
    let outcome = logging::start().and_then(|()| dispatch(cli));
    logging::flush();
    match outcome {
        Ok(status) => status,
        // `amqplug clients | head` is no failure.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => fail(&format!("error: {error:#}"), ExitCode::FAILURE),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn fail(message: &str, status: ExitCode) -> ExitCode {
    for line in redact(message).lines() {
        // With standard error closed the status still tells.
        let _ = writeln!(io::stderr(), "{}", logging::escape(line));
    }
    status
}

fn dispatch(cli: Cli) -> Result<ExitCode> {
    let Some(command) = cli.command else {
        refuse_stray_commands(&cli.flags)?;
        return admin::serve(cli.flags);
    };
    match command {
        Command::Check(args) => check::run(*args),
        Command::Status(args) => status::run(&args),
        Command::Clients(args) => clients::run(&args),
        Command::Links(args) => links::run(&args),
        Command::Consumers(args) => consumers::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Events(args) => events::run(args),
        Command::Rebalance(args) => rebalance::run(&args),
        Command::Cutover(args) => cutover::run(args),
        Command::Man(args) => man::run(&args),
        Command::Tap(args) => tap::run(args),
        Command::Close(args) => close::run(&args),
        Command::Drain(args) => drain::run(args),
        Command::Reload(args) => reload::run(&args),
        Command::Completions(args) => completions::run(&args),
        Command::Plugin(command) => return command.run(),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// A command that is misspelt, or that follows a flag, arrives as the upstream URL.
fn refuse_stray_commands(flags: &Flags) -> Result<()> {
    let definition = Cli::command();
    if let Some(word) = flags.upstream.first()
        && let Some(command) = nearest(word, definition.get_subcommands().map(clap::Command::get_name))
    {
        if command == word {
            bail!("the command comes before its flags: `amqplug {command} ...`");
        }
        bail!("{word:?} is neither an upstream URL nor a command; did you mean `amqplug {command}`?");
    }
    Ok(())
}

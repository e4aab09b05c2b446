//! `amqplug plugin`: one file for each subcommand.

mod check;
mod list;
mod load;
mod new;
mod options;
mod record;
mod replay;
mod test;

use std::process::ExitCode;

use anyhow::Result;

use super::ControlArgs;
use crate::admin::control::Request;
use crate::admin::plugins::{PluginReport, PluginRequest};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a small plugin project in Rust, Python, JavaScript, TypeScript, Go or C
    New(new::Args),
    /// Show a plugin's interfaces and subscriptions, or why it cannot load
    Check(Box<check::Args>),
    /// Play events against a plugin, with no broker, and compare its verdicts
    Test(Box<test::Args>),
    /// Write the events of a running proxy to a file
    Record(Box<record::Args>),
    /// Play a recording against a plugin, with no proxy: its verdicts, its cost, and how another version differs
    Replay(Box<replay::Args>),
    /// Add a plugin to a running proxy, or swap the one of its name
    Load(Box<load::Args>),
    /// Remove a plugin, with its store, from a running proxy
    Unload(Named),
    /// Go back to the version that a plugin's last swap replaced
    Rollback(Named),
    /// List a running proxy's plugins, in the order that they are asked
    List(ControlArgs),
    /// The proxy runs this to compile a plugin in a process of its own.
    #[command(hide = true)]
    Compile {
        #[arg(long)]
        background: bool,
    },
}

#[derive(clap::Args)]
pub struct Named {
    /// The plugin's name
    name: String,

    #[command(flatten)]
    control: ControlArgs,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::New(args) => args.run(),
            Self::Check(args) => check::run(&args),
            Self::Test(args) => return test::run(&args),
            Self::Record(args) => record::run(*args),
            Self::Replay(args) => return replay::run(&args),
            Self::Load(args) => load::run(*args),
            Self::Unload(Named { name, control }) => {
                let request = Request::Plugin(PluginRequest::Unload { name: name.clone() });
                control.show(request, |_: Vec<PluginReport>| format!("unloaded {name}\n"))
            }
            Self::Rollback(Named { name, control }) => {
                let request = Request::Plugin(PluginRequest::Rollback { name: name.clone() });
                control.show(request, |chain: Vec<_>| load::outcome("rolled back", &name, &chain))
            }
            Self::List(control) => list::run(&control),
            Self::Compile { background } => crate::plugin::compile_for_parent(background),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

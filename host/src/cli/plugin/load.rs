//! `amqplug plugin load`

use anyhow::Result;

use super::options::Options;
use crate::admin::control::Request;
use crate::admin::plugins::{PluginReport, PluginRequest};
use crate::cli::ControlArgs;
use crate::config::values::{OneOrMany, Percent};
use crate::logging::escape;
use crate::plugin::{Mode, OnError};

#[derive(clap::Args)]
#[command(after_help = "In a swap, the options that are left out keep their values.")]
pub struct Args {
    #[command(flatten)]
    options: Options,

    /// The plugin's name [default: the file's name, up to its first dot]
    #[arg(long)]
    name: Option<String>,

    /// Whether its verdicts count [default: enforce]
    #[arg(long)]
    mode: Option<Mode>,

    /// What becomes of an operation when the plugin fails [default: refuse]
    #[arg(long)]
    on_error: Option<OnError>,

    /// Only for clients of this user, where * matches any text; may be repeated
    #[arg(long = "user", value_name = "USER")]
    users: Vec<String>,
    /// Only for clients of this vhost; may be repeated
    #[arg(long = "vhost", value_name = "VHOST")]
    vhosts: Vec<String>,
    /// Only for this share of the clients
    #[arg(long)]
    percent: Option<Percent>,
    /// The plugin that this one replaces for its clients; '' for none
    #[arg(long, value_name = "NAME")]
    instead_of: Option<String>,
    /// Put it ahead of this plugin in the chain
    #[arg(long, value_name = "NAME")]
    before: Option<String>,

    /// Load it again whenever its file changes
    #[arg(long)]
    watch: bool,

    #[command(flatten)]
    control: ControlArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut request = args.options.request()?;
    (request.table.name, request.table.mode, request.table.on_error) = (args.name, args.mode, args.on_error);
    let given = |patterns: Vec<String>| (!patterns.is_empty()).then_some(OneOrMany(patterns));
    (request.table.users, request.table.vhosts) = (given(args.users), given(args.vhosts));
    (request.table.percent, request.table.instead_of) = (args.percent, args.instead_of);
    (request.before, request.watch) = (args.before, args.watch);
    let name = request.name();
    let request = Request::Plugin(PluginRequest::Load(Box::new(request)));
    args.control.show(request, |chain: Vec<_>| outcome("loaded", &name, &chain))
}

pub fn outcome(verb: &str, name: &str, chain: &[PluginReport]) -> String {
    let details = chain
        .iter()
        .find(|plugin| plugin.name == name)
        .map(|plugin| format!(" ({}, {}, {})", escape(&plugin.source), plugin.short_digest(), plugin.mode.name()));
    format!("{verb} {name}{}\n", details.unwrap_or_default())
}

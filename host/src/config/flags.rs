//! The flags of the proxy itself, and the environment variables behind them.

use std::env::VarError;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{anyhow, bail};

use super::units::{Span, Timeout};
use super::upstream::UpstreamUrl;
use super::values::{Count, Host, Port};
use crate::logging;

// The variables are read here and not by clap, whose errors would blame the flag and whose help
// would print AMQP_URL's password.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// The broker, as amqp://HOST[:PORT] or amqps://HOST[:PORT]; several for a cluster [env: AMQP_URL]
    #[arg(value_name = "URL")]
    pub upstream: Vec<String>,

    /// Configuration file: TOML, or amqproxy's INI [env: AMQPLUG_CONFIG]
    #[arg(short, long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Address to listen on [default: localhost] [env: LISTEN_ADDRESS]
    #[arg(short, long, value_name = "ADDRESS")]
    pub listen: Option<Host>,

    /// Port to listen on [default: 5673] [env: LISTEN_PORT]
    #[arg(short, long)]
    pub port: Option<Port>,

    /// Port for /healthz, /readyz and /metrics [default: 15673] [env: HTTP_PORT]
    #[arg(short = 'b', long, value_name = "PORT")]
    pub http_port: Option<Port>,

    /// How long an unused broker connection stays open [default: 5] [env: IDLE_CONNECTION_TIMEOUT]
    #[arg(short = 't', long, value_name = "SECONDS", allow_negative_numbers = true)]
    pub idle_connection_timeout: Option<Span>,

    /// Channels on one shared broker connection [default: the broker's limit] [env: MAX_UPSTREAM_CHANNELS]
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    pub max_upstream_channels: Option<Count>,

    /// At SIGTERM, how long clients may stay before they are closed [default: 0] [env: TERM_CLIENT_CLOSE_TIMEOUT]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    pub term_client_close_timeout: Option<Timeout>,

    /// How long closing them may then take; -1 for no limit [default: 30] [env: TERM_TIMEOUT]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    pub term_timeout: Option<Timeout>,

    /// Worker threads [default: one for each core] [env: AMQPLUG_WORKERS]
    #[arg(long, value_name = "COUNT", allow_negative_numbers = true)]
    pub workers: Option<Count>,

    /// Load a WebAssembly plugin; may be repeated
    #[arg(long = "plugin", value_name = "FILE")]
    pub plugins: Vec<PathBuf>,

    /// Reload a plugin when its file changes
    #[arg(long)]
    pub watch: bool,

    /// Serve the read-only web console at /console on the HTTP port
    #[arg(long)]
    pub console: bool,

    /// Share the ports with a running amqplug, to replace it without refusing a connection
    #[arg(long)]
    pub reuse_port: bool,

    /// Socket for `amqplug status` and the like [default: named after the port] [env: AMQPLUG_CONTROL_SOCKET]
    #[arg(long, value_name = "PATH")]
    pub control_socket: Option<PathBuf>,

    /// trace, debug, info, warn, error or none [default: info] [env: LOG_LEVEL]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<logging::Level>,

    /// text or json [default: text] [env: AMQPLUG_LOG_FORMAT]
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<logging::Format>,

    /// Log at debug level
    #[arg(short, long)]
    pub debug: bool,
}

impl Flags {
    /// Fills in from the environment what no flag has set.
    pub(super) fn or_environment(mut self) -> anyhow::Result<Self> {
        if self.upstream.is_empty()
            && let Some(urls) = variable::<String>("AMQP_URL")?
        {
            UpstreamUrl::list(&urls).map_err(|problem| anyhow!("AMQP_URL: {problem}"))?;
            self.upstream.push(urls);
        }
        fill(&mut self.config, "AMQPLUG_CONFIG")?;
        fill(&mut self.listen, "LISTEN_ADDRESS")?;
        fill(&mut self.port, "LISTEN_PORT")?;
        fill(&mut self.http_port, "HTTP_PORT")?;
        fill(&mut self.idle_connection_timeout, "IDLE_CONNECTION_TIMEOUT")?;
        fill(&mut self.max_upstream_channels, "MAX_UPSTREAM_CHANNELS")?;
        fill(&mut self.term_client_close_timeout, "TERM_CLIENT_CLOSE_TIMEOUT")?;
        fill(&mut self.term_timeout, "TERM_TIMEOUT")?;
        fill(&mut self.workers, "AMQPLUG_WORKERS")?;
        fill(&mut self.control_socket, "AMQPLUG_CONTROL_SOCKET")?;
        fill(&mut self.log_level, "LOG_LEVEL")?;
        fill(&mut self.log_format, "AMQPLUG_LOG_FORMAT")?;
        Ok(self)
    }
}

fn fill<T: FromStr<Err: std::fmt::Display>>(flag: &mut Option<T>, name: &str) -> anyhow::Result<()> {
    if flag.is_none() {
        *flag = variable(name)?;
    }
    Ok(())
}

/// An empty variable counts as unset, since that is what templates make of a missing value.
pub fn variable<T: FromStr<Err: std::fmt::Display>>(name: &str) -> anyhow::Result<Option<T>> {
    match std::env::var(name) {
        Ok(text) if text.trim().is_empty() => Ok(None),
        Ok(text) => text.trim().parse().map(Some).map_err(|problem| anyhow!("{name}: {problem}")),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => bail!("{name} is not UTF-8 text"),
    }
}

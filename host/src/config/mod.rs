//! Flags, the environment and files, in that order of precedence.

mod explain;
mod file;
mod flags;
mod ini;
mod memory;
mod resolve;
mod text;
pub mod units;
pub mod upstream;
pub mod values;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use amqplug_core::{AuthSettings, Limits, PoolSettings, Route};
use anyhow::Context;
use ipnet::IpNet;

pub use explain::{nearest, redact};
pub use file::{ClientTls, ServerTls};
pub use flags::{Flags, variable};
pub use memory::memory_for_buffers;
use upstream::UpstreamUrl;

use crate::logging;

pub const DEFAULT_PORT: u16 = 5673;

/// amqproxy reads this file from its working directory when it is given no other.
const IMPLICIT_FILE: &str = "config.ini";

/// Every setting, checked, with defaults filled in and paths made absolute.
pub struct Config {
    pub file: Option<PathBuf>,
    pub workers: usize,
    /// Never empty.
    pub listeners: Vec<Listen>,
    pub http: Address,
    pub control_socket: Option<PathBuf>,
    pub reload_resets_plugins: bool,
    pub log_level: logging::Level,
    pub log_format: logging::Format,
    pub traffic_metrics: bool,
    pub max_series: usize,
    /// Events of each kind.
    pub history: usize,
    pub console: Option<Console>,
    /// The default group comes first.
    pub groups: Vec<Group>,
    pub routes: Vec<Route>,
    pub auth: AuthSettings,
    pub pool: PoolSettings,
    pub limits: Limits,
    pub shutdown: Shutdown,
    pub plugins: Vec<crate::plugin::PluginSpec>,
}

pub struct Listen {
    pub address: Address,
    pub tls: Option<ServerTls>,
    pub trusted_proxies: Vec<IpNet>,
    pub reuse_port: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

pub struct Console {
    pub token: Option<String>,
    /// The names, besides localhost and addresses, that a request's Host header may have. In lower case.
    pub hosts: Vec<String>,
}

pub struct Group {
    pub name: String,
    pub upstreams: Vec<UpstreamUrl>,
    pub tls: ClientTls,
}

#[derive(Clone, Copy)]
pub struct Shutdown {
    pub client_close_timeout: Duration,
    pub timeout: Option<Duration>,
}

impl Config {
    pub fn load(flags: &Flags) -> anyhow::Result<Self> {
        let flags = flags.clone().or_environment()?;
        let (path, file) = match &flags.config {
            Some(path) => (Some(path.as_path()), file::File::read(path)?),
            None => implicit_file()?,
        };
        let path = path.map(std::path::absolute).transpose().context("cannot find the working directory")?;
        resolve::resolve(flags, file, path)
    }

    /// Points into the file, where a plugin has refused one of its keys.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let located = self.file.as_ref().and_then(|path| {
            let message = explain::unknown_plugin_setting(&format!("{error:#}"), &text::read(path).ok()?)?;
            Some(anyhow::anyhow!("{}: {message}", path.display()))
        });
        located.unwrap_or(error)
    }
}

/// Some other program's config.ini must not stop the proxy, so a fault in such a file is only a warning.
fn implicit_file() -> anyhow::Result<(Option<&'static Path>, file::File)> {
    let path = Path::new(IMPLICIT_FILE);
    if path.is_file() {
        match file::File::read(path) {
            Ok(file) => return Ok((Some(path), file)),
            Err(error) if text::read(path).is_ok_and(|text| ini::is_amqproxys(&text)) => return Err(error),
            Err(error) => tracing::warn!("ignoring {}", redact(&format!("{error:#}"))),
        }
    }
    Ok(Default::default())
}

impl Address {
    /// Other machines can reach it.
    pub fn is_public(&self) -> bool {
        let is_loopback = |host: &str| host.parse::<IpAddr>().is_ok_and(|it| it.to_canonical().is_loopback());
        matches!(self, Self::Tcp { host, .. } if !host.eq_ignore_ascii_case("localhost") && !is_loopback(host))
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(out, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(out, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(out),
        }
    }
}

//! The configuration file as it is written.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::Deserialize;

use super::units::{Size, Span, Timeout};
use super::upstream::UpstreamUrl;
use super::values::{Count, Host, Network, OneOrMany, Port, Switch};
use super::{explain, ini, text};
use crate::logging;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub upstream: OneOrMany<UpstreamUrl>,
    pub workers: Option<Count>,
    pub listen: OneOrMany<Listen>,
    pub http: Http,
    pub control: Control,
    pub log: Log,
    pub metrics: Metrics,
    pub events: Events,
    pub console: Console,
    pub upstream_tls: ClientTls,
    pub groups: BTreeMap<String, Group>,
    pub route: OneOrMany<Route>,
    pub auth: Auth,
    pub pool: Pool,
    pub limits: Limits,
    pub shutdown: Shutdown,
    pub plugin: OneOrMany<crate::plugin::PluginTable>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [listen] table")]
pub struct Listen {
    pub address: Option<Host>,
    pub port: Option<Port>,
    pub unix: Option<PathBuf>,
    pub tls: Option<ServerTls>,
    pub proxy_protocol: OneOrMany<Network>,
    pub reuse_port: Option<Switch>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with cert and key")]
pub struct ServerTls {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, Default, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields, expecting = "a table of TLS settings")]
pub struct ClientTls {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub server_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [http] table")]
pub struct Http {
    pub address: Option<Host>,
    pub port: Option<Port>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [control] table")]
pub struct Control {
    pub socket: Option<PathBuf>,
    pub reload_resets_plugins: Option<Switch>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [log] table")]
pub struct Log {
    pub level: Option<logging::Level>,
    pub format: Option<logging::Format>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [metrics] table")]
pub struct Metrics {
    pub traffic: Option<Switch>,
    pub max_series: Option<Count>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [events] table")]
pub struct Events {
    pub history: Option<Count>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [console] table")]
pub struct Console {
    pub enabled: Option<Switch>,
    pub token_file: Option<PathBuf>,
    pub hosts: OneOrMany<Host>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with an upstream")]
pub struct Group {
    pub upstream: OneOrMany<UpstreamUrl>,
    pub tls: Option<ClientTls>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[route]] table")]
pub struct Route {
    pub vhost: String,
    pub group: String,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [auth] table")]
pub struct Auth {
    pub recheck_after: Option<Span>,
    pub allow_remote_guest: Option<Switch>,
    pub admit_in_outage: Option<Span>,
    pub trust_name_with_token: Option<Switch>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [pool] table")]
pub struct Pool {
    pub idle_timeout: Option<Span>,
    pub max_channels: Option<Count>,
    pub share_consumers: Option<Switch>,
    pub connect_timeout: Option<Span>,
    pub heartbeat: Option<Span>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [limits] table")]
pub struct Limits {
    pub handshake_timeout: Option<Span>,
    pub heartbeat: Option<Span>,
    pub frame_size: Option<Size>,
    pub message_size: Option<Size>,
    pub table_depth: Option<Count>,
    pub channels_per_client: Option<Count>,
    pub clients: Option<Count>,
    pub links: Option<Count>,
    pub link_wait: Option<Span>,
    pub buffer_per_client: Option<Size>,
    pub buffer_total: Option<Size>,
    pub max_hold: Option<Span>,
    pub close_wait: Option<Span>,
    pub memory_wait: Option<Span>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [shutdown] table")]
pub struct Shutdown {
    pub client_close_timeout: Option<Timeout>,
    pub timeout: Option<Timeout>,
}

impl File {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let text = text::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let extension = path.extension().map(|extension| extension.to_ascii_lowercase()).unwrap_or_default();
        let parsed = if extension == "ini" || ini::has_main_section(&text) {
            ini::parse(&text)
        } else {
            let as_toml = toml::from_str(&text).map_err(|error| explain::toml_error(&error, &text));
            // amqproxy takes its file under any name, and without the [main] header.
            as_toml.or_else(|error| match ini::parse(&text) {
                as_ini if extension != "toml" && (as_ini.is_ok() || ini::has_bare_url(&text)) => as_ini,
                _ => Err(error),
            })
        };
        parsed.map_err(|error| anyhow!("{}: {error}", path.display()))
    }
}

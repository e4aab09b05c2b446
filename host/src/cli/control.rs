//! What the commands that talk to a running proxy have in common.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::table::print;
use crate::admin::control::{self, Connection, Request};
use crate::config::values::Port;
use crate::config::{DEFAULT_PORT, variable};
use crate::logging::json_text;

const TIMEOUT: Duration = Duration::from_secs(30);
/// A large plugin is compiled, or a vhost's topology declared, before the answer comes.
const WORK_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, clap::Args)]
pub struct ControlArgs {
    /// The port that the proxy listens on [default: 5673] [env: LISTEN_PORT]
    #[arg(short, long)]
    port: Option<Port>,

    /// Its control socket, if it was given one [env: AMQPLUG_CONTROL_SOCKET]
    #[arg(long, value_name = "PATH")]
    control_socket: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl ControlArgs {
    pub fn call(&self, request: Request) -> Result<Value> {
        self.start(&request).map(|(reply, _)| reply)
    }

    pub fn fetch<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        decode(self.call(request)?)
    }

    /// Prints the reply as JSON if that was asked for, and otherwise as `render` makes it.
    pub fn show<T: DeserializeOwned>(&self, request: Request, render: impl FnOnce(T) -> String) -> Result<()> {
        let reply = self.call(request)?;
        print(&if self.json { json_text(&reply) + "\n" } else { render(decode(reply)?) })
    }

    /// The first reply, and the connection for any that follow.
    pub fn start(&self, request: &Request) -> Result<(Value, Connection)> {
        let path = self.path()?;
        let mut connection = Connection::open(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                "no proxy is running at {}; give its port with -p or its socket with --control-socket, as its user",
                path.display()
            ),
            ErrorKind::PermissionDenied => {
                anyhow!("only the proxy's own user and root may open the control socket {}; try sudo", path.display())
            }
            _ => anyhow!("cannot open the control socket {}: {error}", path.display()),
        })?;
        let timeout = match request {
            Request::Plugin(_) | Request::Reload | Request::ReloadResettingPlugins => WORK_TIMEOUT,
            Request::Rebalance | Request::Cutover(_) => WORK_TIMEOUT,
            _ => TIMEOUT,
        };
        Ok((connection.call(request, timeout)?, connection))
    }

    fn path(&self) -> Result<PathBuf> {
        match (&self.control_socket, self.port) {
            (Some(path), _) => Ok(path.clone()),
            (None, Some(Port(port))) => control::default_path(port),
            (None, None) => match (variable("AMQPLUG_CONTROL_SOCKET")?, variable("LISTEN_PORT")?) {
                (Some(path), _) => Ok(path),
                (None, Some(Port(port))) => control::default_path(port),
                (None, None) => {
                    let (own, service) = (control::default_path(DEFAULT_PORT)?, PathBuf::from(control::SERVICE_PATH));
                    Ok(if service.exists() && Connection::open(&own).is_err() { service } else { own })
                }
            },
        }
    }
}

pub fn decode<T: DeserializeOwned>(reply: Value) -> Result<T> {
    serde_json::from_value(reply).context("the running proxy is of another version; try --json")
}

//! What stands between the load and the broker: a column of a table.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::process::{Process, free_ports};

/// The most clients that a workload sends through HAProxy, with room to spare.
const HAPROXY_MAXCONN: u64 = 6000;
const CONTROL_SOCKET: &str = "control";

#[derive(Clone)]
pub struct Filter {
    pub path: PathBuf,
    /// An inline TOML table.
    pub config: String,
}

#[derive(Clone, Default)]
pub struct Amqplug {
    pub binary: PathBuf,
    /// A command to put before the binary.
    pub under: Vec<String>,
    pub workers: Option<usize>,
    pub filter: Option<Filter>,
    /// Bundled plugins, each with its settings as an inline TOML table.
    pub policies: Vec<(&'static str, &'static str)>,
    pub counts_traffic: bool,
    /// Kept between starts. Without one, each start compiles its plugins.
    pub cache: Option<PathBuf>,
}

#[derive(Clone)]
pub enum Program {
    Direct,
    Haproxy,
    Amqplug(Amqplug),
    /// A binary, and arguments with `{port}`, `{http_port}` and `{upstream_port}` in them.
    Other(PathBuf, String),
}

#[derive(Clone)]
pub struct Contender {
    pub name: String,
    pub program: Program,
    /// On both sides of the proxy.
    pub tls: bool,
}

/// Runs amqplug's commands against one proxy.
pub struct Control {
    binary: PathBuf,
    socket: PathBuf,
}

impl Control {
    pub fn run(&self, arguments: &[&str]) -> Result<()> {
        let output = Command::new(&self.binary).args(arguments).arg("--control-socket").arg(&self.socket).output()?;
        ensure!(output.status.success(), "amqplug {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    }
}

pub struct Running {
    /// Where the load connects.
    pub port: u16,
    pub proxy: Option<Process>,
    pub control: Option<Control>,
    _tls_ends: Option<Process>,
    _files: TempDir,
}

impl Contender {
    pub fn new(name: &str, program: Program) -> Self {
        Self { name: name.to_owned(), program, tls: false }
    }

    pub fn start(&self, broker_port: u16) -> Result<Running> {
        let files = TempDir::new()?;
        let folder = files.path();
        let [port, http_port, plain_port, tls_broker_port] = free_ports()?;
        // The load and the broker speak no TLS, so an HAProxy that is not measured speaks it for them.
        let (entrance, upstream_port, tls_ends) = if self.tls {
            make_certificate(folder)?;
            let relays = relay("load", plain_port, false, port, true)
                + &relay("broker", tls_broker_port, true, broker_port, false);
            (plain_port, tls_broker_port, Some(Process::start(&mut haproxy(folder, "ends", &relays)?, plain_port)?))
        } else {
            (port, broker_port, None)
        };
        let mut command = match &self.program {
            Program::Direct => {
                return Ok(Running { port: broker_port, proxy: None, control: None, _tls_ends: None, _files: files });
            }
            Program::Haproxy => haproxy(folder, "proxy", &relay("proxy", port, self.tls, upstream_port, self.tls))?,
            Program::Amqplug(amqplug) => amqplug.command(folder, [port, http_port, upstream_port], self.tls)?,
            Program::Other(binary, arguments) => {
                let mut arguments = arguments.clone();
                for (name, port) in [("{port}", port), ("{http_port}", http_port), ("{upstream_port}", upstream_port)] {
                    arguments = arguments.replace(name, &port.to_string());
                }
                let mut command = Command::new(binary);
                command.args(arguments.split_whitespace());
                command
            }
        };
        let proxy = Some(Process::start(&mut command, port)?);
        let control = match &self.program {
            Program::Amqplug(it) => Some(Control { binary: it.binary.clone(), socket: folder.join(CONTROL_SOCKET) }),
            _ => None,
        };
        Ok(Running { port: entrance, proxy, control, _tls_ends: tls_ends, _files: files })
    }
}

impl Amqplug {
    fn command(&self, folder: &Path, [port, http_port, upstream_port]: [u16; 3], tls: bool) -> Result<Command> {
        let (scheme, listen_tls, upstream_tls) = match tls {
            true => ("amqps", "tls = { cert = 'cert.pem', key = 'cert.pem.key' }", "[upstream_tls]\nca = 'cert.pem'"),
            false => ("amqp", "", ""),
        };
        let filter = self.filter.as_ref().map_or_else(String::new, |Filter { path, config }| {
            format!("[[plugin]]\nname = 'filter'\npath = '{}'\nconfig = {config}", path.display())
        });
        let table = |(name, config): &(_, _)| format!("[[plugin]]\nname = '{name}'\nconfig = {config}\n");
        let policies: String = self.policies.iter().map(table).collect();
        let config = format!(
            "upstream = '{scheme}://127.0.0.1:{upstream_port}'\n\
             [listen]\naddress = '127.0.0.1'\nport = {port}\n{listen_tls}\n\
             [http]\nport = {http_port}\n\
             [metrics]\ntraffic = {}\n\
             [control]\nsocket = '{}'\n\
             {upstream_tls}\n{policies}{filter}\n",
            self.counts_traffic,
            folder.join(CONTROL_SOCKET).display()
        );
        let path = folder.join("amqplug.toml");
        fs::write(&path, config)?;
        let mut command = Command::new(self.under.first().map_or(self.binary.as_path(), Path::new));
        if let [_, arguments @ ..] = &self.under[..] {
            command.args(arguments).arg(&self.binary);
        }
        // Settings in the environment would win over the file.
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("XDG_CACHE_HOME", self.cache.as_deref().unwrap_or(folder)).arg("--config").arg(path);
        if let Some(workers) = self.workers {
            command.arg("--workers").arg(workers.to_string());
        }
        Ok(command)
    }
}

fn relay(name: &str, from: u16, from_tls: bool, to: u16, to_tls: bool) -> String {
    let serve = if from_tls { "ssl crt cert.pem" } else { "" };
    let verify = if to_tls { "ssl verify required ca-file cert.pem" } else { "" };
    format!("listen {name}\n  bind 127.0.0.1:{from} {serve}\n  server next 127.0.0.1:{to} {verify}\n")
}

fn haproxy(folder: &Path, name: &str, relays: &str) -> Result<Command> {
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let maxconn = HAPROXY_MAXCONN.min(descriptors / 3);
    let timeouts = "  timeout connect 10s\n  timeout client 10m\n  timeout server 10m";
    let path = folder.join(name).with_extension("cfg");
    fs::write(&path, format!("global\n  maxconn {maxconn}\ndefaults\n  mode tcp\n{timeouts}\n{relays}"))?;
    let mut command = Command::new("haproxy");
    command.current_dir(folder).arg("-db").arg("-f").arg(path);
    Ok(command)
}

fn make_certificate(folder: &Path) -> Result<()> {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=bench \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
        -out cert.pem -keyout cert.pem.key";
    let openssl = Command::new("openssl").current_dir(folder).args(arguments.split_whitespace()).output();
    let output = openssl.context("cannot run openssl")?;
    ensure!(output.status.success(), "openssl: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

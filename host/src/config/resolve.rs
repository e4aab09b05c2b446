//! Lays the flags over the file, fills in defaults and checks ranges.

use std::ops::RangeInclusive;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use amqplug_core::frame::MIN_FRAME_MAX;
use amqplug_core::history::History;
use amqplug_core::{AuthSettings, DEFAULT_GROUP, Limits, PoolSettings, Route};
use anyhow::{Context, Result, anyhow, bail, ensure};

use super::file::{self, ClientTls, File, ServerTls};
use super::units::{LONGEST, Size, Span};
use super::upstream::UpstreamUrl;
use super::values::Count;
use super::{Address, Config, Console, DEFAULT_PORT, Flags, Group, Listen, Shutdown, explain, text};
use crate::logging::Level;

const DEFAULT_HOST: &str = "localhost";
const DEFAULT_HTTP_PORT: u16 = 15673;
const DEFAULT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_MAX_SERIES: usize = 1000;
const SHORTEST_TOKEN: usize = 16;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const TIB: u64 = 1 << 40;

pub fn resolve(flags: Flags, mut file: File, path: Option<PathBuf>) -> Result<Config> {
    let folder = path.as_deref().and_then(Path::parent).unwrap_or(Path::new("."));
    overlay(&flags, &mut file)?;

    let listeners = file.listen.0.into_iter().map(|table| listen(table, folder, flags.reuse_port));
    let listeners = listeners.collect::<Result<Vec<_>>>()?;
    let first_host = listeners.iter().find_map(|listen| match &listen.address {
        Address::Tcp { host, .. } => Some(host.clone()),
        Address::Unix(_) => None,
    });
    let http = Address::Tcp {
        host: file.http.address.map(|host| host.0).or(first_host).unwrap_or_else(|| DEFAULT_HOST.into()),
        port: file.http.port.map_or(DEFAULT_HTTP_PORT, |port| port.0),
    };
    no_address_twice(listeners.iter().map(|listen| &listen.address).chain([&http]))?;

    let default_tls = client_tls(file.upstream_tls, folder).context("upstream_tls")?;
    ensure!(
        !file.upstream.0.is_empty(),
        "no upstream: give the broker's URL, as in `amqplug amqp://localhost`, or set AMQP_URL, or `upstream` in the \
         configuration file"
    );
    let mut groups = vec![Group { name: DEFAULT_GROUP.into(), upstreams: file.upstream.0, tls: default_tls.clone() }];
    for (name, table) in file.groups {
        ensure!(name != DEFAULT_GROUP, "groups.default: the top-level `upstream` is the default group");
        ensure!(!table.upstream.0.is_empty(), "groups.{name}: upstream is empty");
        let tls = table.tls.map(|tls| client_tls(tls, folder)).transpose();
        let tls = tls.with_context(|| format!("groups.{name}.tls"))?.unwrap_or_else(|| default_tls.clone());
        groups.push(Group { name, upstreams: table.upstream.0, tls });
    }

    let control_socket = flags.control_socket.or(file.control.socket.map(|socket| folder.join(socket)));
    let level = file.log.level.unwrap_or_default();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let auth = AuthSettings::default();
    Ok(Config {
        workers: count("workers", file.workers, 1..=1024, cores)?,
        listeners,
        http,
        control_socket: control_socket.map(socket_path).transpose()?,
        reload_resets_plugins: file.control.reload_resets_plugins.is_some_and(|switch| switch.0),
        log_level: if flags.debug { level.max(Level::DEBUG) } else { level },
        log_format: file.log.format.unwrap_or_default(),
        traffic_metrics: file.metrics.traffic.is_some_and(|switch| switch.0),
        max_series: count("metrics.max_series", file.metrics.max_series, 1..=100_000, DEFAULT_MAX_SERIES)?,
        history: count("events.history", file.events.history, 0..=100_000, History::DEFAULT_SIZE)?,
        console: console(file.console, folder, flags.console)?,
        routes: file.route.0.into_iter().map(|table| route(table, &groups)).collect::<Result<_>>()?,
        groups,
        auth: AuthSettings {
            recheck_after: file.auth.recheck_after.map_or(auth.recheck_after, |span| span.0),
            allow_remote_guest: file.auth.allow_remote_guest.map_or(auth.allow_remote_guest, |switch| switch.0),
            admit_in_outage: file.auth.admit_in_outage.map_or(auth.admit_in_outage, |span| span.0),
            trust_name_with_token: file
                .auth
                .trust_name_with_token
                .map_or(auth.trust_name_with_token, |switch| switch.0),
        },
        pool: pool(&file.pool)?,
        limits: limits(&file.limits)?,
        shutdown: Shutdown {
            // amqproxy does not wait at all when this one is negative.
            client_close_timeout: file.shutdown.client_close_timeout.and_then(|wait| wait.0).unwrap_or_default(),
            timeout: file.shutdown.timeout.map_or(Some(DEFAULT_SHUTDOWN_TIMEOUT), |wait| wait.0),
        },
        plugins: crate::plugin::resolve(&file.plugin.0, folder, &flags.plugins, flags.watch)?,
        file: path,
    })
}

fn overlay(flags: &Flags, file: &mut File) -> Result<()> {
    fn set<T: Clone>(setting: &mut Option<T>, flag: &Option<T>) {
        if flag.is_some() {
            setting.clone_from(flag);
        }
    }

    if !flags.upstream.is_empty() {
        let lists = flags.upstream.iter().map(|urls| UpstreamUrl::list(urls).map_err(|problem| anyhow!(problem)));
        file.upstream.0 = lists.collect::<Result<Vec<_>>>()?.concat();
    }
    let listeners = &mut file.listen.0;
    let wants_tcp = listeners.is_empty() || flags.listen.is_some() || flags.port.is_some();
    if wants_tcp && listeners.iter().all(|listen| listen.unix.is_some()) {
        listeners.insert(0, file::Listen::default());
    }
    if let Some(first) = listeners.iter_mut().find(|listen| listen.unix.is_none()) {
        set(&mut first.address, &flags.listen);
        set(&mut first.port, &flags.port);
    }
    set(&mut file.http.port, &flags.http_port);
    set(&mut file.workers, &flags.workers);
    set(&mut file.log.level, &flags.log_level);
    set(&mut file.log.format, &flags.log_format);
    set(&mut file.pool.idle_timeout, &flags.idle_connection_timeout);
    set(&mut file.pool.max_channels, &flags.max_upstream_channels);
    set(&mut file.shutdown.client_close_timeout, &flags.term_client_close_timeout);
    set(&mut file.shutdown.timeout, &flags.term_timeout);
    Ok(())
}

fn listen(table: file::Listen, folder: &Path, reuse_port: bool) -> Result<Listen> {
    let address = match table.unix {
        Some(path) => {
            ensure!(table.address.is_none() && table.port.is_none(), "listen: give `unix`, or `address` and `port`");
            ensure!(table.proxy_protocol.0.is_empty(), "listen: proxy_protocol needs a TCP listener");
            Address::Unix(socket_path(folder.join(path))?)
        }
        None => Address::Tcp {
            host: table.address.map_or_else(|| DEFAULT_HOST.into(), |host| host.0),
            port: table.port.map_or(DEFAULT_PORT, |port| port.0),
        },
    };
    Ok(Listen {
        address,
        tls: table.tls.map(|tls| ServerTls {
            cert: folder.join(tls.cert),
            key: folder.join(tls.key),
            client_ca: tls.client_ca.map(|path| folder.join(path)),
        }),
        trusted_proxies: table.proxy_protocol.0.iter().map(|network| network.0).collect(),
        reuse_port: reuse_port || table.reuse_port.is_some_and(|switch| switch.0),
    })
}

fn console(table: file::Console, folder: &Path, by_flag: bool) -> Result<Option<Console>> {
    if !by_flag && !table.enabled.is_some_and(|switch| switch.0) {
        return Ok(None);
    }
    let read = |path: PathBuf| {
        ensure!(!path.as_os_str().is_empty(), "console.token_file is empty; name a file, or remove the key");
        let about = || format!("console.token_file {}", path.display());
        let token = text::read(&folder.join(&path)).with_context(about)?.trim().to_owned();
        let is_usable = token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_usable, "{} must hold one word of at least {SHORTEST_TOKEN} ASCII characters", about());
        Ok(token)
    };
    let hosts = table.hosts.0.into_iter().map(|host| host.0.trim_end_matches('.').to_lowercase()).collect();
    Ok(Some(Console { token: table.token_file.map(read).transpose()?, hosts }))
}

fn socket_path(path: PathBuf) -> Result<PathBuf> {
    SocketAddr::from_pathname(&path).with_context(|| format!("{} cannot name a Unix socket", path.display()))?;
    Ok(path)
}

fn no_address_twice<'a>(addresses: impl Iterator<Item = &'a Address>) -> Result<()> {
    let mut seen = Vec::new();
    for address in addresses.filter(|address| !matches!(address, Address::Tcp { port: 0, .. })) {
        ensure!(!seen.contains(&address), "{address} is given twice; each listener and HTTP need a port of their own");
        seen.push(address);
    }
    Ok(())
}

fn client_tls(tls: ClientTls, folder: &Path) -> Result<ClientTls> {
    ensure!(tls.cert.is_some() == tls.key.is_some(), "cert and key go together");
    let locate = |path: Option<PathBuf>| path.map(|path| folder.join(path));
    Ok(ClientTls { ca: locate(tls.ca), cert: locate(tls.cert), key: locate(tls.key), server_name: tls.server_name })
}

fn route(table: file::Route, groups: &[Group]) -> Result<Route> {
    let names: Vec<_> = groups.iter().map(|group| &*group.name).collect();
    if !names.contains(&&*table.group) {
        bail!("route for {:?}: {}", table.vhost, explain::unknown("group", &table.group, &names));
    }
    Ok(Route { vhost: table.vhost, group: table.group })
}

fn pool(table: &file::Pool) -> Result<PoolSettings> {
    let default = PoolSettings::default();
    // 0 means no limit, in AMQP and in amqproxy.
    let max_channels = table.max_channels.filter(|count| count.0 > 0);
    Ok(PoolSettings {
        idle_timeout: table.idle_timeout.map_or(default.idle_timeout, |span| span.0),
        max_channels: count(
            "pool.max_channels (--max-upstream-channels)",
            max_channels,
            1..=65535,
            default.max_channels,
        )?,
        share_consumers: table.share_consumers.map_or(default.share_consumers, |switch| switch.0),
        connect_timeout: wait("pool.connect_timeout", table.connect_timeout, default.connect_timeout)?,
        heartbeat: heartbeat("pool.heartbeat", table.heartbeat, default.heartbeat)?,
    })
}

fn limits(table: &file::Limits) -> Result<Limits> {
    let mut default = Limits::default();
    if table.buffer_total.is_none() {
        default.buffer_total = super::memory::default_buffer_total(default.buffer_total);
    }
    let frame_sizes = u64::from(MIN_FRAME_MAX)..=128 * MIB;
    let (channels, per_client) = (table.channels_per_client, table.buffer_per_client);
    Ok(Limits {
        handshake_timeout: wait("limits.handshake_timeout", table.handshake_timeout, default.handshake_timeout)?,
        heartbeat: heartbeat("limits.heartbeat", table.heartbeat, default.heartbeat)?,
        frame_size: size("limits.frame_size", table.frame_size, frame_sizes, default.frame_size)?,
        message_size: size("limits.message_size", table.message_size, 1..=2048 * MIB, default.message_size)?,
        table_depth: count("limits.table_depth", table.table_depth, 2..=1000, default.table_depth)?,
        channels_per_client: count("limits.channels_per_client", channels, 1..=65535, default.channels_per_client)?,
        clients: count("limits.clients", table.clients, 1..=100_000_000, default.clients)?,
        links: count("limits.links", table.links, 1..=100_000_000, default.links)?,
        link_wait: wait("limits.link_wait", table.link_wait, default.link_wait)?,
        buffer_per_client: size("limits.buffer_per_client", per_client, 4 * KIB..=TIB, default.buffer_per_client)?,
        buffer_total: size("limits.buffer_total", table.buffer_total, 64 * KIB..=TIB, default.buffer_total)?,
        max_hold: wait("limits.max_hold", table.max_hold, default.max_hold)?,
        close_wait: wait("limits.close_wait", table.close_wait, default.close_wait)?,
        memory_wait: wait("limits.memory_wait", table.memory_wait, default.memory_wait)?,
        ..default
    })
}

fn count<T: TryFrom<u64>>(key: &str, given: Option<Count>, range: RangeInclusive<u64>, default: T) -> Result<T> {
    let Some(Count(number)) = given else { return Ok(default) };
    let fitting = T::try_from(number).ok().filter(|_| range.contains(&number));
    fitting.with_context(|| format!("{key} must be from {} to {}, not {number}", range.start(), range.end()))
}

fn size<T: TryFrom<u64>>(key: &str, given: Option<Size>, range: RangeInclusive<u64>, default: T) -> Result<T> {
    count(&format!("{key}, in bytes,"), given.map(|size| Count(size.0)), range, default)
}

fn wait(key: &str, given: Option<Span>, default: Duration) -> Result<Duration> {
    let wait = given.map_or(default, |span| span.0);
    ensure!((Duration::from_millis(1)..=LONGEST).contains(&wait), "{key} must be at least 1ms");
    Ok(wait)
}

fn heartbeat(key: &str, given: Option<Span>, default: u16) -> Result<u16> {
    ensure!(given.is_none_or(|span| span.0.subsec_nanos() == 0), "{key} must be a whole number of seconds");
    count(&format!("{key}, in seconds,"), given.map(|span| Count(span.0.as_secs())), 0..=65535, default)
}

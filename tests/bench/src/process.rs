//! A child process, and what Linux says that it has used.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// Long enough to compile a Python plugin on a busy machine.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let mut held = Vec::new();
    let mut ports = [0; N];
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}

pub struct Process {
    child: Child,
    log: NamedTempFile,
    pub started: Instant,
}

impl Process {
    /// Returns once the process listens on `port`.
    pub fn start(command: &mut Command, port: u16) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let output = File::options().append(true).open(&log)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let started = Instant::now();
        let child = command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let mut process = Self { child, log, started };
        while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
            let starting = process.child.try_wait()?.is_none() && started.elapsed() < START_TIMEOUT;
            ensure!(starting, "{:?} did not start:\n{}", command.get_program(), process.last_words());
            sleep(Duration::from_millis(1));
        }
        Ok(process)
    }

    pub fn last_words(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }

    /// User and system time of its living threads. `stat` would count in hundredths of a second.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let mut nanoseconds = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            if let Ok(counts) = fs::read_to_string(thread?.path().join("schedstat")) {
                nanoseconds += counts.split(' ').next().unwrap_or_default().parse::<u64>()?;
            }
        }
        ensure!(nanoseconds > 0, "this kernel has no /proc/PID/schedstat");
        Ok(nanoseconds as f64 / 1e9)
    }

    pub fn resident_kib(&self) -> Result<f64> {
        let memory = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.child.id()))?;
        let resident = memory.lines().find_map(|line| line.strip_prefix("Rss:")).context("no Rss in smaps_rollup")?;
        Ok(resident.trim_end_matches("kB").trim().parse()?)
    }
}

impl Drop for Process {
    /// Asks first, so that a profiler around the process can write its results.
    fn drop(&mut self) {
        let asked = Instant::now();
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        }
        while matches!(self.child.try_wait(), Ok(None)) && asked.elapsed() < STOP_TIMEOUT {
            sleep(Duration::from_millis(5));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

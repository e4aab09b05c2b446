//! The `log` import, and the host's own lines about a plugin.
//!
//! The log limits the rate of each place in the code for each plugin. A guest's lines and the
//! host's therefore come from different places, so that a flood cannot hide a fault.

use std::sync::Mutex;
use std::time::Instant;

use tracing::{debug, error, info, warn};

use super::Host;
use crate::plugin::bindings::log::{self, Level};
use crate::plugin::shared::lock;

pub const MAX_LINE_LEN: usize = 2048;
const MAX_CAPTURED_LINES: usize = 1000;

pub enum Log {
    /// The proxy's log, under this plugin's name.
    Live(String),
    /// The guest's own lines, kept for a command to show.
    Captured(Mutex<Vec<String>>),
}

impl Log {
    pub fn take_captured(&self) -> Vec<String> {
        match self {
            Self::Live(_) => Vec::new(),
            Self::Captured(lines) => std::mem::take(&mut *lock(lines)),
        }
    }

    pub fn guest(&self, level: Level, text: &str) {
        let text = || clip(text.trim_end_matches('\n'));
        match (self, level) {
            (Self::Live(plugin), Level::Debug) => debug!(plugin, "{}", text()),
            (Self::Live(plugin), Level::Info) => info!(plugin, "{}", text()),
            (Self::Live(plugin), Level::Warn) => warn!(plugin, "{}", text()),
            (Self::Live(plugin), Level::Error) => error!(plugin, "{}", text()),
            (Self::Captured(lines), _) => {
                let mut lines = lock(lines);
                if lines.len() < MAX_CAPTURED_LINES {
                    lines.push(text());
                }
            }
        }
    }

    /// The host's warning about something that the guest did.
    pub fn notice(&self, text: &str) {
        match self {
            Self::Live(plugin) => warn!(plugin, "{text}"),
            Self::Captured(_) => self.guest(Level::Warn, text),
        }
    }

    pub fn fault(&self, text: &str) {
        if let Self::Live(plugin) = self {
            error!(plugin, "{}", clip(text));
        }
    }

    pub fn shadow(&self, what: impl FnOnce() -> String) {
        if let Self::Live(plugin) = self {
            info!(plugin, "shadow mode, not applied: {}", clip(what().trim_end()));
        }
    }
}

pub fn clip(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_LINE_LEN)];
    if kept.len() < text.len() { format!("{kept}...") } else { kept.into() }
}

impl log::Host for Host {
    fn write(&mut self, level: Level, text: String) {
        self.version.shared.log.guest(level, &text);
        if level == Level::Error {
            self.last_error = Some((Instant::now(), clip(&text)));
        }
    }
}

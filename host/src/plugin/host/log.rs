//! The `log` import, and the host's own lines about a plugin.
//!
//! The log limits the rate of each place in the code for each plugin. A guest's lines and the
//! host's therefore come from different places, so that a flood cannot hide a fault.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use amqplug_core::history::{Event, Kind};
use tracing::{debug, error, info, warn};

use super::Host;
use crate::logging::history;
use crate::plugin::bindings::log::{self, Level};
use crate::plugin::fault::Fault;
use crate::plugin::secrets::Mask;
use crate::plugin::shared::lock;

pub const MAX_LINE_LEN: usize = 2048;
const MAX_CAPTURED_LINES: usize = 1000;

pub enum Sink {
    /// The proxy's log, under this plugin's name.
    Live(String),
    /// The guest's own lines, kept for a command to show.
    Captured(Mutex<Vec<String>>),
}

impl Sink {
    pub fn take_captured(&self) -> Vec<String> {
        match self {
            Self::Live(_) => Vec::new(),
            Self::Captured(lines) => std::mem::take(&mut *lock(lines)),
        }
    }
}

/// One version's way to its plugin's sink. No secret of that version passes.
pub struct Log {
    sink: Arc<Sink>,
    mask: Mask,
}

impl Log {
    pub fn new(sink: Arc<Sink>, mask: Mask) -> Self {
        Self { sink, mask }
    }

    /// Text from the guest, as it may be shown.
    pub fn clean(&self, text: &str) -> String {
        clip(&self.mask.hide(text))
    }

    pub fn guest(&self, level: Level, text: &str) {
        let text = || self.clean(text.trim_end_matches('\n'));
        match (&*self.sink, level) {
            (Sink::Live(plugin), Level::Debug) => debug!(plugin, "{}", text()),
            (Sink::Live(plugin), Level::Info) => info!(plugin, "{}", text()),
            (Sink::Live(plugin), Level::Warn) => warn!(plugin, "{}", text()),
            (Sink::Live(plugin), Level::Error) => error!(plugin, "{}", text()),
            (Sink::Captured(lines), _) => {
                let mut lines = lock(lines);
                if lines.len() < MAX_CAPTURED_LINES {
                    lines.push(text());
                }
            }
        }
    }

    /// The host's warning about something that the guest did.
    pub fn notice(&self, text: &str) {
        match &*self.sink {
            Sink::Live(plugin) => warn!(plugin, "{}", self.clean(text)),
            Sink::Captured(_) => self.guest(Level::Warn, text),
        }
    }

    pub fn fault(&self, fault: &Fault, during: &str) {
        if let Sink::Live(plugin) = &*self.sink {
            let backtrace = (!fault.backtrace.is_empty()).then(|| fault.backtrace.join(" <- "));
            let text = self.clean(&format!("fault ({}) in {during}: {fault}", fault.cause.name())).to_string();
            error!(plugin, backtrace, "{text}");
            history::record(Event::new(Kind::Plugin, &text).of_plugin(plugin));
        }
    }

    pub fn set_aside(&self, event: &str) {
        if let Sink::Live(plugin) = &*self.sink {
            error!(plugin, "it keeps failing, so on_error decides the {}", self.clean(event));
        }
    }

    pub fn shadow(&self, what: impl FnOnce() -> String) {
        if let Sink::Live(plugin) = &*self.sink {
            info!(plugin, "shadow mode, not applied: {}", self.clean(what().trim_end()));
        }
    }
}

fn clip(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MAX_LINE_LEN)];
    if kept.len() < text.len() { format!("{kept}...") } else { kept.into() }
}

impl Host {
    /// For the text of a fault that may follow.
    pub fn note_error(&mut self, text: &str) {
        self.last_error = Some((Instant::now(), self.version.log.clean(text)));
    }
}

impl log::Host for Host {
    fn write(&mut self, level: Level, text: String) {
        self.version.log.guest(level, &text);
        if level == Level::Error {
            self.note_error(&text);
        }
    }
}

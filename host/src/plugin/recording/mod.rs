//! Recordings: the events that a proxy offered to its plugins, to be played to one later.

mod format;
mod player;
mod reader;
mod recorder;

pub use format::{Event, Header, Line};
pub use player::Player;
pub use reader::Reader;
pub use recorder::{Feed, Recorded, Recorder};

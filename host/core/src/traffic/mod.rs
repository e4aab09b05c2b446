//! Traffic by login, exchange and queue. Each worker counts by itself, and a `Table` adds that up.

mod counts;
mod meter;
mod table;

pub use counts::{BUCKETS, Totals};
pub(crate) use counts::{Count, Counts};
pub(crate) use meter::Meter;
pub use table::{Key, Kind, Row, Table};

//! Features that a node can be set to refuse, by closing the connection. Each node has its own
//! setting, so that one accepted a declare says nothing of the next.

use crate::frame::{Method, Table, flag};

/// The first release that can refuse any.
const FIRST_VERSION: (u32, u32) = (3, 13);

/// From the properties of connection.start. A broker that gives no version may.
pub fn may_be_refused_by(properties: Table) -> bool {
    let version = || {
        let mut parts = str::from_utf8(properties.text("version")?).ok()?.split('.').map(str::parse::<u32>);
        Some((parts.next()?.ok()?, parts.next()?.ok()?))
    };
    version().is_none_or(|version| version >= FIRST_VERSION)
}

pub fn are_used_by(method: Method) -> bool {
    let Method::QueueDeclare { flags, arguments, .. } = method else { return false };
    flags & (flag::DURABLE | flag::QUEUE_EXCLUSIVE) == 0 || arguments.get("x-queue-master-locator").is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{TableBuilder, Value};

    #[test]
    fn versions_are_compared_as_numbers() {
        for (version, may) in
            [("3.9.29", false), ("3.12.14", false), ("3.13.0", true), ("4.0.0-rc.1", true), ("x", true)]
        {
            let properties = TableBuilder::default().with("version", Value::Text(version.as_bytes()));
            assert_eq!(may_be_refused_by(properties.table()), may, "{version}");
        }
    }
}

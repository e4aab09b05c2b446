//! A broker's release, and where releases differ.

use crate::frame::Table;

/// Major and minor. A broker that gives none gets the safe answer to each question.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version(Option<(u16, u16)>);

impl Version {
    /// From the properties of connection.start.
    pub fn of(properties: Table) -> Self {
        let parse = || {
            let mut parts = str::from_utf8(properties.text("version")?).ok()?.split('.').map(str::parse);
            Some((parts.next()?.ok()?, parts.next()?.ok()?))
        };
        Self(parse())
    }

    pub fn may_refuse_deprecated(self) -> bool {
        self.0.is_none_or(|version| version >= (3, 13))
    }

    /// A channel keeps what a quorum queue has not taken for as long as that pauses, and drops it at its close.
    pub fn may_drop_publishes_at_close(self) -> bool {
        self.0.is_none_or(|version| version < (4, 0))
    }

    /// A consumer timeout is a basic.cancel, for a client that understands that. Others have their channel closed.
    pub fn cancels_at_timeout(self) -> bool {
        self.0.is_some_and(|version| version >= (4, 3))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{TableBuilder, Value};

    #[test]
    fn versions_are_compared_as_numbers() {
        for (text, expected) in [
            ("3.9.29", [false, true, false]),
            ("3.13.0", [true, true, false]),
            ("4.0.0-rc.1", [true, false, false]),
            ("4.10.1", [true, false, true]),
            ("x", [true, true, false]),
        ] {
            let it = Version::of(TableBuilder::default().with("version", Value::Text(text.as_bytes())).table());
            assert_eq!(
                [it.may_refuse_deprecated(), it.may_drop_publishes_at_close(), it.cancels_at_timeout()],
                expected,
                "{text}"
            );
        }
    }
}

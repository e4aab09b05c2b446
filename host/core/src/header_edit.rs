//! A small change to a message's headers, checked once and then spliced into any number of messages.

use crate::frame::{Entry, Properties, Table, TableBuilder};
use crate::rabbitmq::hazards;

/// It cannot make a valid message invalid, or one that needs a private link.
#[derive(Debug)]
pub struct HeaderEdit {
    set: TableBuilder,
    remove: Vec<String>,
}

impl HeaderEdit {
    /// Each header of a message is compared with each of these names.
    pub const MOST_NAMES: usize = 16;
    /// What it may add to a content header, with the length of a new table.
    pub(crate) const MOST_GROWTH: usize = 1024;

    /// `set` has each name once. None if the change needs the checks that a `Rewrite` gets.
    pub fn new(set: TableBuilder, remove: Vec<String>) -> Option<Self> {
        let is_simple = set.table().0.len() + size_of::<u32>() <= Self::MOST_GROWTH
            && set.table().check(1).is_ok()
            && set.table().entries().count() + remove.len() <= Self::MOST_NAMES
            && set.table().entries().all(hazards::is_harmless_header)
            && remove.iter().all(|name| name.len() <= u8::MAX.into());
        is_simple.then_some(Self { set, remove })
    }

    /// Appends `properties`, which have been checked, with the change.
    #[inline]
    pub fn apply(&self, properties: &[u8], out: &mut Vec<u8>) {
        let (start, set) = (out.len(), self.set.table());
        let Some((before, headers, after)) =
            Properties::around_headers(properties).filter(|(_, headers, _)| headers.is_some() || !set.0.is_empty())
        else {
            return out.extend_from_slice(properties);
        };
        out.extend_from_slice(before);
        out[start] |= Properties::HEADERS_FLAG.to_be_bytes()[0];
        out.extend_from_slice(&[0; size_of::<u32>()]);
        let (table_at, old) = (out.len(), headers.unwrap_or_default());
        if old.entries().any(|entry| self.touches(entry.name)) {
            self.replace_in(old, out);
        } else {
            out.extend_from_slice(old.0);
            out.extend_from_slice(set.0);
        }
        let len = (out.len() - table_at) as u32;
        out[table_at - size_of::<u32>()..table_at].copy_from_slice(&len.to_be_bytes());
        out.extend_from_slice(after);
    }

    fn touches(&self, name: &[u8]) -> bool {
        self.set.table().entries().any(|it| it.name == name) || self.remove.iter().any(|it| it.as_bytes() == name)
    }

    /// A header that is set to the value that it has keeps its bytes, and so its exact type.
    fn replace_in(&self, old: Table, out: &mut Vec<u8>) {
        let same = |new: &Entry| old.entries().find(|it| it.name == new.name).filter(|it| it.value == new.value);
        let set = self.set.table().entries().map(|new| same(&new).unwrap_or(new));
        for Entry { name, encoded, .. } in old.entries().filter(|entry| !self.touches(entry.name)).chain(set) {
            out.push(name.len() as u8);
            out.extend_from_slice(name);
            out.extend_from_slice(encoded);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::Value;

    fn edited(headers: Option<&[u8]>, set: TableBuilder, remove: &[&str]) -> Option<Vec<u8>> {
        let others = Properties { content_type: Some(b"text/plain"), app_id: Some(b"app"), ..Properties::default() };
        let (mut out, remove) = (b"earlier".to_vec(), Vec::from_iter(remove.iter().map(|name| name.to_string())));
        let edit = HeaderEdit::new(set, remove).unwrap();
        edit.apply(&Properties { headers: headers.map(Table), ..others }.to_vec(), &mut out);
        let after = Properties::parse(out.strip_prefix(b"earlier").unwrap()).unwrap();
        assert_eq!(Properties { headers: None, ..after }, others);
        after.headers.map(|table| table.0.to_vec())
    }

    fn one(name: &str, value: Value) -> TableBuilder {
        TableBuilder::default().with(name, value)
    }

    #[test]
    fn headers_are_added_replaced_and_removed_and_the_rest_keep_their_bytes() {
        const OLD: &[u8] = b"\x01ns\x00\x07\x01\xfft\x01\x01nb\x02";
        let old = Some(OLD);
        assert_eq!(edited(None, one("a", Value::Void), &[]).unwrap(), b"\x01aV");
        assert_eq!(edited(old, one("a", Value::Void), &[]).unwrap(), [OLD, b"\x01aV"].concat());
        assert_eq!(edited(old, one("n", Value::Void), &["n"]).unwrap(), b"\x01\xfft\x01\x01nV");
        assert_eq!(edited(old, one("n", Value::Int(7)), &[]).unwrap(), b"\x01\xfft\x01\x01ns\x00\x07");
        assert_eq!(edited(old, TableBuilder::default(), &["n"]).unwrap(), b"\x01\xfft\x01");
        assert_eq!(edited(None, TableBuilder::default(), &["n"]), None);
    }

    #[test]
    fn what_could_trouble_a_broker_is_not_a_simple_edit() {
        for set in [
            one("CC", Value::Text(b"key")),
            one("x-stream-filter-value", Value::Int(1)),
            one("x-amqp-1.0-properties", Value::Void),
            one("price", Value::Decimal(2, 100)),
            one("nested", Value::Table(Table::default())),
            one("ratio", Value::Float(f64::NAN)),
            one("long", Value::Text(&[b'x'; HeaderEdit::MOST_GROWTH])),
        ] {
            assert!(HeaderEdit::new(set, Vec::new()).is_none());
        }
        assert!(HeaderEdit::new(one("a", Value::Void), vec!["b".into(); HeaderEdit::MOST_NAMES]).is_none());
    }
}

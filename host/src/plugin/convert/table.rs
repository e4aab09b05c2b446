//! Field tables. Entries that a guest leaves alone keep their bytes, and so their exact types.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet, VecDeque};

use amqplug_core::HeaderEdit;
use amqplug_core::frame::{Table, TableBuilder, Value};

use super::{owned, short, text};
use crate::plugin::bindings::types::{self, Field};
use crate::plugin::fault::Fault;

/// The levels of nesting that a guest may write.
const MAX_DEPTH: u32 = 64;
/// A table must fit in one frame, and this is RabbitMQ's frame_max.
pub const MAX_FRAME: usize = 128 << 10;
pub const USUAL_EDIT: usize = 128;

pub fn fields(table: Table) -> Vec<Field> {
    table.entries().map(|entry| Field { name: owned(entry.name), value: show(entry.value, entry.encoded) }).collect()
}

/// That of the first of `fields` with this name.
pub fn field_value(table: Table, name: &str) -> Option<types::Value> {
    table.entries().find(|entry| text(entry.name) == name).map(|entry| show(entry.value, entry.encoded))
}

fn show(value: Value, encoded: &[u8]) -> types::Value {
    match value {
        Value::Void => types::Value::Void,
        Value::Bool(flag) => types::Value::Boolean(flag),
        Value::Int(number) => types::Value::Integer(number),
        Value::Float(number) => types::Value::Real(number),
        Value::Timestamp(seconds) => types::Value::Timestamp(seconds),
        Value::Text(bytes) => match str::from_utf8(bytes) {
            Ok(text) => types::Value::Text(text.into()),
            Err(_) => types::Value::Bytes(bytes.into()),
        },
        Value::Bytes(bytes) => types::Value::Bytes(bytes.into()),
        Value::Decimal(..) | Value::Table(_) | Value::Array(_) => types::Value::Raw(encoded.into()),
    }
}

fn write(table: &mut TableBuilder, field: &Field) -> Result<(), Fault> {
    let name = short("the name of a field", &field.name)?;
    let invalid = |reason| Fault::invalid(format_args!("the field {name:?}: {reason}"));
    let value = match &field.value {
        types::Value::Void => Value::Void,
        types::Value::Boolean(flag) => Value::Bool(*flag),
        types::Value::Integer(number) => Value::Int(*number),
        types::Value::Real(number) => Value::Float(*number),
        types::Value::Text(text) => Value::Text(text.as_bytes()),
        types::Value::Bytes(bytes) => Value::Bytes(bytes),
        types::Value::Timestamp(seconds) => Value::Timestamp(*seconds),
        types::Value::Raw(encoded) => Value::parse(encoded).map_err(invalid)?,
    };
    let start = table.table().0.len();
    match &field.value {
        types::Value::Raw(encoded) => table.push_encoded(name.as_bytes(), encoded),
        _ => *table = std::mem::take(table).with(name, value),
    }
    Table(&table.table().0[start..]).check(MAX_DEPTH).map_err(invalid)
}

/// Adds `fields` to `table`, copying those that are in `original` with the same value.
fn extend<'f>(table: &mut TableBuilder, original: Table, fields: impl Iterator<Item = &'f Field>) -> Result<(), Fault> {
    let mut known = HashMap::<Cow<str>, VecDeque<_>>::new();
    for entry in original.entries() {
        known.entry(text(entry.name)).or_default().push_back(entry);
    }
    for field in fields {
        match known.get_mut(field.name.as_str()).and_then(VecDeque::pop_front) {
            Some(entry) if show(entry.value, entry.encoded) == field.value => {
                table.push_encoded(entry.name, entry.encoded);
            }
            _ => write(table, field)?,
        }
        if table.table().0.len() > MAX_FRAME.max(original.0.len()) {
            return Err(Fault::invalid("a table is too large for one frame"));
        }
    }
    Ok(())
}

/// A table of exactly `fields`.
pub fn replace(original: Table, fields: &[Field]) -> Result<TableBuilder, Fault> {
    let mut table = TableBuilder::default();
    extend(&mut table, original, fields.iter()).map(|()| table)
}

pub fn new_table(fields: &[Field]) -> Result<TableBuilder, Fault> {
    replace(Table::default(), fields)
}

/// `original` without the names in `remove`, and with the last of each name in `set`.
pub fn edit(original: Table, set: &[Field], remove: &[String]) -> Result<TableBuilder, Fault> {
    let mut touched = HashSet::new();
    let last_of_each: Vec<_> = set.iter().rev().filter(|field| touched.insert(field.name.as_str())).collect();
    touched.extend(remove.iter().map(String::as_str));
    let mut table = TableBuilder::filtered(original, |name| !touched.contains(&*text(name)));
    extend(&mut table, original, last_of_each.into_iter().rev()).map(|()| table)
}

/// None unless it is a small change that gives the same bytes as `edit`.
pub fn header_edit(set: &[Field], remove: Vec<String>) -> Option<HeaderEdit> {
    // These can stand for bytes that are not UTF-8, and a raw value can be one of the others.
    let is_exact = |name: &String| !name.contains('\u{fffd}');
    let is_plain = |(at, field): (usize, &Field)| {
        is_exact(&field.name)
            && !matches!(field.value, types::Value::Bytes(_) | types::Value::Raw(_))
            && set[..at].iter().all(|earlier| earlier.name != field.name)
    };
    if set.len() > HeaderEdit::MOST_NAMES || !set.iter().enumerate().all(is_plain) || !remove.iter().all(is_exact) {
        return None;
    }
    let mut table = TableBuilder::with_capacity(USUAL_EDIT);
    set.iter().try_for_each(|field| write(&mut table, field)).ok()?;
    HeaderEdit::new(table, remove)
}

#[cfg(test)]
mod tests {
    use amqplug_core::frame::Properties;

    use super::*;

    /// A 16-bit integer, a name that is not UTF-8, a long string that is not, and a repeated name.
    const ODD: Table = Table(b"\x01ns\x00\x07\x01\xfft\x01\x01sS\x00\x00\x00\x01\xff\x01nb\x02");

    fn field(name: &str, value: types::Value) -> Field {
        Field { name: name.into(), value }
    }

    #[test]
    fn what_a_guest_returns_unchanged_keeps_its_bytes() {
        assert_eq!(replace(ODD, &fields(ODD)).unwrap().table(), ODD);
    }

    #[test]
    fn an_edit_replaces_every_entry_of_a_name() {
        let set = [field("n", types::Value::Boolean(true)), field("n", types::Value::Void)];
        assert_eq!(edit(ODD, &set, &["s".into()]).unwrap().table(), Table(b"\x01\xfft\x01\x01nV"));
    }

    #[test]
    fn a_simple_edit_gives_the_same_bytes() {
        use types::Value::{Bytes, Integer, Raw, Text};
        let values = [Integer(7), Integer(2), Text("\u{fffd}".into()), Bytes(vec![0xff]), Raw(b"b\x07".into())];
        let names = ["n", "s", "new", "\u{fffd}"];
        let fields = names.iter().flat_map(|name| values.iter().map(|value| field(name, value.clone())));
        let (fields, mut simple) = (Vec::from_iter(fields), 0);
        let with = |table| Properties { headers: Some(table), priority: Some(1), ..Properties::default() }.to_vec();
        for set in fields.iter().flat_map(|first| fields.iter().map(|second| [first.clone(), second.clone()])) {
            for remove in names.map(|name| vec![name.to_owned()]) {
                let (Some(quick), mut spliced) = (header_edit(&set, remove.clone()), Vec::new()) else { continue };
                quick.apply(&with(ODD), &mut spliced);
                assert_eq!(
                    Properties::parse(&spliced).unwrap().headers,
                    Some(edit(ODD, &set, &remove).unwrap().table())
                );
                simple += 1;
            }
        }
        assert_eq!(simple, 162);
    }

    #[test]
    fn values_that_the_broker_would_refuse_are_faults() {
        for value in [
            types::Value::Real(f64::NAN),
            types::Value::Raw(vec![]),
            types::Value::Raw(b"V\x01xV".into()),
            types::Value::Raw(b"F\x00\x00\x00\x03\x01x?".into()),
            types::Value::Bytes(vec![0; MAX_FRAME]),
        ] {
            assert!(replace(Table::default(), &[field("f", value)]).is_err());
        }
        assert!(replace(Table::default(), &[field(&"n".repeat(256), types::Value::Void)]).is_err());
    }
}

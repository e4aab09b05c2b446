//! The `headers` import.

use amqplug_core::frame::{Properties, Table};

use super::Host;
use crate::plugin::bindings::{headers, types};
use crate::plugin::convert::field_value;

/// The header tables of the running call's messages. They are copied, since a store cannot borrow.
#[derive(Default)]
pub struct HeaderTables {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl HeaderTables {
    fn push(&mut self, properties: &[u8]) {
        let headers = Properties::parse(properties).ok().and_then(|properties| properties.headers);
        self.bytes.extend_from_slice(headers.unwrap_or_default().0);
        self.ends.push(self.bytes.len());
    }

    fn get(&self, index: usize) -> Option<Table<'_>> {
        let end = *self.ends.get(index)?;
        Some(Table(&self.bytes[self.ends[..index].last().copied().unwrap_or(0)..end]))
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }
}

impl Host {
    /// Takes the properties of each message of the next call.
    #[inline]
    pub fn offer_headers<'a>(&mut self, messages: impl IntoIterator<Item = &'a [u8]>) {
        if let Some(tables) = &mut self.headers {
            tables.clear();
            messages.into_iter().for_each(|properties| tables.push(properties));
        }
    }

    #[inline]
    pub fn withdraw_headers(&mut self) {
        self.offer_headers([]);
    }
}

impl headers::Host for Host {
    fn get(&mut self, name: String) -> Option<types::Value> {
        field_value(self.headers.as_ref()?.get(self.batch.count())?, &name)
    }
}

#[cfg(test)]
mod tests {
    use amqplug_core::frame::{TableBuilder, Value};

    use super::*;

    #[test]
    fn each_message_has_its_own_table_until_they_are_cleared() {
        let mut tables = HeaderTables::default();
        for number in [Some(1), None, Some(3)] {
            let headers = number.map(|number| TableBuilder::default().with("n", Value::Int(number)));
            let headers = headers.as_ref().map(TableBuilder::table);
            tables.push(&Properties { content_type: Some(b"a/b"), headers, ..Properties::default() }.to_vec());
        }
        let found = [0, 1, 2, 3].map(|index| field_value(tables.get(index)?, "n"));
        assert_eq!(found, [Some(types::Value::Integer(1)), None, Some(types::Value::Integer(3)), None]);
        tables.clear();
        assert!(tables.get(0).is_none());
    }
}

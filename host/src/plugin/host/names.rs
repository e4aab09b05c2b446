//! The `names` and `passwords` imports.

use amqplug_core::names::{Kind, NameMap, Names, Rule};
use wasmtime::Result;

use super::Host;
use crate::plugin::bindings::{names, passwords};
use crate::plugin::convert::short;
use crate::plugin::fault::Fault;

const MOST_RULES: usize = 256;
/// It can be a token.
const LONGEST_PASSWORD: usize = 64 << 10;

impl Host {
    fn names(&mut self) -> Result<&mut Names> {
        Ok(self.requests(&[], 0)?.names.get_or_insert_default())
    }
}

impl names::Host for Host {
    fn map_names(&mut self, rules: Vec<names::Rule>) -> Result<()> {
        let maps = &mut self.names()?.maps;
        let NameMap(mut all) = maps.pop().unwrap_or_default();
        if all.len() + rules.len() > MOST_RULES {
            return Err(Fault::invalid(format_args!("more than {MOST_RULES} rules for names")).into());
        }
        for names::Rule { kind, client, broker } in rules {
            let kind = match kind {
                names::Kind::Queue => Kind::Queue,
                names::Kind::Exchange => Kind::Exchange,
                names::Kind::RoutingKey => Kind::RoutingKey,
            };
            all.push(
                Rule::new(kind, &client, &broker)
                    .map_err(|why| Fault::invalid(format_args!("a rule for names: {why}")))?,
            );
        }
        maps.extend((!all.is_empty()).then_some(NameMap(all)));
        Ok(())
    }

    fn use_vhost(&mut self, vhost: String) -> Result<()> {
        short("the vhost", &vhost)?;
        self.names()?.vhost = Some(vhost);
        Ok(())
    }

    fn use_login(&mut self, user: String, password: Vec<u8>) -> Result<()> {
        short("the user", &user)?;
        // A NUL ends each in SASL PLAIN.
        if password.len() > LONGEST_PASSWORD || password.contains(&0) || user.contains('\0') {
            return Err(Fault::invalid("a login cannot hold a NUL, or a password of more than 64 KiB").into());
        }
        self.names()?.login = Some((user, password));
        Ok(())
    }
}

impl passwords::Host for Host {
    fn password(&mut self) -> Option<Vec<u8>> {
        self.password.clone()
    }
}

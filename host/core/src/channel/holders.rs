//! What holds deliveries and is no consumer: a channel's basic.gets from one queue, or a consumer that has ended.

use std::collections::BTreeMap;

use super::consumer::Consumer;
use super::env::Env;
use crate::id::{ConsumerId, Name};

#[derive(Default)]
pub struct Holders {
    by_id: BTreeMap<ConsumerId, Box<Consumer>>,
    gets: BTreeMap<Name, ConsumerId>,
}

impl Holders {
    pub fn get(&self, id: ConsumerId) -> Option<&Consumer> {
        self.by_id.get(&id).map(|holder| &**holder)
    }

    pub fn get_mut(&mut self, id: ConsumerId) -> Option<&mut Consumer> {
        self.by_id.get_mut(&id).map(|holder| &mut **holder)
    }

    pub fn ids(&self) -> Vec<ConsumerId> {
        self.by_id.keys().copied().collect()
    }

    pub fn weight(&self) -> usize {
        self.by_id.values().map(|holder| holder.weight()).sum()
    }

    pub fn add_ended(&mut self, id: ConsumerId, consumer: Box<Consumer>) {
        self.by_id.insert(id, consumer);
    }

    /// The holder of what basic.get takes from the queue.
    pub fn for_gets(&mut self, queue: &[u8], env: &mut Env) -> ConsumerId {
        if let Some(&id) = self.gets.get(queue) {
            return id;
        }
        let (id, traits) = (env.consumer_index.insert(env.id), env.session.queue_traits(queue, env.cx));
        self.by_id.insert(id, Box::new(Consumer::for_gets(queue, traits, env.cx.now)));
        self.gets.insert(queue.into(), id);
        id
    }

    /// A holder lasts for as long as it holds anything.
    pub fn remove_if_idle(&mut self, id: ConsumerId, env: &mut Env) {
        if let Some((_, holder)) = self.by_id.extract_if(id..=id, |_, holder| holder.unacked() == 0).next() {
            if self.gets.get(holder.queue()) == Some(&id) {
                self.gets.remove(holder.queue());
            }
            env.consumer_index.remove(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Fixture, ms, settings};

    #[test]
    fn the_gets_from_one_queue_have_one_holder_until_all_is_settled() {
        let (mut fixture, mut holders) = (Fixture::with_links(0, settings()), Holders::default());
        let env = &mut fixture.env();
        let id = holders.for_gets(b"jobs", env);
        holders.get_mut(id).unwrap().note_delivery(&[0, 0], ms(1));
        holders.remove_if_idle(id, env);
        assert!(holders.for_gets(b"jobs", env) == id && holders.for_gets(b"mail", env) != id);
        holders.get_mut(id).unwrap().note_settled(1, false, ms(2));
        holders.remove_if_idle(id, env);
        assert!(holders.get(id).is_none() && env.consumer_index.after(0).count() == 1);
    }
}

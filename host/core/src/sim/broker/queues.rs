//! The model broker's queues, which all of its nodes share.

use std::collections::{BTreeMap, VecDeque};

#[derive(Default)]
pub struct Queue {
    pub name: Vec<u8>,
    /// The same for each life of a server-named queue; otherwise its name.
    pub label: Vec<u8>,
    /// The connection that has it exclusively.
    pub owner: Option<usize>,
    pub durable: bool,
    pub auto_delete: bool,
    pub deleted: bool,
    pub consumers: usize,
    pub messages: VecDeque<usize>,
    /// How many of each message among them have been delivered before.
    pub requeued: BTreeMap<usize, usize>,
}

/// A deleted queue keeps its place, so that an index never comes to mean another queue.
#[derive(Default)]
pub struct Queues(pub Vec<Queue>);

impl Queues {
    pub fn find(&self, name: &[u8]) -> Option<usize> {
        self.0.iter().position(|queue| !queue.deleted && queue.name == name)
    }

    pub fn labelled(&self, label: &[u8]) -> impl Iterator<Item = &Queue> {
        self.0.iter().filter(move |queue| !queue.deleted && queue.label == label)
    }

    pub fn has_exclusive(&self, connection: usize) -> bool {
        self.0.iter().any(|queue| !queue.deleted && queue.owner == Some(connection))
    }

    pub fn ensure_durable(&mut self, name: &[u8]) {
        if self.find(name).is_none() {
            self.0.push(Queue { name: name.to_vec(), label: name.to_vec(), durable: true, ..Queue::default() });
        }
    }

    pub fn delete(&mut self, name: &[u8]) {
        self.delete_if(|queue| queue.name == name);
    }

    pub fn delete_if(&mut self, matches: impl Fn(&Queue) -> bool) {
        self.0.iter_mut().for_each(|queue| queue.deleted |= matches(queue));
    }

    pub fn consumer_left(&mut self, at: usize) {
        let queue = &mut self.0[at];
        queue.consumers -= 1;
        queue.deleted |= queue.auto_delete && queue.consumers == 0;
    }
}

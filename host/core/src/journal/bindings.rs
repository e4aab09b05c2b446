//! A set of bindings, in which those of a queue or an exchange are found without looking at the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::entry::Binding;
use crate::id::Name;

#[derive(Default)]
pub struct Bindings {
    /// Each with a number that rises.
    all: BTreeMap<Arc<Binding>, u64>,
    by_source: BTreeMap<(Name, u64), Arc<Binding>>,
    /// Those that are kept only for another client's queue. We do not see such a queue go, so they make way for newer ones.
    foreign: BTreeMap<u64, Arc<Binding>>,
    last_number: u64,
}

impl Bindings {
    pub fn get(&self, binding: &Binding) -> Option<&Binding> {
        self.all.get_key_value(binding).map(|(binding, _)| &**binding)
    }

    pub fn contains(&self, binding: &Binding) -> bool {
        self.all.contains_key(binding)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Binding> {
        self.all.keys().map(visit)
    }

    /// The oldest first.
    pub fn foreign(&self) -> impl ExactSizeIterator<Item = &Binding> {
        self.foreign.values().map(visit)
    }

    /// For one that it does not contain.
    pub fn insert(&mut self, binding: Binding, is_foreign: bool) {
        let (binding, number) = (Arc::new(binding), self.last_number + 1);
        self.last_number = number;
        self.foreign.extend(is_foreign.then(|| (number, binding.clone())));
        self.by_source.insert((binding.source.clone(), number), binding.clone());
        self.all.insert(binding, number);
    }

    pub fn remove(&mut self, binding: &Binding) -> bool {
        let Some(number) = self.all.remove(binding) else { return false };
        self.by_source.remove(&(binding.source.clone(), number));
        self.foreign.remove(&number);
        true
    }

    pub fn leading_to(&self, to_queue: bool, name: &[u8]) -> Vec<Binding> {
        let first = Binding { to_queue, destination: name.into(), ..Binding::default() };
        let same_end = |binding: &&Binding| binding.to_queue == to_queue && *binding.destination == *name;
        self.all.range::<Binding, _>(first..).map(|(binding, _)| visit(binding)).take_while(same_end).cloned().collect()
    }

    /// Those that lead to the exchange or from it.
    pub fn of_exchange(&self, name: &[u8]) -> Vec<Binding> {
        let from = self.by_source.range((name.into(), 0)..=(name.into(), u64::MAX)).map(|(_, it)| visit(it).clone());
        self.leading_to(false, name).into_iter().chain(from).collect()
    }
}

fn visit(binding: &Arc<Binding>) -> &Binding {
    crate::steps::count(1);
    binding
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binding(source: &str, to_queue: bool, destination: &str) -> Binding {
        Binding {
            to_queue,
            source: source.as_bytes().into(),
            destination: destination.as_bytes().into(),
            ..Binding::default()
        }
    }

    #[test]
    fn an_exchange_has_the_bindings_at_both_of_its_ends_and_none_of_a_queue_with_its_name() {
        let mut bindings = Bindings::default();
        let all =
            [binding("a", false, "x"), binding("x", true, "q"), binding("a", true, "x"), binding("xy", true, "q")];
        all.iter().for_each(|it| bindings.insert(it.clone(), it.to_queue));
        assert_eq!(bindings.of_exchange(b"x"), all[..2]);
        assert!(bindings.remove(&all[1]) && !bindings.remove(&all[1]));
        assert_eq!(bindings.of_exchange(b"x"), all[..1]);
        assert!(bindings.foreign().eq(&all[2..]));
    }
}

//! State that most clients never use, and that takes no memory until it is first changed.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};

use crate::id::ChannelId;

/// What a `Lazy` reads as until then.
pub trait Empty: Default + 'static {
    fn empty() -> &'static Self;
}

/// A static cannot be generic, so each type declares its own.
macro_rules! impl_empty {
    ($kind:ty) => {
        impl crate::lazy::Empty for $kind {
            #[inline]
            fn empty() -> &'static Self {
                static EMPTY: std::sync::LazyLock<$kind> = std::sync::LazyLock::new(<$kind>::default);
                &EMPTY
            }
        }
    };
}
pub(crate) use impl_empty;

impl_empty!(BTreeSet<ChannelId>);

#[derive(Debug, Default)]
pub struct Lazy<T>(Option<Box<T>>);

impl<T: Default> Lazy<T> {
    /// Leaves it without memory again.
    pub fn take(&mut self) -> T {
        self.0.take().map(|it| *it).unwrap_or_default()
    }
}

impl<T: Empty> Deref for Lazy<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or_else(|| T::empty())
    }
}

impl<T: Empty> DerefMut for Lazy<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl_empty!(Vec<u8>);

    #[test]
    fn reading_allocates_nothing_and_a_change_reaches_no_other() {
        let (mut changed, read) = (Lazy::<Vec<u8>>::default(), Lazy::<Vec<u8>>::default());
        changed.push(1);
        assert!(read.is_empty() && read.0.is_none());
        assert_eq!((changed.take(), changed.0), (vec![1], None));
    }
}

//! Counts small steps in tests, which show by it that cost grows no faster than the work.

#[cfg(test)]
thread_local! {
    pub static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Belongs wherever a loop reaches one of many things. It costs nothing outside tests.
#[inline(always)]
#[cfg_attr(not(test), expect(unused_variables))]
pub fn count(steps: usize) {
    #[cfg(test)]
    STEPS.set(STEPS.get() + steps);
}

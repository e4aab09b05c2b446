//! Seeds the hash maps of `jsonschema` from the proxy.
//!
//! Left alone, `getrandom` imports JavaScript's functions, and the component does not link. Its only other way is
//! this hook, which `plugins/build` selects and which cannot be written without `unsafe`.

#[unsafe(no_mangle)]
unsafe extern "Rust" fn __getrandom_v03_custom(start: *mut u8, length: usize) -> Result<(), getrandom::Error> {
    let bytes = amqplug_sdk::random::secure_bytes(length as u32);
    if bytes.len() != length {
        return Err(getrandom::Error::UNEXPECTED);
    }
    // SAFETY: the caller passes `length` writable bytes of its own, and `bytes` has as many.
    unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), length) };
    Ok(())
}

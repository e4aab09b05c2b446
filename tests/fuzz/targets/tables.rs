#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| amqplug_fuzz::tables(input));

//! The plugins that are built into the binary.

pub struct Bundled {
    pub name: &'static str,
    pub on_by_default: bool,
    pub wasm: &'static [u8],
}

macro_rules! bundled {
    ($name:literal, $on_by_default:literal) => {
        Bundled {
            name: $name,
            on_by_default: $on_by_default,
            wasm: include_bytes!(concat!("../../../bundled/", $name, ".wasm")),
        }
    };
}

pub static ALL: &[Bundled] = &[
    bundled!("close-dedup", true),
    bundled!("reconnect", true),
    bundled!("consumer-reaper", true),
    bundled!("rate-limit", false),
    bundled!("access", false),
    bundled!("validate", false),
    bundled!("stamp", false),
    bundled!("compat", false),
    bundled!("retry", false),
    bundled!("delay", false),
    bundled!("deduplicate", false),
    bundled!("login", false),
    bundled!("chaos", false),
];

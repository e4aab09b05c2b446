//! A core module that imports WASI preview 1, as a C guest does, and sockets from WASI 0.2.
//!
//! A message's body names the call to try, and the result is printed.

use exports::amqplug::plugin::lifecycle::{self, MessageParts, Subscriptions};
use exports::amqplug::plugin::messages::{self, Delivery, Message, MessageVerdict};
use wasi::sockets::network::IpAddressFamily;

wit_bindgen::generate!({
    path: ["../../../wit", "wit"],
    inline: "package test:probe;
        world probe {
            include amqplug:plugin/message-filter@0.1.0;
            import wasi:sockets/tcp-create-socket@0.2.0;
            import wasi:sockets/udp-create-socket@0.2.0;
        }",
    generate_all,
});

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn fd_write(fd: u32, pieces: *const [usize; 2], count: usize, written: *mut usize) -> i32;
    fn fd_read(fd: u32, pieces: *const [usize; 2], count: usize, read: *mut usize) -> i32;
    fn fd_prestat_get(fd: u32, about: *mut [u32; 2]) -> i32;
    fn path_open(
        at: u32,
        how: u32,
        path: *const u8,
        len: usize,
        open: u32,
        r: u64,
        i: u64,
        f: u32,
        fd: *mut u32,
    ) -> i32;
    fn environ_sizes_get(count: *mut usize, size: *mut usize) -> i32;
    fn args_sizes_get(count: *mut usize, size: *mut usize) -> i32;
    fn clock_time_get(clock: u32, precision: u64, nanos: *mut u64) -> i32;
    fn random_get(bytes: *mut u8, len: usize) -> i32;
    fn poll_oneoff(subscriptions: *const [u64; 6], events: *mut [u64; 4], count: usize, fired: *mut usize) -> i32;
    fn proc_exit(status: u32);
}

fn print(fd: u32, text: &str) {
    assert_eq!(unsafe { fd_write(fd, &[text.as_ptr() as usize, text.len()], 1, &mut 0) }, 0);
}

/// Prints the result.
fn attempt(call: &str, argument: &str) {
    let (mut size, mut number, mut bytes) = (0, 0u64, [0u8; 8]);
    let result = match call {
        "print" => {
            print(1, "one line in ");
            print(1, "two writes\n");
            print(2, "no newline on stderr");
            return;
        }
        "time" => format!("{} {number}", unsafe { clock_time_get(0, 1, &mut number) }),
        "monotonic" => format!("{} {number}", unsafe { clock_time_get(1, 1, &mut number) }),
        "random" => format!("{} {}", unsafe { random_get(bytes.as_mut_ptr(), 8) }, u64::from_le_bytes(bytes)),
        "environment" => format!("{} {size}", unsafe { environ_sizes_get(&mut size, &mut 0) }),
        "arguments" => format!("{} {size}", unsafe { args_sizes_get(&mut size, &mut 0) }),
        "stdin" => format!("{} {size}", unsafe { fd_read(0, &[bytes.as_mut_ptr() as usize, 8], 1, &mut size) }),
        "folders" => unsafe { fd_prestat_get(3, &mut [0; 2]) }.to_string(),
        "create" => unsafe { path_open(3, 0, argument.as_ptr(), argument.len(), 1, !0, !0, 0, &mut 0) }.to_string(),
        "tcp" => format!(
            "{:?}",
            wasi::sockets::tcp_create_socket::create_tcp_socket(IpAddressFamily::Ipv4).err().map(|e| e.name())
        ),
        "udp" => format!(
            "{:?}",
            wasi::sockets::udp_create_socket::create_udp_socket(IpAddressFamily::Ipv4).err().map(|e| e.name())
        ),
        "sleep" => {
            let on_the_monotonic_clock = [0, 0, 1, argument.parse().unwrap(), 0, 0];
            unsafe { poll_oneoff(&on_the_monotonic_clock, &mut [0; 4], 1, &mut size) }.to_string()
        }
        "exit" => return unsafe { proc_exit(1) },
        _ => return,
    };
    print(1, &format!("{call}: {result}\n"));
}

struct Probe;

export!(Probe);

impl lifecycle::Guest for Probe {
    fn configure(settings: String) -> Result<Subscriptions, String> {
        Ok(Subscriptions {
            clients: false,
            methods: Vec::new(),
            publishes: Some(MessageParts { properties: false, body: true }),
            deliveries: None,
            closes: false,
            cancels: false,
            // An interface that it does not export.
            links: settings.contains("links"),
            tick_every: None,
        })
    }

    fn tick() {}
}

impl messages::Guest for Probe {
    fn on_publish(message: Message) -> MessageVerdict {
        let body = String::from_utf8(message.body.unwrap()).unwrap();
        let (call, argument) = body.split_once(' ').unwrap_or((&body, ""));
        attempt(call, argument);
        MessageVerdict::Forward
    }

    fn on_delivery(_: Message, _: Delivery) -> MessageVerdict {
        MessageVerdict::Forward
    }
}

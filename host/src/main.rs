mod allocator;

fn main() -> std::process::ExitCode {
    amqplug::run()
}

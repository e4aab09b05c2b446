fn main() -> std::process::ExitCode {
    amqplug::run()
}

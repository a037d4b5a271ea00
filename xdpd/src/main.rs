fn main() -> std::process::ExitCode {
    xdpd::main()
}

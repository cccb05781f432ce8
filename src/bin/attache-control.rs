//! The agent, with the flags of the Go tool's `attache-control`.

fn main() -> std::process::ExitCode {
    attache::control_main()
}

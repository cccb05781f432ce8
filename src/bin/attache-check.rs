//! The health route of the Go tool's `attache-check`.

fn main() -> std::process::ExitCode {
    attache::check_main()
}

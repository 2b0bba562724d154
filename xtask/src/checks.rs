//! Tests and lints. All use the release profile, so they share compiled dependencies with training.

use std::process::{Command, ExitCode};

const TEST: &str = "cargo test --release --locked --workspace";

fn step(line: &str, more: &[String]) -> Result<(), ExitCode> {
    eprintln!("$ {line} {}", more.join(" "));
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().expect("a step names its program"));
    crate::run(command.args(words).args(more).current_dir(crate::root()))
}

pub fn test(arguments: &[String]) -> Result<(), ExitCode> {
    step(&format!("{TEST} --no-default-features"), arguments)
}

pub fn ci() -> Result<(), ExitCode> {
    let clippy = "cargo clippy --release --locked --workspace --all-targets";
    for line in [
        "cargo fmt --all --check",
        "ruff check",
        "ruff format --check",
        "mypy",
        &format!("{clippy} --no-default-features -- --deny warnings"),
        &format!("{clippy} --all-features -- --deny warnings"),
    ] {
        step(line, &[])?;
    }
    test(&[])?;
    // With the GPU backends, and with the tests that need outside data, Python or a Vulkan driver.
    step(&format!("{TEST} -- --include-ignored"), &[])
}

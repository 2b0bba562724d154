//! Tests and lints. All use the release profile, so they share compiled dependencies with training.

use std::process::{Command, ExitCode};

fn step(line: &str, more: &[String]) -> Result<(), ExitCode> {
    eprintln!("$ {line} {}", more.join(" "));
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().expect("a step names its program"));
    command.env("RUSTDOCFLAGS", "--deny warnings");
    crate::run(command.args(words).args(more).current_dir(crate::root()))
}

pub fn test(arguments: &[String]) -> Result<(), ExitCode> {
    let features = crate::kiln::chosen_features().unwrap_or(vec!["--no-default-features".into()]);
    step("cargo test --release --locked --workspace", &[&features, arguments].concat())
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
        "cargo doc --release --locked --workspace --all-features --no-deps",
    ] {
        step(line, &[])?;
    }
    test(&[])?;
    // The tests that need outside data, Python or other programs.
    test(&["--".into(), "--ignored".into()])
}

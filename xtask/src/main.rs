//! `cargo xtask`: builds and runs kiln, its tests and its checks. It has no dependencies, so it
//! starts at once.

mod archives;
mod bench;
mod checks;
mod glue;
mod kiln;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const USAGE: &str = "\
cargo xtask train RECIPE [key=value ...]   build kiln and train
cargo xtask kiln COMMAND ...               build kiln and run any command: resume, eval, devices
cargo xtask bench [WORKLOAD] [devices=…]   time kiln beside PyTorch; --bundle packs that for elsewhere
cargo xtask bench glue [key=value ...]     train GLUE's tasks= with several seeds=, and compare them
cargo xtask dist                           pack kiln and its manual into one archive
cargo xtask test [FILTER]                  the tests that need no GPU, network or outside data
cargo xtask ci                             every check and every test; .ci/run installs their tools

KILN_FEATURES=cuda,wgpu,mpi chooses the cargo features that kiln is built with.";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (command, rest) = (arguments.first(), arguments.get(1..).unwrap_or_default());
    let outcome = match command.map(String::as_str) {
        Some("train") => kiln::run(&arguments),
        Some("kiln") => kiln::run(rest),
        Some("bench") if rest == ["--bundle"] => archives::bundle(),
        Some("bench") if rest.first().is_some_and(|name| name == "glue") => glue::sweep(&rest[1..]),
        Some("bench") => bench::bench(rest),
        Some("dist") => archives::dist(),
        Some("test") => checks::test(rest),
        Some("ci") => checks::ci(),
        Some("help" | "--help" | "-h") => {
            println!("{USAGE}");
            Ok(())
        }
        _ => {
            eprintln!("{USAGE}");
            Err(ExitCode::from(2))
        }
    };
    outcome.err().unwrap_or(ExitCode::SUCCESS)
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

fn target() -> PathBuf {
    let chosen =
        std::env::var_os("CARGO_TARGET_DIR").and_then(|path| std::path::absolute(path).ok());
    chosen.unwrap_or_else(|| root().join("target"))
}

/// Prints `message`, and returns `status`.
fn fail(status: u8, message: String) -> ExitCode {
    eprintln!("error: {message}");
    ExitCode::from(status)
}

/// Runs `command`, and passes its exit status on if it fails.
fn run(command: &mut Command) -> Result<(), ExitCode> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(ExitCode::from(status.code().unwrap_or(1) as u8)),
        Err(cause) => Err(cannot_start(command, cause)),
    }
}

fn cannot_start(command: &Command, cause: std::io::Error) -> ExitCode {
    fail(
        1,
        format!(
            "cannot start {:?}: {cause}. Install it, or put it on PATH.",
            command.get_program()
        ),
    )
}

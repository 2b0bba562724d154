//! `cargo xtask`: builds and runs kiln, its tests and its checks. It has no dependencies, so it
//! starts at once.

mod bench;
mod checks;
mod kiln;

use std::path::Path;
use std::process::{Command, ExitCode};

const USAGE: &str = "\
cargo xtask train RECIPE [key=value ...]   build kiln and train
cargo xtask kiln COMMAND ...               build kiln and run any command: resume, eval, devices
cargo xtask bench [WORKLOAD] [devices=…]   time kiln beside PyTorch; --bundle packs that for elsewhere
cargo xtask test [FILTER]                  the tests that need no GPU, network or outside data
cargo xtask ci                             every check and every test; .ci/run installs their tools";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = match arguments.first().map(String::as_str) {
        Some("train") => kiln::run(&arguments),
        Some("kiln") => kiln::run(&arguments[1..]),
        Some("bench") => bench::bench(&arguments[1..]),
        Some("test") => checks::test(&arguments[1..]),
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

/// Runs `command`, and passes its exit status on if it fails.
fn run(command: &mut Command) -> Result<(), ExitCode> {
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(ExitCode::from(status.code().unwrap_or(1) as u8)),
        Err(cause) => Err(cannot_start(command, cause)),
    }
}

fn cannot_start(command: &Command, cause: std::io::Error) -> ExitCode {
    eprintln!(
        "error: cannot start {:?}: {cause}. Install it, or put it on PATH.",
        command.get_program()
    );
    ExitCode::FAILURE
}

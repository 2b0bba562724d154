//! kiln beside PyTorch, which gets a virtual environment of its own.

use std::process::{Command, ExitCode};

use crate::{kiln, root, run, target};

pub fn bench(arguments: &[String]) -> Result<(), ExitCode> {
    let binary = kiln::build(kiln::features(arguments))?;
    let (environment, scripts) = (target().join("bench-python"), root().join("bench"));
    let python = environment.join("bin/python");
    run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
    let install = ["-m", "pip", "install", "--quiet", "--requirement"];
    run(Command::new(&python).args(install).arg(scripts.join("requirements.txt")))?;
    run(Command::new(python).arg(scripts.join("run.py")).args(arguments).env("KILN", binary))
}

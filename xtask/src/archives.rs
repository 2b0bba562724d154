//! Archives of kiln with both GPU backends, for machines that have no Rust.

use std::env::consts::{ARCH, OS};
use std::process::{Command, ExitCode};

use crate::{kiln, root, run, target};

/// The command and its manual.
pub fn dist() -> Result<(), ExitCode> {
    let name = format!("kiln-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    pack(&name, ".", &["README.md", "CHANGELOG.md", "LICENSE", "docs"], "./kiln train demo")
}

/// The command and the benchmark's scripts.
pub fn bundle() -> Result<(), ExitCode> {
    pack("kiln-bench", "bench", &["."], "python3 run.py")
}

/// Packs the binary and `files` of the repository's folder `from`, all in one folder `name`.
fn pack(name: &str, from: &str, files: &[&str], first_command: &str) -> Result<(), ExitCode> {
    let binary = kiln::build(kiln::chosen_features().unwrap_or_default())?;
    let (folder, archive) = (target().join(name), target().join(format!("{name}.tar.xz")));
    run(Command::new("rm").arg("-rf").arg(&folder))?;
    run(Command::new("mkdir").arg(&folder))?;
    run(Command::new("cp")
        .arg("-R")
        .args(files)
        .arg(binary)
        .arg(folder)
        .current_dir(root().join(from)))?;
    let mut tar = Command::new("tar");
    tar.arg("--exclude=__pycache__").arg("-cJf").arg(&archive).arg("-C").arg(target()).arg(name);
    run(&mut tar)?;
    println!("{}: unpack it, and in {name}/ run `{first_command}`", archive.display());
    Ok(())
}

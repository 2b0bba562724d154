//! kiln beside PyTorch: here, or as one archive for a machine with no Rust.

use std::process::{Command, ExitCode};

use crate::{kiln, root, run};

pub fn bench(arguments: &[String]) -> Result<(), ExitCode> {
    let is_bundle = arguments == ["--bundle"];
    let mut build = kiln::cargo("build");
    if !is_bundle {
        build.args(kiln::features(arguments));
    }
    run(&mut build)?;
    let target = std::env::var_os("CARGO_TARGET_DIR").map_or(root().join("target"), Into::into);
    let (binary, scripts) = (target.join("release/kiln"), root().join("bench"));

    if is_bundle {
        let archive = target.join("kiln-bench.tar.xz");
        let mut tar = Command::new("tar");
        tar.arg("-cJf").arg(&archive).arg("-C").arg(scripts).args([
            "corpora.py",
            "folders.py",
            "pytorch_peer.py",
            "pytorch_transformer_xl.py",
            "pytorch_transformers.py",
            "run.py",
            "timing.py",
            "workloads.py",
        ]);
        run(tar
            .arg("-C")
            .arg(std::path::absolute(target.join("release")).unwrap_or(target))
            .arg("kiln"))?;
        println!("{}: unpack it, and run `python3 run.py`", archive.display());
        return Ok(());
    }
    let environment = target.join("bench-python");
    let python = environment.join("bin/python");
    run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
    let install = ["-m", "pip", "install", "--quiet", "--requirement"];
    run(Command::new(&python).args(install).arg(scripts.join("requirements.txt")))?;
    run(Command::new(python).arg(scripts.join("run.py")).args(arguments).env("KILN", binary))
}

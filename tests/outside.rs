//! The model crates as git dependencies of someone else's project.

use std::path::Path;

use crate::support::{Sandbox, output_of, repository};

#[test]
#[ignore = "builds burn again, and needs git, the package registry and a Vulkan driver"]
fn a_new_project_trains_a_model_with_burns_adamw_on_the_cpu_and_on_wgpu() {
    let (sandbox, root) = (Sandbox::new(), repository().canonicalize().unwrap());
    let own = |name: &str| std::fs::read_to_string(root.join(name)).unwrap();
    let url = format!("file://{}", root.display());
    sandbox.write("Cargo.toml", own("tests/outside/manifest.toml").replace("URL", &url));
    sandbox.write("src/main.rs", own("tests/outside/main.rs"));
    // So that no new release of a dependency can fail this test.
    sandbox.write("Cargo.lock", own("Cargo.lock"));
    let cargo = |line: &str| {
        let mut cargo = sandbox.program("cargo");
        cargo.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside"));
        output_of(cargo.args(line.split(' ')))
    };

    let crates = cargo("tree --prefix none --edges normal");
    assert!(crates.contains("kiln-bert") && crates.contains("kiln-transformer-xl"));
    for unwanted in ["kiln-train", "burn-train", "burn-cubecl", "cudarc", "wgpu", "hf-hub"] {
        assert!(
            !crates.lines().any(|line| line.starts_with(&format!("{unwanted} "))),
            "{unwanted}"
        );
    }
    let [cpu, wgpu] = ["cpu", "wgpu"].map(|device| {
        let losses = cargo(&format!("run --quiet --features wgpu -- {device}"));
        losses.lines().map(|loss| loss.parse().unwrap()).collect::<Vec<f64>>()
    });
    assert!(cpu[cpu.len() - 1] < cpu[0] / 2.0, "{cpu:?}");
    crate::support::assert_close(&wgpu, &cpu, 1e-3, "wgpu");
}

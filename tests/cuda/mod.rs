//! The CUDA path on a stand-in driver: real compilers, and no GPU.

use std::path::Path;
use std::process::{Command, Output};

use crate::support::{Sandbox, repository};

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Where pip has put NVIDIA's wheels.
fn toolkit() -> String {
    let find = "import nvidia.cu13 as toolkit; print(toolkit.__path__[0], end='')";
    output_of(Command::new("python3").args(["-c", find]))
}

/// Runs `kiln` on a GPU of this architecture. What the driver saw is in `driver/`.
fn run(sandbox: &Sandbox, arch: &str, check: &str, line: &str) -> Output {
    let (driver, toolkit) = (sandbox.path("driver"), toolkit());
    std::fs::create_dir(&driver).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--deny=warnings", "-o"]);
    output_of(rustc.arg(driver.join("libcuda.so")).arg(repository().join("tests/cuda/driver.rs")));
    std::os::unix::fs::symlink("libcuda.so", driver.join("libcublas.so")).unwrap();
    let mut kiln = sandbox.command(line);
    kiln.env("LD_LIBRARY_PATH", format!("{}:{toolkit}/lib", driver.display()));
    kiln.env("CUDA_PATH", toolkit).env("DRIVER_ARCH", arch).env("DRIVER_OUT", driver);
    kiln.env("KILN_CHECK", check).output().unwrap()
}

#[test]
#[ignore = "needs NVIDIA's compiler from tests/peer/requirements.txt"]
fn every_kernel_compiles_for_ampere_and_hopper() {
    let assembler = Path::new(&toolkit()).join("bin/ptxas");
    for (arch, target) in [("80", "sm_80"), ("90", "sm_90a")] {
        let sandbox = Sandbox::new();
        // Nothing is computed, so the check must get to its end and fail there.
        let messages =
            String::from_utf8(run(&sandbox, arch, "on", "devices --check cuda").stderr).unwrap();
        assert!(
            messages.contains("wrong results on cuda:0 in bf16 and cuda:0 in f32"),
            "{messages}"
        );
        assert!(!messages.contains("panicked"), "{messages}");

        let mut on_tensor_cores = 0;
        for module in sandbox.list("driver").iter().filter(|name| name.ends_with(".ptx")) {
            let module = format!("driver/{module}");
            let mut assemble = Command::new(&assembler);
            assemble.args(["--gpu-name", target, "-o"]).arg(sandbox.path("cubin"));
            output_of(assemble.arg(sandbox.path(&module)));
            on_tensor_cores +=
                usize::from(String::from_utf8(sandbox.read(&module)).unwrap().contains("mma.sync"));
        }
        assert!(on_tensor_cores >= 2, "both passes of attention use tensor cores");
    }
}

#[test]
#[ignore = "needs NVIDIA's compiler from tests/peer/requirements.txt"]
fn a_step_waits_once_and_launches_few_kernels() {
    let sandbox = Sandbox::new();
    let train = "train tiny.toml devices=cuda precision=bf16 arch.n_layer=16 eval_every=0 steps=12";
    let output = run(&sandbox, "90", "off", train);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let calls = String::from_utf8(sandbox.read("driver/calls.txt")).unwrap();
    // Every step has a backward pass, and ends with the read of its losses.
    let steps: Vec<_> =
        calls.split("read\n").filter(|calls| calls.contains("attend_backward")).collect();
    assert_eq!(steps.len(), 12);
    let count = |call| steps[11].lines().filter(|line| line.starts_with(call)).count();
    assert_eq!((count("wait"), count("allocate")), (1, 0));
    assert!(count("launch") <= 42 * 16, "{} launches", count("launch"));
}

#[test]
#[ignore = "needs NVIDIA's compiler from tests/peer/requirements.txt"]
fn a_gpu_that_computes_wrongly_is_refused_before_step_one() {
    let sandbox = Sandbox::new();
    let output = run(&sandbox, "90", "on", "train tiny.toml devices=cuda precision=bf16 out=run");
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(messages.contains("error: kernels give wrong results on cuda:0 in bf16"), "{messages}");
    assert!(output.status.code() == Some(1) && !sandbox.path("run").exists());
}

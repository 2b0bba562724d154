//! The CUDA path on a stand-in driver: real compilers, and no GPU.

use std::path::Path;
use std::process::{Command, Output};

use crate::support::{Sandbox, output_of, repository, stderr};

/// Where pip has put NVIDIA's wheels.
fn toolkit() -> String {
    let find = "import nvidia.cu13 as toolkit; print(toolkit.__path__[0], end='')";
    output_of(Command::new("python3").args(["-c", find]))
}

/// Puts `command` on GPUs of this architecture. What the driver saw is in `driver/`.
fn on_driver(sandbox: &Sandbox, arch: &str, mut command: Command) -> Command {
    let (driver, toolkit) = (sandbox.path("driver"), toolkit());
    let _ = std::fs::remove_dir_all(&driver);
    std::fs::create_dir(&driver).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--deny=warnings", "-o"]);
    output_of(rustc.arg(driver.join("libcuda.so")).arg(repository().join("tests/cuda/driver.rs")));
    for library in ["libcublas.so", "libnccl.so.2"] {
        std::os::unix::fs::symlink("libcuda.so", driver.join(library)).unwrap();
    }
    command.env("LD_LIBRARY_PATH", format!("{}:{toolkit}/lib", driver.display()));
    command.env("CUDA_PATH", toolkit).env("DRIVER_ARCH", arch).env("DRIVER_OUT", driver);
    command.env("KILN_CHECK", "off");
    command
}

fn run(sandbox: &Sandbox, arch: &str, check: &str, line: &str) -> Output {
    on_driver(sandbox, arch, sandbox.command(line)).env("KILN_CHECK", check).output().unwrap()
}

/// The calls that a GPU got in the last step. Each ends with the first GPU's read of its losses.
fn last_step(sandbox: &Sandbox, gpu: usize) -> Vec<String> {
    let calls = sandbox.text(&format!("driver/gpu-{gpu}.txt"));
    let step = calls.split("read\n").filter(|calls| calls.matches("launch").count() > 30).last();
    step.unwrap().lines().map(String::from).collect()
}

fn count(calls: &[String], kind: &str) -> usize {
    calls.iter().filter(|call| call.starts_with(kind)).count()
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
            messages
                .contains("wrong results on cuda:0 in bf16 and cuda:0 in f16 and cuda:0 in f32"),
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
        assert!(on_tensor_cores >= 4, "both passes of attention use tensor cores, in both types");
    }
}

#[test]
#[ignore = "needs NVIDIA's compiler from tests/peer/requirements.txt"]
fn a_step_waits_once_and_launches_few_kernels() {
    let sandbox = Sandbox::new();
    let train = "train tiny.toml devices=cuda precision=bf16 arch.n_layer=16 eval_every=0 steps=12";
    let output = run(&sandbox, "90", "off", train);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let step = last_step(&sandbox, 0);
    assert_eq!((count(&step, "wait"), count(&step, "allocate")), (1, 0));
    assert!((16..=42 * 16).contains(&count(&step, "launch")), "{step:?}");
}

#[test]
#[ignore = "needs NVIDIA's compiler from tests/peer/requirements.txt"]
fn attention_takes_memory_in_proportion_to_length() {
    let sandbox = Sandbox::with_stored();
    sandbox.write("long.txt", sandbox.text("text.txt").repeat(200));
    let [short, long] = [100_000, 400_000].map(|len| {
        let sizes = format!("seq_len={len} arch.n_positions={len} arch.n_embd=64 batch=1");
        let train = format!("train gpt2.toml data=long.txt devices=cuda precision=bf16 steps=1 eval_every=0 save_every=0 {sizes}");
        output_of(&mut on_driver(&sandbox, "90", sandbox.command(&train)));
        let calls = sandbox.text("driver/gpu-0.txt");
        calls.lines().filter_map(|call| call.strip_prefix("allocate ")?.parse::<u64>().ok()).sum::<u64>()
    });
    // One head's scores alone would take 320 GB.
    assert!(long <= 5 * short && long < 8 << 30, "{short} and {long} bytes");
}

#[test]
#[ignore = "needs NVIDIA's compiler from tests/peer/requirements.txt"]
fn failure_3_a_list_uses_its_gpus_alone_and_nccl_sums_during_the_backward_pass() {
    let sandbox = Sandbox::with_stored();
    for list in [&[3][..], &[2, 3], &[3, 1, 0, 2]] {
        let devices: Vec<_> = list.iter().map(|gpu| format!("cuda:{gpu}")).collect();
        let train = format!(
            "train gpt2.toml devices={} precision=bf16 steps=2 eval_every=0",
            devices.join(",")
        );
        let output = run(&sandbox, "90", "off", &train);
        assert!(output.status.success(), "{}", stderr(&output));
        let is_used = |gpu: &usize| sandbox.path(&format!("driver/gpu-{gpu}.txt")).exists();
        assert!((0..4).all(|gpu| is_used(&gpu) == list.contains(&gpu)), "{list:?}");
        assert!(devices.iter().all(|device| stderr(&output).contains(device)));

        let sums = |gpu| {
            Vec::from_iter(
                last_step(&sandbox, gpu).into_iter().filter(|call| call.starts_with("sum")),
            )
        };
        for (rank, &gpu) in list.iter().enumerate().filter(|_| list.len() > 1) {
            let calls = sandbox.text(&format!("driver/gpu-{gpu}.txt"));
            assert!(calls.contains(&format!("join as {rank} of {}", list.len())));
            // Two tables, twelve parameters in each of two layers, and the last norm.
            assert!(sums(gpu).len() == 28 && sums(gpu) == sums(list[0]));
            let step = last_step(&sandbox, gpu);
            let first_sum = step.iter().position(|call| call.starts_with("sum"));
            assert!(first_sum < step.iter().rposition(|call| call.contains("attend_backward")));
            assert!(
                step.iter().rposition(|call| call.starts_with("sum"))
                    < step.iter().rposition(|call| call == "order")
            );
        }
    }
    let output = run(
        &sandbox,
        "90",
        "off",
        "train gpt2.toml devices=cuda:1,cuda:1 precision=bf16 steps=1 eval_every=0",
    );
    assert!(output.status.success() && !sandbox.text("driver/gpu-1.txt").contains("join as"));
    let output = run(&sandbox, "90", "off", "train gpt2.toml devices=cuda:4");
    assert!(
        stderr(&output).contains("cuda:0, cuda:1, cuda:2, cuda:3")
            && output.status.code() == Some(2)
    );
}

#[cfg(feature = "mpi")]
#[test]
#[ignore = "needs Open MPI, and NVIDIA's compiler from tests/peer/requirements.txt"]
fn ranks_divide_a_machines_gpus_and_join_one_nccl_group() {
    let sandbox = Sandbox::with_stored();
    let train = "train gpt2.toml devices=auto precision=bf16 steps=1 eval_every=0";
    output_of(&mut on_driver(&sandbox, "90", crate::cluster::mpirun(&sandbox, &[train; 2])));
    let joined = [0, 2, 1, 3].map(|gpu| {
        let calls = sandbox.text(&format!("driver/gpu-{gpu}.txt"));
        calls.lines().find(|call| call.starts_with("join")).unwrap().to_owned()
    });
    let group = joined[0].rsplit(' ').next().unwrap();
    assert_eq!(joined, [0, 1, 2, 3].map(|rank| format!("join as {rank} of 4 in group {group}")));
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

//! One run in several processes.

use crate::support::Sandbox;

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_many() {
    let sandbox = Sandbox::new();
    let mut train = sandbox.command("train tiny.toml out=run");
    let output = train.env("OMPI_COMM_WORLD_SIZE", "4").output().unwrap();
    assert!(crate::support::stderr(&output).contains("--features mpi"));
    assert!(output.status.code() == Some(2) && !sandbox.path("run").exists());
}

#[cfg(all(feature = "mpi", feature = "cuda"))]
pub use with_mpi::mpirun;

#[cfg(feature = "mpi")]
mod with_mpi {
    use std::process::{Command, Stdio};

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::Sandbox;
    use crate::support::{MODELS, assert_close, output_of, result_of, signal, stderr, wait_until};

    /// One rank for each of `lines`, which meet by TCP on loopback.
    pub fn mpirun(sandbox: &Sandbox, lines: &[&str]) -> Command {
        let mut command = sandbox.program("mpirun");
        command.args(
            "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca btl self,tcp"
                .split(' '),
        );
        command.args("--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo".split(' '));
        command.envs(
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")),
        );
        for (rank, line) in lines.iter().enumerate() {
            command.args((rank > 0).then_some(":")).args(["-n", "1", env!("CARGO_BIN_EXE_kiln")]);
            command.arg("--json").args(line.split_whitespace());
        }
        command.stdin(Stdio::null());
        command
    }

    proptest! {
        #![proptest_config(Config { cases: 4, max_shrink_iters: 0, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        #[ignore = "needs Open MPI"]
        fn two_and_three_ranks_give_the_run_of_one_device(
            replicas in proptest::collection::vec(1..3usize, 3),
            shares in proptest::collection::vec(0..4u8, 6),
            batch in 1..12,
            micro_batch in 1..5,
        ) {
            let sandbox = Sandbox::with_stored();
            for model in MODELS {
                let train = format!("train {model}.toml steps=20 eval_every=10 batch={batch}");
                sandbox.run(&format!("{train} out={model}"));
                for ranks in [2, 3] {
                    let (run, devices) = (format!("{model}-{ranks}"), replicas[..ranks].iter().sum());
                    let shares: String = shares[1..devices].iter().map(|share| format!("{share},")).collect();
                    let lines: Vec<_> = replicas[..ranks].iter().map(|count| {
                        let devices = vec!["cpu"; *count].join(",");
                        format!("{train} out={run} devices={devices} shares={shares}1 micro_batch={micro_batch}")
                    }).collect();
                    let lines: Vec<_> = lines.iter().map(String::as_str).collect();
                    let result = output_of(&mut mpirun(&sandbox, &lines));
                    assert_eq!(result.lines().count(), 1, "one rank reports");
                    assert_close(&sandbox.losses(&run), &sandbox.losses(model), 1e-4, &lines.join(" : "));
                    if model == "classify" {
                        let mistakes = |run| sandbox.json(&format!("{run}/mistakes.json"))["confusion"].take();
                        assert_eq!(mistakes(&run[..]), mistakes(model));
                    }
                }
            }
        }
    }

    #[test]
    #[ignore = "needs Open MPI"]
    fn ranks_that_differ_are_refused_before_the_run_is_made() {
        let sandbox = Sandbox::new();
        sandbox.write("other.txt", crate::support::text(7, 30));
        for (change, expected) in [
            ("seed=2", "seed is 1 on rank 0 and 2 on rank 1"),
            ("valid=other.txt", "the hash of the validation data is"),
            ("data=nowhere", "rank 1: data: there is no file or folder nowhere"),
        ] {
            let train = "train tiny.toml out=run";
            let output = mpirun(&sandbox, &[train, &format!("{train} {change}")]).output().unwrap();
            assert!(stderr(&output).contains(expected), "{}", stderr(&output));
            assert!(output.status.code() == Some(2) && !sandbox.path("run").exists());
        }
    }

    #[test]
    #[ignore = "needs Open MPI"]
    fn a_rank_that_is_signalled_or_lost_ends_the_job_which_then_resumes_exactly() {
        const LONG: &str = "train tiny.toml steps=300 eval_every=50 save_every=20";
        let sandbox = Sandbox::new();
        output_of(&mut mpirun(&sandbox, &[&format!("{LONG} out=whole")[..]; 2]));
        for (line, name) in [(&format!("{LONG} out=cut")[..], "TERM"), ("resume cut", "KILL")] {
            let (enough, mut command) =
                (sandbox.logged("cut") + 6_000, mpirun(&sandbox, &[line; 2]));
            let mut job = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            wait_until("training", || sandbox.logged("cut") > enough);
            let ranks = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.id()));
            signal(ranks.unwrap().split_whitespace().last().unwrap(), name);
            wait_until("the job ends", || job.try_wait().unwrap().is_some());
            let steps = sandbox.metric("cut", "train", "step").len();
            assert!(!job.wait().unwrap().success() && steps < 300);
            if name == "TERM" {
                assert!(
                    sandbox.path(&format!("cut/checkpoints/step-{steps:08}.safetensors")).exists()
                );
            }
        }
        output_of(&mut mpirun(&sandbox, &["resume cut"; 2]));
        assert_eq!(sandbox.losses("cut"), sandbox.losses("whole"));
        assert!(sandbox.weights("cut") == sandbox.weights("whole"));
    }

    #[test]
    #[ignore = "needs Open MPI"]
    fn a_run_moves_between_three_ranks_and_one_process() {
        let sandbox = Sandbox::new();
        let whole = sandbox.train_tiny("whole", "schedule=constant steps=30");
        let train = "train tiny.toml out=moved schedule=constant steps=10 shares=auto";
        output_of(&mut mpirun(&sandbox, &[train; 3]));
        result_of(&mut sandbox.command("resume moved steps=20"));
        output_of(&mut mpirun(&sandbox, &["resume moved steps=30"; 2]));
        assert_close(&sandbox.metric("moved", "train", "loss"), &whole, 1e-4, "losses");
    }
}

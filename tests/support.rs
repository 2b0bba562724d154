//! A scratch folder to run `kiln` in, and ways to read what it left there.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const ON_THE_CPU: &str = "devices=cpu precision=f32";

/// Each has a recipe in `tests/stored`, and there a run of it that an earlier kiln stopped at step 3.
pub const MODELS: [&str; 4] = ["xl", "classify", "mlm", "gpt2"];

/// A model of odd sizes with every part in use, which trains a step in a millisecond.
const TINY: &str = r#"
data = "corpus"
devices = "cpu"
precision = "f32"
batch = 7
seq_len = 9
mem_len = 13
steps = 20
lr = 3e-3
dropout = 0.2
eval_every = 10
eval.batch = 3

[arch]
n_layer = 2
d_model = 18
d_embed = 20
n_head = 3
d_head = 5
d_inner = 37
cutoffs = [10, 25, 5000]
div_val = 2
same_length = false
"#;

/// `lines` lines in which each word tends to follow the one before, so that there is much to learn.
pub fn text(seed: u32, lines: u32) -> String {
    let line = |line: u32| {
        let start = kiln_ops::random::draw(seed, line);
        let words = (0..start % 13).map(|at| format!("é{}", (start / 13 % 40 + at) % 40));
        words.collect::<Vec<_>>().join(" ") + "\n"
    };
    (0..lines).map(line).collect()
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Holds the recipe `tiny.toml`, its `corpus/`, and caches of its own.
pub struct Sandbox {
    folder: TempDir,
    hub: Hub,
}

enum Hub {
    Off,
    Mock(String),
    /// With the user's own settings and cache.
    Real,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self { folder: tempfile::tempdir().unwrap(), hub: Hub::Off };
        sandbox.write("tiny.toml", TINY);
        for (seed, split, lines) in [(1, "train", 150), (2, "valid", 30), (3, "test", 30)] {
            sandbox.write(&format!("corpus/wiki.{split}.tokens"), text(seed, lines));
        }
        sandbox
    }

    /// With a copy of `tests/stored`.
    pub fn with_stored() -> Self {
        let (sandbox, stored) = (Self::new(), repository().join("tests/stored"));
        for entry in walkdir::WalkDir::new(&stored).into_iter().map(Result::unwrap) {
            if entry.file_type().is_file() {
                sandbox.write(
                    entry.relative_path().to_str().unwrap(),
                    fs::read(entry.path()).unwrap(),
                );
            }
        }
        sandbox
    }

    /// With the outside data, which is beside the repository, as `shared/`.
    #[cfg(unix)]
    pub fn with_shared() -> Self {
        let (sandbox, shared) = (Self::new(), repository().join("../shared"));
        assert!(shared.is_dir(), "this test needs {}", shared.display());
        std::os::unix::fs::symlink(shared, sandbox.path("shared")).unwrap();
        sandbox
    }

    /// Without this, the hub is switched off.
    pub fn with_hub(endpoint: &str) -> Self {
        Self { hub: Hub::Mock(endpoint.into()), ..Self::new() }
    }

    pub fn with_real_hub() -> Self {
        Self { hub: Hub::Real, ..Self::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = self.json(name);
        edit(&mut value);
        self.write(name, value.to_string());
    }

    /// The weights in a run's `model/`, as one list.
    pub fn weight_values(&self, run: &str) -> Vec<f64> {
        let file = self.weights(run);
        let header = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
        file[8 + header..]
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| f32::from_le_bytes(bytes).into())
            .collect()
    }

    /// The bytes of the weights in a run's `model/`.
    pub fn weights(&self, run: &str) -> Vec<u8> {
        self.read(&format!("{run}/model/model.safetensors"))
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `kiln`, with the words of `line` as its arguments.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_kiln"));
        command.args(line.split_whitespace());
        command
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.current_dir(self.folder.path()).env("KILN_CACHE", self.path("cache"));
        match &self.hub {
            Hub::Real => return command,
            Hub::Mock(endpoint) => command
                .env("HF_ENDPOINT", endpoint)
                .env("NO_PROXY", "127.0.0.1")
                .env_remove("HF_HUB_OFFLINE"),
            Hub::Off => command.env("HF_HUB_OFFLINE", "1"),
        };
        command.env("HF_HOME", self.path("hf"));
        for inherited in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN"] {
            command.env_remove(inherited);
        }
        command
    }

    /// The output of a script in `tests/peer` that succeeds. It finds hub models where kiln cached them.
    pub fn python(&self, python: &str, script: &str, arguments: &[&str]) -> Vec<u8> {
        let script = repository().join("tests/peer").join(script);
        let output = self
            .program(python)
            .env("HF_HUB_OFFLINE", "1")
            .arg(script)
            .args(arguments)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", stderr(&output));
        output.stdout
    }

    /// What the function `action` of a script returns.
    pub fn ask(&self, script: &str, action: &str, arguments: Value) -> Value {
        serde_json::from_slice(&self.python("python3", script, &[action, &arguments.to_string()]))
            .unwrap()
    }

    pub fn run(&self, line: &str) -> Value {
        result_of(&mut self.command(line))
    }

    /// Asserts that a command ends with `status`, and with an error that has each of `parts`.
    pub fn fails(&self, line: &str, status: i32, parts: &[&str]) {
        let output = self.command(line).output().unwrap();
        let messages = stderr(&output);
        assert_eq!(output.status.code(), Some(status), "kiln {line}\n{messages}");
        let (_, error) = messages.split_once("error: ").expect(&messages);
        for part in parts {
            assert!(error.contains(part), "kiln {line}\n{part:?} is not in: {error}");
        }
    }

    /// The `field` of each line of `split` in a run's `metrics.jsonl`.
    pub fn metric(&self, run: &str, split: &str, field: &str) -> Vec<f64> {
        let text = self.text(&format!("{run}/metrics.jsonl"));
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["split"] == split).map(|line| number(&line[field])).collect()
    }

    /// A run's losses in training, and then in validation.
    pub fn losses(&self, run: &str) -> Vec<f64> {
        ["train", "valid"].map(|split| self.metric(run, split, "loss")).concat()
    }

    /// The bytes of a run's metrics so far.
    pub fn logged(&self, run: &str) -> u64 {
        self.path(&format!("{run}/metrics.jsonl")).metadata().map_or(0, |file| file.len())
    }

    /// Trains `tiny.toml` in the folder `run`, and returns the loss of each step.
    pub fn train_tiny(&self, run: &str, changes: &str) -> Vec<f64> {
        self.run(&format!("train tiny.toml out={run} {changes}"));
        self.metric(run, "train", "loss")
    }
}

/// The JSON result of a command that succeeds.
pub fn result_of(command: &mut Command) -> Value {
    serde_json::from_str(&output_of(command.arg("--json"))).unwrap()
}

/// The standard output of a command that succeeds.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}\n{}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

/// Waits until `is_so`. The limit only turns a hang into a failure.
#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(180), "never: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[cfg(unix)]
pub fn signal(process: impl std::fmt::Display, name: &str) {
    output_of(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]));
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub fn numbers(values: &Value) -> Vec<f64> {
    values.as_array().unwrap().iter().map(number).collect()
}

pub fn widened<const D: usize>(tensor: burn::tensor::Tensor<D>) -> Vec<f64> {
    kiln_ops::HostValues::of(tensor).iter().map(|&value| value.into()).collect()
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Asserts that 200 losses in bf16 are each within 1% of those in f32, and not the very same.
#[track_caller]
pub fn assert_bf16_follows(rounded: &[f64], exact: &[f64]) {
    let ratios: Vec<_> = rounded.iter().zip(exact).map(|(a, b)| a / b).collect();
    assert_close(&ratios, &[1.0; 200], 0.01, "bf16 over f32");
    assert!(rounded != exact);
}

#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    assert!(!expected.is_empty() && actual.len() == expected.len(), "{what}: lengths differ");
    for (index, (a, b)) in actual.iter().zip(expected).enumerate() {
        assert!((a - b).abs() <= tolerance, "{what}, value {index}: {a} is not {b}");
    }
}

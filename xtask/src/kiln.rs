//! Builds `kiln` with the backends that this machine can use, and runs it.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

/// `cargo build` or `cargo run`, for the `kiln` command.
pub fn cargo(action: &str) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.args([action, "--release", "--locked", "--package", "kiln-cli", "--manifest-path"]);
    cargo.arg(crate::root().join("Cargo.toml"));
    cargo
}

/// The cargo features in `KILN_FEATURES`, if it is set.
pub fn chosen_features() -> Option<Vec<String>> {
    let list = std::env::var("KILN_FEATURES").ok()?;
    Some(vec!["--no-default-features".into(), format!("--features={list}")])
}

/// Leaves out the GPU backends where they are of no use. They double the time of a first build.
pub fn features(arguments: &[String]) -> Vec<String> {
    let needs_gpu = may_have_gpu() || arguments.iter().any(|argument| names_gpu(argument));
    let by_need = || Vec::from_iter((!needs_gpu).then(|| "--no-default-features".into()));
    chosen_features().unwrap_or_else(by_need)
}

/// Builds `kiln`, and returns its path.
pub fn build(features: Vec<String>) -> Result<PathBuf, ExitCode> {
    crate::run(cargo("build").args(features))?;
    Ok(crate::target().join("release/kiln").with_extension(std::env::consts::EXE_EXTENSION))
}

pub fn run(arguments: &[String]) -> Result<(), ExitCode> {
    let mut cargo = cargo("run");
    cargo.args(features(arguments)).arg("--").args(arguments);

    // kiln takes this process's place, so that signals reach it and it can save before it stops.
    #[cfg(unix)]
    {
        let cause = std::os::unix::process::CommandExt::exec(&mut cargo);
        Err(crate::cannot_start(&cargo, cause))
    }
    #[cfg(not(unix))]
    crate::run(&mut cargo)
}

/// Linux shows its GPUs as device files: NVIDIA's, WSL's, and any other's.
fn may_have_gpu() -> bool {
    let mut others = std::fs::read_dir("/dev/dri").into_iter().flatten().flatten();
    !cfg!(target_os = "linux")
        || ["/dev/nvidiactl", "/dev/dxg", "/proc/driver/nvidia"]
            .iter()
            .any(|path| Path::new(path).exists())
        || others.any(|entry| entry.file_name().to_string_lossy().starts_with("renderD"))
}

/// Whether `argument` puts a GPU in `devices`, or is a recipe file or a run that does.
fn names_gpu(argument: &str) -> bool {
    let sets_gpu = |line: &str| {
        let setting = line.split('#').next().unwrap_or(line).trim().to_lowercase();
        setting.starts_with("devices") && (setting.contains("cuda") || setting.contains("wgpu"))
    };
    let path = Path::new(argument);
    let file =
        std::fs::read_to_string(if path.is_dir() { path.join("config.toml") } else { path.into() });
    sets_gpu(argument) || file.is_ok_and(|text| text.lines().any(sets_gpu))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_device_list_asks_for_the_gpu_backends() {
        assert!(names_gpu("devices=cpu,wgpu") && names_gpu("devices=CUDA:1"));
        assert!(!names_gpu("devices=cpu") && !names_gpu("out=runs/cuda") && !names_gpu("demo"));
    }
}

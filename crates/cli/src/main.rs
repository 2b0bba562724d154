//! The `kiln` command.

mod arguments;
mod commands;
mod comparison;
mod decoder;
mod encoder;
mod language_model;
mod page;
mod progress;
mod record;
mod report;
mod settings;
mod workload;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use kiln_hub::{Error, Result, mute_notes, note};
use kiln_train::Cluster;

use crate::arguments::{Arguments, Command, completions};
use crate::commands::Stage;
use crate::report::Report;

/// Backs large tensors with huge pages, and keeps freed ones for the next step.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn execute(arguments: &Arguments, cluster: Cluster) -> Result<Report> {
    let stage = Stage { cluster, dashboard: !arguments.json && cluster.is_alone() };
    match &arguments.command {
        Command::Train { recipe, changes } => commands::train(recipe, changes, stage),
        Command::Resume { run, changes } => commands::resume(run, changes, stage),
        Command::Report { runs } => commands::report(runs),
        Command::Completions { shell } => Ok(completions(*shell)),
        Command::Eval { subject, changes } => commands::eval(subject, changes),
        Command::Predict { model, file, changes } => commands::predict(model, file, changes),
        Command::Generate { model, prompt, changes } => {
            commands::generate(model, prompt, changes, !arguments.json)
        }
        Command::LrFind { recipe, changes } => commands::lr_find(recipe, changes),
        Command::Recipes { recipe } => commands::recipes(recipe.as_deref()),
        Command::Devices { check: None } => commands::devices(),
        Command::Devices { check: Some(list) } => commands::check(list.as_deref()),
    }
}

/// Prints `error`, and returns its exit status.
fn fail(error: &Error, cluster: Cluster) -> u8 {
    if cluster.is_leader() {
        note!("error: {error}");
    } else {
        // Most errors strike every rank. The leader then ends the job, and says it once.
        std::thread::sleep(Duration::from_secs(2));
        mute_notes(false);
        note!("error: rank {}: {error}", cluster.world.rank);
    }
    if matches!(error, Error::Input(_)) { 2 } else { 1 }
}

/// Mesa's Vulkan layer for choosing a GPU asks Wayland, which prints errors where there is no desktop.
#[allow(unsafe_code)]
fn spare_wayland() {
    let is_unset = |name| std::env::var_os(name).is_none();
    if ["XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"].into_iter().all(is_unset) {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

fn main() -> ExitCode {
    const INTERRUPTED: u8 = 130;
    spare_wayland();
    let arguments = Arguments::parse();
    let trains = matches!(arguments.command, Command::Train { .. } | Command::Resume { .. });
    let cluster = match if trains { Cluster::join() } else { Ok(Cluster::ALONE) } {
        Ok(cluster) => cluster,
        Err(error) => return fail(&error, Cluster::ALONE).into(),
    };
    mute_notes(!cluster.is_leader());
    let outcome = std::panic::catch_unwind(|| {
        let report = execute(&arguments, cluster)?;
        if cluster.is_leader() {
            report.print(arguments.json)?;
        }
        Ok(report.is_interrupted)
    });
    let status = match outcome {
        Ok(Ok(false)) => 0,
        Ok(Ok(true)) => INTERRUPTED,
        Ok(Err(error)) => fail(&error, cluster),
        // The panic has printed its own message.
        Err(_) => 1,
    };
    cluster.leave(Some(status).filter(|status| ![0, INTERRUPTED].contains(status)));
    status.into()
}

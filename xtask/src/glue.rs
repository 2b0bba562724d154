//! A sweep over GLUE's tasks and seeds, which goes on where it was stopped.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use crate::{fail, kiln, run};

const TASKS: &str = "cola,sst2,mrpc,stsb,qqp,mnli,qnli,rte,wnli";
/// These may change in the middle of a sweep.
const HARDWARE: [&str; 4] = ["devices=", "shares=", "micro_batch=", "recompute="];

pub fn sweep(arguments: &[String]) -> Result<(), ExitCode> {
    let binary = kiln::build(kiln::features(arguments))?;
    sweep_with(arguments, |words| run(Command::new(&binary).args(words)))
}

fn sweep_with(
    arguments: &[String],
    mut kiln: impl FnMut(&[&str]) -> Result<(), ExitCode>,
) -> Result<(), ExitCode> {
    let mut changes: Vec<_> = arguments.iter().map(String::as_str).collect();
    let mut take = |key: &str| {
        changes.extract_if(.., |word| word.starts_with(key)).last().map(|word| &word[key.len()..])
    };
    let (tasks, folder) =
        (take("tasks=").unwrap_or(TASKS).to_lowercase(), take("out=").unwrap_or("runs/glue"));
    let seeds = take("seeds=").or(take("seed=")).unwrap_or("1");
    if let Some(task) = tasks.split(',').find(|task| !TASKS.split(',').any(|known| known == *task))
    {
        return Err(fail(2, format!("tasks has {task:?}. List some of {TASKS}.")));
    }
    if let Some(seed) = seeds.split(',').find(|seed| seed.parse::<u64>().is_err()) {
        return Err(fail(2, format!("seeds has {seed:?}. List whole numbers, as in seeds=1,2,3.")));
    }
    let (hardware, settings): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|word| HARDWARE.iter().any(|key| word.starts_with(key)));
    keep_settings(folder.as_ref(), &settings)?;

    let mut runs = Vec::new();
    for (task, seed) in
        tasks.split(',').flat_map(|task| seeds.split(',').map(move |seed| (task, seed)))
    {
        let run = format!("{folder}/{task}-{seed}");
        let has = |file: &str| Path::new(&run).join(file).exists();
        if has("result.json") {
            eprintln!("{run} is finished");
        } else if has("config.toml") {
            kiln(&[&["resume", &run][..], &hardware].concat())?;
        } else {
            let own = ["train", task, &format!("seed={seed}"), &format!("out={run}")];
            kiln(&[&own[..], &settings, &hardware].concat())?;
        }
        runs.push(run);
    }
    let page = format!("out={folder}/report.html");
    kiln(&Vec::from_iter(["report", &page].into_iter().chain(runs.iter().map(String::as_str))))
}

/// Refuses other settings than those of the runs that `folder` has, which would be taken as theirs.
fn keep_settings(folder: &Path, settings: &[&str]) -> Result<(), ExitCode> {
    let (path, own) = (folder.join("settings.txt"), settings.join(" "));
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let has_runs = entries.any(|entry| entry.path().join("config.toml").exists());
    match fs::read_to_string(&path) {
        Ok(earlier) if has_runs && earlier != own => Err(fail(
            2,
            format!(
                "{} has runs with the settings {earlier:?}. Repeat those, or choose another out=.",
                folder.display()
            ),
        )),
        _ => fs::create_dir_all(folder)
            .and_then(|()| fs::write(&path, own))
            .map_err(|cause| fail(1, format!("cannot write {}: {cause}.", path.display()))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finished_runs_are_skipped_and_stopped_ones_resumed() {
        let folder = std::env::temp_dir().join(format!("kiln-sweep-{}", std::process::id()));
        let sweep = |line: &str| {
            let (mut calls, name) = (Vec::new(), folder.to_str().unwrap());
            let words = line.split(' ').map(String::from).chain([format!("out={name}")]);
            let outcome = sweep_with(&Vec::from_iter(words), |words| {
                calls.push(words.join(" ").replace(name, "F"));
                Ok(())
            });
            outcome.map(|()| calls).ok()
        };
        assert_eq!(sweep("tasks=rte lr=1").unwrap()[0], "train rte seed=1 out=F/rte-1 lr=1");
        for (run, file) in
            [("rte-1", "config.toml"), ("rte-1", "result.json"), ("rte-2", "config.toml")]
        {
            fs::create_dir_all(folder.join(run))
                .and_then(|()| fs::write(folder.join(run).join(file), ""))
                .unwrap();
        }
        let expected = [
            "resume F/rte-2 devices=cpu",
            "train rte seed=3 out=F/rte-3 lr=1 devices=cpu",
            "report out=F/report.html F/rte-1 F/rte-2 F/rte-3",
        ];
        assert_eq!(sweep("tasks=RTE seeds=1,2,3 lr=1 devices=cpu").unwrap(), expected);
        assert!(
            ["tasks=rte lr=2", "tasks=rtf lr=1", "seeds=a lr=1"]
                .iter()
                .all(|line| sweep(line).is_none())
        );
        fs::remove_dir_all(&folder).unwrap();
    }
}

//! `kiln train` and `kiln resume`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::HumanCount;
use kiln_datasets::Split;
use kiln_hub::{Result, Vocabulary, files, note, refuse};
use kiln_train::{Batches, Checkpoint, Outcome, Placement, Plan, Purpose, Run, Task, Team};
use kiln_transformer_xl::TransformerXl;
use serde_json::json;

use super::eval::score;
use super::{announce, settings_of_run};
use crate::language_model::corpus::Corpus;
use crate::language_model::segments::Segments;
use crate::language_model::{self, LanguageModelling, PERPLEXITY, SCORES};
use crate::report::Report;
use crate::settings::{Layer, Settings};

/// What may change when a run resumes. Anything else would make it another run.
const RESUMABLE: [&str; 11] = [
    "devices",
    "shares",
    "micro_batch",
    "precision",
    "steps",
    "epochs",
    "eval_every",
    "save_every",
    "keep",
    "data",
    "valid",
];

pub fn train(recipe: &str, changes: &[String], dashboard: bool) -> Result<Report> {
    let (layer, changes) = (Layer::recipe(recipe)?, Layer::changes(changes)?);
    let settings = Settings::with_model(layer, changes.clone())?;
    if let Some(folder) = &settings.out {
        Run::check_free(folder)?;
    }
    let job = Job::prepare(settings, &changes, None, None)?;
    let run = Run::create(&job.settings.out.clone().unwrap_or_else(|| new_folder(recipe)))?;
    job.task.vocabulary.save(run.folder())?;
    job.execute(run, dashboard)
}

pub fn resume(folder: &Path, changes: &[String], dashboard: bool) -> Result<Report> {
    let changes = Layer::changes(changes)?;
    // Shares belong to the device list that they were given with.
    let stored =
        settings_of_run(folder)?.without(|key| key == "shares" && changes.get("devices").is_some());
    let is_fixed = |key: &&str| {
        !RESUMABLE.contains(key)
            && !key.starts_with("eval.test.")
            && changes.get(key) != stored.get(key)
    };
    if let Some(key) = changes.keys().find(is_fixed) {
        refuse!(
            "{key} cannot change when a run resumes; these can: {} and eval.test.*. To go on from its weights, start a new run with model={}.",
            RESUMABLE.join(", "),
            folder.display()
        );
    }
    let settings = Settings::layered([stored, changes.clone()])?;
    let run = Run::open(folder)?;
    let vocabulary = Vocabulary::read(&folder.join(Vocabulary::FILE))?;
    let job = Job::prepare(settings, &changes, Some(vocabulary), run.latest_checkpoint()?)?;
    match &job.checkpoint {
        Some(checkpoint) => note!("resuming after step {}", checkpoint.step()),
        None => note!("there is no complete checkpoint, so the run starts again from step 0"),
    }
    job.execute(run, dashboard)
}

/// `runs/RECIPE-TIME`, numbered if several runs start in one second.
fn new_folder(recipe: &str) -> PathBuf {
    let recipe = Path::new(recipe).file_stem().unwrap_or_default().to_string_lossy();
    let name = format!("runs/{recipe}-{}", chrono::Local::now().format("%Y%m%d-%H%M%S"));
    let numbered = (2..).map(|number| format!("{name}-{number}"));
    let is_claimed = |name: &String| match std::fs::create_dir_all("runs")
        .and_then(|()| std::fs::create_dir(name))
    {
        Err(cause) => {
            cause.kind() != std::io::ErrorKind::AlreadyExists || !Path::new(name).exists()
        }
        Ok(()) => true,
    };
    // Another failure than a taken name is reported by `Run::create`.
    [name.clone()].into_iter().chain(numbered).find(is_claimed).unwrap_or_default().into()
}

/// A run that has passed every check, and has written nothing yet.
struct Job {
    settings: Settings,
    placement: Placement,
    plan: Plan,
    task: LanguageModelling,
    test: Option<Segments>,
    team: Team<TransformerXl>,
    checkpoint: Option<Checkpoint>,
}

impl Job {
    fn prepare(
        mut settings: Settings,
        changes: &Layer,
        vocabulary: Option<Vocabulary>,
        checkpoint: Option<Checkpoint>,
    ) -> Result<Self> {
        let placement = settings.placement()?;
        let corpus = Corpus::new(&settings)?;
        let splits = corpus.splits(if vocabulary.is_some() {
            vocabulary
        } else {
            corpus.given_vocabulary()?
        })?;
        let config = language_model::architecture(&settings, changes, &splits.vocabulary)?;
        if corpus.is_synthetic() {
            note!(
                "data: a seeded synthetic song, not real text: each line of random words is sung four times"
            );
        }
        let (tokens, words) =
            (HumanCount(splits.train.count() as u64), HumanCount(config.vocab_size as u64));
        note!("data: {tokens} training tokens, {words} words, from {}", splits.train.name());

        let segments = |tokens, split| {
            let segments = Segments::new(tokens, split, settings.protocol(split)?, &config)?;
            let purpose =
                if split == Split::Test { Purpose::Evaluation } else { Purpose::Training };
            placement
                .check_memory(config.parameters() as u64, purpose, &segments)
                .map(|()| segments)
        };
        let task = LanguageModelling {
            vocabulary: splits.vocabulary,
            train: segments(splits.train, Split::Train)?,
            valid: splits.valid.map(|tokens| segments(tokens, Split::Valid)).transpose()?,
        };
        let test = splits.test.map(|tokens| segments(tokens, Split::Test)).transpose()?;
        let plan = settings.plan(task.train.count(), task.scores());

        // A checkpoint replaces every weight, so the model that the run started from may be gone.
        let start = settings.model.as_ref().filter(|_| checkpoint.is_none());
        let model = language_model::model(&config, start.map(Path::new), settings.seed)?;
        if let Some(checkpoint) = &checkpoint {
            checkpoint.check(&task, &model).map_err(|error| match changes.get("eval_every") {
                Some(_) => error.reworded(|cause| {
                    format!("{cause} If part of the data is held out for validation, eval_every cannot change to or from 0.")
                }),
                None => error,
            })?;
            if checkpoint.step() > plan.schedule.steps {
                refuse!(
                    "steps is {}, and the run has done {}. Set it to that or more.",
                    plan.schedule.steps,
                    checkpoint.step()
                );
            }
        }
        let team = language_model::team(model, &placement)?;
        settings.arch = config;
        Ok(Self { settings, placement, plan, task, test, team, checkpoint })
    }

    fn execute(self, run: Run, dashboard: bool) -> Result<Report> {
        let Self { settings, placement, plan, task, test, team, checkpoint } = self;
        files::write_text(
            &run.folder().join(Run::SETTINGS),
            &settings.resolved(&plan, placement.precision())?,
        )?;
        let parameters = settings.arch.parameters() as u64;
        note!("model: Transformer-XL, {} parameters", HumanCount(parameters));
        announce(&placement);
        let most =
            team.micro_batches(&task.train).into_iter().max().unwrap_or(1).min(settings.batch);
        let (steps, folder) =
            (HumanCount(plan.schedule.steps as u64), run.folder().display().to_string());
        note!(
            "training: {steps} steps of {} × {} tokens, at most {most} lanes a pass, in {folder}",
            settings.batch,
            settings.seq_len
        );

        let (task, run) = (Arc::new(task), Arc::new(run));
        let outcome =
            kiln_train::train(task.clone(), team, plan, run.clone(), checkpoint, dashboard)?;
        let mut report = summary(&outcome);
        report.set("parameters", parameters);
        // Without a test split, the validation split serves to compare memory with none.
        let valid = task.valid.as_ref().filter(|_| settings.eval.without_memory);
        let last = test
            .as_ref()
            .map(|test| (Split::Test, test))
            .or(valid.map(|valid| (Split::Valid, valid)));
        if let Some((split, segments)) = last.filter(|_| !outcome.is_interrupted) {
            let best = language_model::model(&settings.arch, Some(&run.model_folder()), 0)?;
            let (scores, totals) =
                score(&mut language_model::team(best, &placement)?, segments, split, &settings);
            if split == Split::Test {
                run.log_scores(
                    "test",
                    outcome.best.as_ref().map_or(outcome.step, |best| best.step),
                    &SCORES,
                    &totals,
                )?;
            }
            report.nest(&split.to_string(), scores);
        }
        report.set("run", folder.as_str());
        report.say(match outcome.is_interrupted {
            true => format!("stopped and saved. Go on with: kiln resume {folder}"),
            false => format!("run: {folder}"),
        });
        Ok(report)
    }
}

fn summary(outcome: &Outcome) -> Report {
    let mut report = Report::default();
    report.is_interrupted = outcome.is_interrupted;
    report.set("steps", outcome.step);
    report.set("interrupted", outcome.is_interrupted);
    report.set("loss", outcome.loss);
    report.set("tokens_per_second", outcome.tokens_per_second);
    let loss = outcome.loss.map(|loss| format!(", last loss {loss:.4}")).unwrap_or_default();
    let speed = outcome
        .tokens_per_second
        .map(|speed| format!(", {} tokens a second", HumanCount(speed as u64)));
    report.say(format!(
        "trained {} steps{loss}{}",
        HumanCount(outcome.step as u64),
        speed.unwrap_or_default()
    ));
    if let Some(best) = &outcome.best {
        let perplexity = best.scores.get(PERPLEXITY.name).unwrap_or(&f64::INFINITY);
        report.say(format!("best valid perplexity: {perplexity:.2}, at step {}", best.step));
        let mut valid = json!(best.scores);
        valid["step"] = json!(best.step);
        report.set("valid", valid);
    }
    report
}

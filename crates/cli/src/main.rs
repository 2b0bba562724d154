//! The `kiln` command.

mod commands;
mod decoder;
mod encoder;
mod language_model;
mod report;
mod settings;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use kiln_hub::{Error, Result, note};

use crate::report::Report;

/// Backs large tensors with huge pages, and keeps freed ones for the next step.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "Examples:
  kiln train demo
  kiln train wt103 devices=cuda:0,cuda:1 out=runs/base
  kiln train mrpc
  kiln train classify data=reviews.csv out=runs/reviews
  kiln predict runs/reviews new.csv
  kiln train gpt2 data=notes.txt out=runs/notes
  kiln generate runs/notes 'Dear diary,' temperature=0.8
  kiln resume runs/base
  kiln eval runs/base eval.mem_len=1000
  kiln recipes wt103 > mine.toml";

/// Trains BERT, RoBERTa, GPT-2 and Transformer-XL on any devices, with the same result on all of them.
#[derive(Parser)]
#[command(name = "kiln", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object; for predict, one a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model
    Train {
        /// A name from `kiln recipes`, or a TOML file
        recipe: String,
        /// Changes to the recipe; `kiln recipes RECIPE` shows every key
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Continue a run from its latest checkpoint
    Resume {
        /// The run's folder
        run: PathBuf,
        /// Changes to where it runs, how long, and how often it validates and saves
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Score a run's model, or model= under a recipe's protocol
    Eval {
        /// A run's folder, or a recipe
        #[arg(value_name = "RECIPE|RUN")]
        subject: String,
        /// Changes such as data=, eval.split= and eval.mem_len=
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Label each row of a file with a classifier
    Predict {
        /// A run's folder, a Hugging Face folder or a hub name
        model: String,
        /// CSV, TSV, JSON Lines, parquet, or a .txt file with a text on each line
        file: PathBuf,
        /// Changes such as text=, text_pair= and devices=
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Continue a text with GPT-2 or Transformer-XL
    Generate {
        /// A run's folder, a Hugging Face folder or a hub name
        model: String,
        /// The text to continue
        #[arg(allow_hyphen_values = true)]
        prompt: String,
        /// tokens= (100), temperature= (0: the likeliest token), top_k=, top_p=, seed=, devices=, precision=
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Try rising learning rates, and suggest one; no weights are saved
    LrFind {
        /// A name from `kiln recipes`, or a TOML file
        recipe: String,
        /// Changes to the recipe; steps=, find.from= and find.to= set the search
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// List the recipes, or print one as commented TOML
    Recipes {
        /// The recipe to print
        recipe: Option<String>,
    },
    /// List this machine's devices
    Devices {
        /// Run every kernel against its reference, on all devices or on a list such as cuda:0,cpu
        #[arg(long, value_name = "LIST")]
        check: Option<Option<String>>,
    },
}

fn execute(arguments: &Arguments) -> Result<Report> {
    let dashboard = !arguments.json;
    match &arguments.command {
        Command::Train { recipe, changes } => commands::train(recipe, changes, dashboard),
        Command::Resume { run, changes } => commands::resume(run, changes, dashboard),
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

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = std::panic::catch_unwind(|| {
        let report = execute(&arguments)?;
        report.print(arguments.json).map(|()| report.is_interrupted)
    });
    ExitCode::from(match outcome {
        Ok(Ok(false)) => 0,
        Ok(Ok(true)) => 130,
        Ok(Err(error)) => {
            note!("error: {error}");
            if matches!(error, Error::Input(_)) { 2 } else { 1 }
        }
        // The panic has printed its own message.
        Err(_) => 1,
    })
}

//! The command line, its help and its completions.

use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand, ValueHint};
use clap_complete::Shell;

use crate::report::Report;
use crate::settings::RECIPES;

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
  kiln report runs/base runs/other
  kiln recipes wt103 > mine.toml";

/// Trains BERT, RoBERTa, GPT-2 and Transformer-XL on any devices, with the same result on all of them.
#[derive(Parser)]
#[command(name = "kiln", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON object; for predict, one a line
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model
    #[command(
        after_help = "Examples:\n  kiln train demo\n  kiln train mrpc seed=2 out=runs/mrpc-2\n  kiln train classify data=reviews.csv patience=2"
    )]
    Train {
        /// A name from `kiln recipes`, or a TOML file
        recipe: String,
        /// Changes to the recipe; `kiln recipes RECIPE` shows every key
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Continue a run from its latest checkpoint
    #[command(
        after_help = "Examples:\n  kiln resume runs/base\n  kiln resume runs/base devices=cuda:0 steps=300000"
    )]
    Resume {
        /// The run's folder
        #[arg(value_hint = ValueHint::DirPath)]
        run: PathBuf,
        /// Changes such as devices=, precision=, steps=, patience=, eval_every=, save_every= and profile=
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Score a run's model, or model= under a recipe's protocol
    #[command(
        after_help = "Examples:\n  kiln eval runs/base eval.split=valid\n  kiln eval gpt2 data=notes.txt eval.stride=512"
    )]
    Eval {
        /// A run's folder, or a recipe
        #[arg(value_name = "RECIPE|RUN")]
        subject: String,
        /// Changes such as data=, eval.split= and eval.mem_len=
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Label each row of a file with a classifier
    #[command(after_help = "Examples:\n  kiln predict runs/reviews new.csv --json")]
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
    #[command(
        after_help = "Examples:\n  kiln generate openai-community/gpt2 'Dear diary,' temperature=0.8"
    )]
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
    #[command(after_help = "Examples:\n  kiln lr-find classify data=reviews.csv optimizer=lamb")]
    LrFind {
        /// A name from `kiln recipes`, or a TOML file
        recipe: String,
        /// Changes to the recipe; steps=, find.from= and find.to= set the search
        #[arg(value_name = "KEY=VALUE")]
        changes: Vec<String>,
    },
    /// Write a page about a run, or compare several, with mean and spread over seeds
    #[command(
        after_help = "Examples:\n  kiln report runs/base\n  kiln report runs/mrpc-* out=mrpc.html"
    )]
    Report {
        /// Runs' folders, and perhaps out=FILE
        #[arg(value_name = "RUN", required = true, value_hint = ValueHint::DirPath)]
        runs: Vec<String>,
    },
    /// List the recipes, or print one as commented TOML
    #[command(after_help = "Examples:\n  kiln recipes\n  kiln recipes wt103 > mine.toml")]
    Recipes {
        /// The recipe to print
        recipe: Option<String>,
    },
    /// List this machine's devices
    #[command(after_help = "Examples:\n  kiln devices\n  kiln devices --check cuda:0")]
    Devices {
        /// Run every kernel against its reference, on all devices or on a list such as cuda:0,cpu
        #[arg(long, value_name = "LIST")]
        check: Option<Option<String>>,
    },
    /// Print a shell's completions
    #[command(after_help = "Examples:\n  source <(kiln completions bash)")]
    Completions {
        /// The shell to complete for
        shell: Shell,
    },
}

pub fn completions(shell: Shell) -> Report {
    // Only here are the recipes a closed list: a file is one too.
    let recipes = || RECIPES.map(|(name, _)| name);
    let listing = |command: clap::Command| {
        command.mut_args(|one| match one.get_id() == "recipe" {
            true => one.value_parser(recipes()),
            false => one,
        })
    };
    let (mut script, mut report) = (Vec::new(), Report::default());
    clap_complete::generate(
        shell,
        &mut Arguments::command().mut_subcommands(listing),
        "kiln",
        &mut script,
    );
    let script = String::from_utf8_lossy(&script);
    report.say(&*script);
    report.set("script", script);
    report
}

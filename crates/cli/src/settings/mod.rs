//! A run's settings, layered from a recipe, a model's own configuration and the command line.

mod data;
mod family;
mod keys;
mod kind;
mod layer;
mod protocol;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kiln_hub::{Error, Folder, Result, refuse};
use kiln_train::{
    Cluster, Hardware, Optimizer, Placement, Plan, Precision, Rule, Saving, Schedule, Score, Shape,
    choose_precision,
};
use serde::{Deserialize, Serialize};

pub use self::family::{Architecture, Family};
pub use self::layer::{Layer, RECIPES};
pub use self::protocol::{Evaluation, Protocol};

const SAVE_PERIOD: Duration = Duration::from_secs(600);

/// `keys.rs` says what each field means, and has checked its value.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings<A> {
    pub description: Option<String>,
    pub task: String,
    pub model: Option<String>,
    pub dataset: Dataset,
    pub data: Option<PathBuf>,
    pub valid: Option<PathBuf>,
    pub vocab: Option<PathBuf>,
    pub tokenizer: Option<String>,
    pub text: Option<String>,
    pub text_pair: Option<String>,
    pub label: Option<Vec<String>>,
    pub labels: Option<Vec<String>>,
    pub problem: Option<String>,
    pub mask_rate: f64,
    pub out: Option<PathBuf>,
    devices: String,
    pub shares: Option<Shares>,
    precision: String,
    pub batch: usize,
    micro_batch: Option<usize>,
    recompute: bool,
    profile: Option<bool>,
    pub seq_len: usize,
    mem_len: Option<usize>,
    steps: Option<usize>,
    epochs: Option<f64>,
    pub seed: u64,
    optimizer: OptimizerName,
    lr: f64,
    schedule: ScheduleName,
    warmup: f64,
    weight_decay: f64,
    clip: f64,
    beta1: f64,
    beta2: f64,
    epsilon: Option<f64>,
    eval_every: Option<usize>,
    save_every: Option<usize>,
    keep: usize,
    best_by: Option<String>,
    patience: Option<usize>,
    #[serde(default)]
    pub arch: A,
    #[serde(default)]
    pub eval: Evaluation,
    pub find: Search,
    #[serde(default)]
    pub published: Published,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Dataset {
    #[serde(rename = "wikitext-103")]
    WikiText103,
    #[serde(rename = "wikitext-2")]
    WikiText2,
    #[serde(rename = "synthetic")]
    Synthetic,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Shares {
    Given(Vec<f64>),
    /// `auto`.
    Measured(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OptimizerName {
    Adam,
    AdamW,
    Lamb,
    Sgd,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ScheduleName {
    Constant,
    Linear,
    Cosine,
}

/// The rates of `kiln lr-find`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Search {
    pub from: f64,
    pub to: f64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Published {
    pub perplexity: Option<f64>,
    accuracy: Option<f64>,
    f1: Option<f64>,
    matthews: Option<f64>,
    pearson: Option<f64>,
    spearman: Option<f64>,
    pub source: Option<String>,
}

impl Published {
    /// The scores, and then their source.
    pub fn of_classifier(&self) -> Option<String> {
        let Self { accuracy, f1, matthews, pearson, spearman, .. } = *self;
        let names = ["accuracy", "f1", "matthews", "pearson", "spearman"];
        let scores = names.into_iter().zip([accuracy, f1, matthews, pearson, spearman]);
        let scores = scores.filter_map(|(name, value)| Some(format!("{name} {:.4}", value?)));
        let parts: Vec<_> = scores.chain(self.source.clone()).collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}

impl<A: Architecture> Settings<A> {
    /// `recipe`, then the configuration of its or the command line's `model`, then `changes`.
    pub fn with_model(recipe: Layer, changes: Layer) -> Result<Self> {
        if changes.get("model").is_none() && A::SIZES.iter().any(|key| changes.get(key).is_some()) {
            let has_tokenizer = recipe.get("tokenizer").is_some();
            let recipe = recipe.without(|key| has_tokenizer && key == "model");
            return Self::layered([recipe.renamed(&[("model", "tokenizer")]), changes]);
        }
        let Some(model) =
            changes.get("model").or(recipe.get("model")).and_then(|name| name.as_str())
        else {
            return Self::layered([recipe, changes]);
        };
        let own = A::read(&Folder::find(model)?).and_then(|config| Layer::of("arch.", &config));
        // A recipe that names the model itself, as a run's config.toml does, means its `arch` too.
        let is_replaced = changes.get("model").is_some();
        Self::layered([
            own?,
            recipe.without(|key| is_replaced && (key.starts_with("arch.") || key == "tokenizer")),
            changes,
        ])
    }

    /// The defaults, then each of `layers`.
    pub fn layered(layers: impl IntoIterator<Item = Layer>) -> Result<Self> {
        let mut all = Layer::defaults(A::FAMILY)?;
        for layer in layers {
            for name in layer.keys() {
                let families = keys::find(name)?.families;
                if !families.contains(&A::FAMILY) {
                    let owners: Vec<_> = families.iter().map(|family| family.models()).collect();
                    let owners = if owners.is_empty() {
                        "`kiln generate`".into()
                    } else {
                        owners.join(" and ")
                    };
                    refuse!(
                        "{name} is a key of {owners}, and this recipe is for {}. `kiln recipes RECIPE` shows its keys.",
                        A::FAMILY.models()
                    );
                }
            }
            // `steps` overrides `epochs`, but not those of a later layer; `arch.mem_len` likewise.
            for (stronger, weaker) in [("steps", "epochs"), ("mem_len", "arch.mem_len")] {
                all = all.without(|key| key == stronger && layer.get(weaker).is_some());
            }
            all.0.extend(layer.0);
        }
        let build = || {
            let mut builder = config::Config::builder();
            for (key, value) in all.0 {
                let targets = if key == "dropout" { A::DROPOUTS } else { &[key] };
                for &target in targets {
                    let value = config::Value::deserialize(value.clone());
                    builder = builder.set_override(
                        target,
                        value.map_err(|cause| config::ConfigError::Foreign(cause.into()))?,
                    )?;
                }
            }
            builder.build()?.try_deserialize::<Self>()
        };
        let mut settings = build().map_err(|cause| Error::Input(cause.to_string()))?;
        if settings.warmup > 1.0 && settings.warmup.fract() != 0.0 {
            refuse!(
                "warmup is {}, and must be a whole number of steps, or a fraction below 1.",
                settings.warmup
            );
        }
        A::reconcile(&mut settings);
        Ok(settings)
    }

    /// The settings as a recipe. `shows` says which keys have their values.
    pub fn to_toml(&self, shows: impl Fn(&str) -> bool) -> Result<String> {
        Ok(Layer::of("", self)?.without(|key| !shows(key)).to_commented_toml(A::FAMILY))
    }

    /// The contents of a run's `config.toml`: nothing in it depends on the working folder, the
    /// amount of data or a default. The devices stay as given, so that `auto` moves between machines.
    pub fn resolved(&self, plan: &Plan, precision: Precision) -> Result<String> {
        let absolute =
            |path: &Path| std::path::absolute(path).map_err(|cause| Error::reading(path, cause));
        let mut settings = Self {
            out: None,
            precision: precision.name().into(),
            profile: None,
            steps: Some(plan.schedule.steps),
            epochs: None,
            eval_every: Some(plan.eval_every),
            best_by: Some(plan.best_by.name.into()),
            warmup: plan.schedule.warmup as f64,
            epsilon: Some(plan.optimizer.epsilon),
            ..self.clone()
        };
        for path in
            [&mut settings.data, &mut settings.valid, &mut settings.vocab].into_iter().flatten()
        {
            *path = absolute(path)?;
        }
        for model in [&mut settings.model, &mut settings.tokenizer]
            .into_iter()
            .flatten()
            .filter(|model| Path::new(model).exists())
        {
            *model = absolute(model.as_ref())?.display().to_string();
        }
        settings.to_toml(|_| true)
    }

    /// The settings that decide a run's results, which all its processes must share. Files may lie
    /// elsewhere on each machine, so their contents are compared instead.
    pub fn shared(&self) -> Result<BTreeMap<String, String>> {
        let own = [
            "data",
            "valid",
            "vocab",
            "model",
            "tokenizer",
            "out",
            "devices",
            "micro_batch",
            "recompute",
        ];
        Ok(Layer::of("", self)?.without(|key| own.contains(&key)).to_texts())
    }

    pub fn placement(&self) -> Result<Placement> {
        self.placement_on(self.devices_in(Cluster::ALONE)?, Cluster::ALONE)
    }

    pub fn devices_in(&self, cluster: Cluster) -> Result<Vec<Hardware>> {
        Hardware::select_in(&self.devices, cluster)
    }

    pub fn placement_on(&self, devices: Vec<Hardware>, cluster: Cluster) -> Result<Placement> {
        let own = choose_precision(Precision::named(&self.precision), &devices)?;
        let precision = if cluster.any(own == Precision::F32) { Precision::F32 } else { own };
        let shares = match &self.shares {
            Some(Shares::Given(shares)) => Some(shares.clone()),
            _ => None,
        };
        Placement::across(cluster, devices, shares, self.micro_batch, precision)
            .map(|placement| placement.with_recomputation(self.recompute))
    }

    pub fn plan(&self, steps_per_epoch: usize, scores: &[Score]) -> Result<Plan> {
        let main = scores.iter().find(|score| score.higher_is_better).unwrap_or(&Score::LOSS);
        let name = self.best_by.as_deref().unwrap_or(main.name);
        let Some(&best_by) = scores.iter().find(|score| score.name == name) else {
            let names: Vec<_> = scores.iter().map(|score| score.name).collect();
            refuse!(
                "best_by is {name}, and must be one of this task's scores: {}.",
                names.join(", ")
            );
        };
        if self.patience.is_some() && !self.evaluates() {
            refuse!(
                "patience counts validations, and eval_every=0 has none. Leave one of them out."
            );
        }
        let steps = self.steps.unwrap_or_else(|| {
            (self.epochs.unwrap_or(1.0) * steps_per_epoch as f64).ceil() as usize
        });
        let warmup =
            if self.warmup < 1.0 { (self.warmup * steps as f64).round() } else { self.warmup }
                as usize;
        let shape = match self.schedule {
            ScheduleName::Constant => Shape::Constant,
            ScheduleName::Linear => Shape::Linear,
            ScheduleName::Cosine => Shape::Cosine,
        };
        let (rule, epsilon) = match self.optimizer {
            OptimizerName::Adam => (Rule::Adam, 1e-8),
            OptimizerName::AdamW => (Rule::AdamW, 1e-8),
            OptimizerName::Lamb => (Rule::Lamb, 1e-6),
            OptimizerName::Sgd => (Rule::Sgd, 1e-8),
        };
        Ok(Plan {
            seed: self.seed,
            schedule: Schedule { peak: self.lr, warmup, steps, shape },
            optimizer: Optimizer {
                rule,
                betas: [self.beta1, self.beta2],
                epsilon: self.epsilon.unwrap_or(epsilon),
                weight_decay: self.weight_decay,
                clip: (self.clip > 0.0).then_some(self.clip),
            },
            eval_every: self.eval_every.unwrap_or(steps_per_epoch),
            best_by,
            patience: self.patience,
            profiles: self.profile == Some(true),
            saving: match self.save_every {
                None => Saving::Timed(SAVE_PERIOD),
                Some(0) => Saving::Never,
                Some(steps) => Saving::Every(steps),
            },
            keep: self.keep,
        })
    }
}

#[cfg(test)]
mod tests {
    use kiln_datasets::Split;
    use kiln_transformer_xl::Config;

    use super::*;
    use crate::workload::{Workload, for_family};

    fn settings(recipe: &str, changes: &str) -> Settings<Config> {
        read(recipe, changes)
    }

    fn read<A: Architecture>(recipe: &str, changes: &str) -> Settings<A> {
        let changes: Vec<_> = changes.split_whitespace().map(String::from).collect();
        Settings::layered([Layer::recipe(recipe).unwrap(), Layer::changes(&changes).unwrap()])
            .unwrap()
    }

    #[test]
    fn published_recipes_have_the_published_sizes_and_protocols() {
        let cases = [
            (
                "wt103",
                151_107_538,
                [(60, 150, 150, None), (10, 150, 150, None), (10, 64, 640, Some(400))],
            ),
            (
                "wt103-large",
                285_170_506,
                [(128, 384, 384, None), (10, 128, 640, None), (10, 128, 1600, Some(1000))],
            ),
        ];
        for (recipe, parameters, protocols) in cases {
            let settings = settings(recipe, "");
            assert_eq!(settings.arch.parameters(), parameters);
            for (split, expected) in
                [Split::Train, Split::Valid, Split::Test].into_iter().zip(protocols)
            {
                let Protocol { batch, seq_len, reach, .. } = settings.protocol(split).unwrap();
                assert_eq!((batch, seq_len, reach.mem_len, reach.clamp_len), expected);
                assert_eq!(reach.same_length, split == Split::Test);
            }
        }
    }

    #[test]
    fn later_settings_win() {
        let schedule =
            |changes| settings("wt103", changes).plan(70, &[Score::LOSS]).unwrap().schedule;
        assert_eq!(schedule("steps=5 steps=6").steps, 6);
        assert_eq!(schedule("epochs=2").steps, 140);
        assert_eq!(schedule("steps=9 epochs=2").steps, 9);
        assert_eq!(schedule("steps=200 warmup=0.1").warmup, 20);
        assert_eq!(schedule("steps=5 warmup=100").warmup, 100);
        let arch = settings("wt103", "dropout=0.3 arch.dropatt=0.05 arch.mem_len=7").arch;
        assert_eq!((arch.dropout, arch.dropatt, arch.mem_len), (0.3, 0.05, 7));
        assert_eq!(
            settings("wt103", "eval.mem_len=9").protocol(Split::Test).unwrap().reach.mem_len,
            9
        );
    }

    fn assert_reads_back<W: Workload>(name: &str) {
        let folder = tempfile::tempdir().unwrap();
        let print = |recipe, changes| read::<W::Arch>(recipe, changes).to_toml(|_| true).unwrap();
        let (printed, path) = (
            print(name, "shares=1,2 eval.batch=3 data=a\"b\\c#"),
            folder.path().join("recipe.toml"),
        );
        std::fs::write(&path, format!("\u{feff}{}", printed.replace('\n', "\r\n"))).unwrap();
        assert_eq!(print(path.to_str().unwrap(), ""), printed);
    }

    #[test]
    fn every_recipe_reads_back_from_its_printed_form() {
        for (name, _) in RECIPES {
            for_family!(Family::of(&[&Layer::recipe(name).unwrap()]), assert_reads_back(name));
        }
    }
}

//! A run's settings, layered from a recipe, a model's own configuration and the command line.

mod keys;
mod kind;
mod layer;

use std::path::{Path, PathBuf};
use std::time::Duration;

use kiln_datasets::Split;
use kiln_hub::{Error, Folder, Result, refuse};
use kiln_train::{
    Hardware, Optimizer, Placement, Plan, Precision, Rule, Saving, Schedule, Score, Shape,
    choose_precision,
};
use kiln_transformer_xl::Config;
use serde::{Deserialize, Serialize};

pub use self::layer::{Layer, RECIPES};

const SAVE_PERIOD: Duration = Duration::from_secs(600);
const EVALUATION_LANES: usize = 10;

/// `keys.rs` says what each field means, and has checked its value.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub description: Option<String>,
    pub model: Option<String>,
    pub dataset: Dataset,
    pub data: Option<PathBuf>,
    pub valid: Option<PathBuf>,
    pub vocab: Option<PathBuf>,
    pub out: Option<PathBuf>,
    devices: String,
    shares: Option<Vec<f64>>,
    precision: PrecisionName,
    pub batch: usize,
    micro_batch: Option<usize>,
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
    pub eval_every: usize,
    save_every: Option<usize>,
    keep: usize,
    best_by: String,
    #[serde(default)]
    pub arch: Config,
    #[serde(default)]
    pub eval: Evaluation,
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

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum PrecisionName {
    Auto,
    F32,
    Bf16,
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

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evaluation {
    split: Option<String>,
    pub without_memory: bool,
    #[serde(flatten)]
    both: PartialProtocol,
    valid: PartialProtocol,
    test: PartialProtocol,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct PartialProtocol {
    batch: Option<usize>,
    seq_len: Option<usize>,
    mem_len: Option<usize>,
    clamp_len: Option<i64>,
    same_length: Option<bool>,
}

/// How a text is cut and read.
#[derive(Clone, Copy)]
pub struct Protocol {
    pub batch: usize,
    pub seq_len: usize,
    pub reach: kiln_transformer_xl::Reach,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Published {
    pub perplexity: Option<f64>,
    pub source: Option<String>,
}

impl Settings {
    /// `recipe`, then the configuration of its or the command line's `model`, then `changes`.
    pub fn with_model(recipe: Layer, changes: Layer) -> Result<Self> {
        let Some(model) =
            changes.get("model").or(recipe.get("model")).and_then(|name| name.as_str())
        else {
            return Self::layered([recipe, changes]);
        };
        let own = Config::of(&Folder::find(model)?).and_then(|config| Layer::of("arch.", &config));
        // A recipe that names the model itself, as a run's config.toml does, means its `arch` too.
        let is_replaced = changes.get("model").is_some();
        Self::layered([
            own?,
            recipe.without(|key| is_replaced && key.starts_with("arch.")),
            changes,
        ])
    }

    /// The defaults, then each of `layers`.
    pub fn layered(layers: impl IntoIterator<Item = Layer>) -> Result<Self> {
        let mut all = Layer::defaults()?;
        for layer in layers {
            // `steps` overrides `epochs`, but not those of a later layer; `arch.mem_len` likewise.
            for (stronger, weaker) in [("steps", "epochs"), ("mem_len", "arch.mem_len")] {
                all = all.without(|key| key == stronger && layer.get(weaker).is_some());
            }
            all.0.extend(layer.0);
        }
        let build = || {
            let mut builder = config::Config::builder();
            for (key, value) in all.0 {
                let targets =
                    if key == "dropout" { &["arch.dropout", "arch.dropatt"][..] } else { &[key] };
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
        settings.arch.mem_len = *settings.mem_len.get_or_insert(settings.arch.mem_len);
        Ok(settings)
    }

    pub fn to_toml(&self) -> Result<String> {
        Ok(Layer::of("", self)?.to_commented_toml())
    }

    /// The contents of a run's `config.toml`: nothing in it depends on the working folder, the
    /// amount of data or a default. The devices stay as given, so that `auto` moves between machines.
    pub fn resolved(&self, plan: &Plan, precision: Precision) -> Result<String> {
        let absolute =
            |path: &Path| std::path::absolute(path).map_err(|cause| Error::reading(path, cause));
        let mut settings = Self {
            out: None,
            precision: if precision == Precision::Bf16 {
                PrecisionName::Bf16
            } else {
                PrecisionName::F32
            },
            steps: Some(plan.schedule.steps),
            epochs: None,
            warmup: plan.schedule.warmup as f64,
            epsilon: Some(plan.optimizer.epsilon),
            ..self.clone()
        };
        for path in
            [&mut settings.data, &mut settings.valid, &mut settings.vocab].into_iter().flatten()
        {
            *path = absolute(path)?;
        }
        if let Some(model) = settings.model.as_mut().filter(|model| Path::new(model).exists()) {
            *model = absolute(model.as_ref())?.display().to_string();
        }
        settings.to_toml()
    }

    pub fn placement(&self) -> Result<Placement> {
        let devices = Hardware::select(&self.devices)?;
        let wanted = match self.precision {
            PrecisionName::Auto => None,
            PrecisionName::F32 => Some(Precision::F32),
            PrecisionName::Bf16 => Some(Precision::Bf16),
        };
        let precision = choose_precision(wanted, &devices)?;
        Placement::new(devices, self.shares.clone(), self.micro_batch, precision)
    }

    pub fn plan(&self, steps_per_epoch: usize, scores: &[Score]) -> Plan {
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
        Plan {
            seed: self.seed,
            schedule: Schedule { peak: self.lr, warmup, steps, shape },
            optimizer: Optimizer {
                rule,
                betas: [self.beta1, self.beta2],
                epsilon: self.epsilon.unwrap_or(epsilon),
                weight_decay: self.weight_decay,
                clip: (self.clip > 0.0).then_some(self.clip),
            },
            eval_every: self.eval_every,
            best_by: *scores
                .iter()
                .find(|score| score.name == self.best_by)
                .expect("best_by's choices are the task's scores"),
            saving: match self.save_every {
                None => Saving::Timed(SAVE_PERIOD),
                Some(0) => Saving::Never,
                Some(steps) => Saving::Every(steps),
            },
            keep: self.keep,
        }
    }

    /// The split that `kiln eval` was asked for, if any.
    pub fn eval_split(&self) -> Option<Split> {
        self.eval
            .split
            .as_ref()
            .map(|name| if name == "valid" { Split::Valid } else { Split::Test })
    }

    pub fn protocol(&self, split: Split) -> Result<Protocol> {
        let (arch, both) = (&self.arch, self.eval.both);
        let (protocol, prefix) = if split == Split::Train {
            (
                Protocol { batch: self.batch, seq_len: self.seq_len, reach: arch.reach() },
                ["", "arch."],
            )
        } else {
            let own = if split == Split::Valid { self.eval.valid } else { self.eval.test };
            let seq_len = both.seq_len.or(own.seq_len).unwrap_or(self.seq_len);
            let as_long_as_training = (arch.mem_len + self.seq_len).saturating_sub(seq_len);
            let arch = Config {
                mem_len: both.mem_len.or(own.mem_len).unwrap_or(if arch.mem_len == 0 {
                    0
                } else {
                    as_long_as_training
                }),
                clamp_len: both.clamp_len.or(own.clamp_len).unwrap_or(arch.clamp_len),
                same_length: both.same_length.or(own.same_length).unwrap_or(arch.same_length),
                ..arch.clone()
            };
            let batch = both.batch.or(own.batch).unwrap_or(EVALUATION_LANES);
            (Protocol { batch, seq_len, reach: arch.reach() }, ["eval."; 2])
        };
        if protocol.reach.same_length && protocol.reach.mem_len == 0 {
            let [memory, flag] = prefix;
            refuse!(
                "{memory}mem_len is 0 with same_length, so no token would see anything. Add {flag}same_length=false, or raise {memory}mem_len."
            );
        }
        Ok(protocol)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(recipe: &str, changes: &str) -> Settings {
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
                let Protocol { batch, seq_len, reach } = settings.protocol(split).unwrap();
                assert_eq!((batch, seq_len, reach.mem_len, reach.clamp_len), expected);
                assert_eq!(reach.same_length, split == Split::Test);
            }
        }
    }

    #[test]
    fn later_settings_win() {
        let schedule = |changes| settings("wt103", changes).plan(70, &[Score::LOSS]).schedule;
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

    #[test]
    fn every_recipe_reads_back_from_its_printed_form() {
        let folder = tempfile::tempdir().unwrap();
        for (name, _) in RECIPES {
            let printed =
                settings(name, "shares=1,2 eval.batch=3 data=a\"b\\c#").to_toml().unwrap();
            let path = folder.path().join("recipe.toml");
            std::fs::write(&path, format!("\u{feff}{}", printed.replace('\n', "\r\n"))).unwrap();
            assert_eq!(settings(path.to_str().unwrap(), "").to_toml().unwrap(), printed);
        }
    }
}

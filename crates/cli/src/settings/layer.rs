//! One source of settings: a recipe, a model's configuration, or the command line.

use std::collections::BTreeMap;
use std::path::Path;

use kiln_hub::{Error, Result, files, refuse};
use kiln_train::Run;
use serde::Serialize;
use toml::{Table, Value};

use super::Family;
use super::keys::{self, KEYS};

macro_rules! recipe {
    ($name:literal) => {
        ($name, include_str!(concat!("../../recipes/", $name, ".toml")))
    };
}

/// The built-in recipes: names and TOML.
pub const RECIPES: [(&str, &str); 16] = [
    recipe!("demo"),
    recipe!("wt2"),
    recipe!("wt103"),
    recipe!("wt103-large"),
    recipe!("cola"),
    recipe!("sst2"),
    recipe!("mrpc"),
    recipe!("stsb"),
    recipe!("qqp"),
    recipe!("mnli"),
    recipe!("qnli"),
    recipe!("rte"),
    recipe!("wnli"),
    recipe!("classify"),
    recipe!("mlm"),
    recipe!("gpt2"),
];

/// Checked values, in order: the last of a key wins.
#[derive(Clone, Default)]
pub struct Layer(pub(super) Vec<(&'static str, Value)>);

impl Layer {
    pub(super) fn defaults(family: Family) -> Result<Self> {
        let own = match family {
            Family::Words => recipe!("defaults-lm"),
            Family::Encoder => recipe!("defaults-encoder"),
            Family::Decoder => recipe!("defaults-gpt2"),
        };
        Ok(Self([Self::parse(recipe!("defaults").1)?.0, Self::parse(own.1)?.0].concat()))
    }

    /// A built-in recipe, or else a file.
    pub fn recipe(name: &str) -> Result<Self> {
        if let Some((_, text)) = RECIPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))
        {
            return Self::parse(text);
        }
        if !Path::new(name).is_file() {
            let names = RECIPES.map(|(name, _)| name);
            let nearest = keys::nearest(name, names.into_iter());
            let hint = if Path::new(name).join(Run::SETTINGS).exists() {
                format!(" That is a run: continue it with `kiln resume {name}`.")
            } else if strsim::jaro_winkler(name, nearest) > 0.7 {
                format!(" Did you mean `{nearest}`?")
            } else {
                " Check the name or path.".into()
            };
            refuse!(
                "there is no recipe or TOML file `{name}`.{hint} The recipes are {}.",
                names.join(", ")
            );
        }
        let layer = Self::file(name.as_ref())?;
        if layer.0.is_empty() {
            refuse!("{name} has no settings. Start from `kiln recipes wt103 > {name}`.");
        }
        Ok(layer)
    }

    pub fn file(path: &Path) -> Result<Self> {
        Self::parse(&files::read_text(path)?)
            .map_err(|error| error.reworded(|cause| format!("{}: {cause}", path.display())))
    }

    fn parse(text: &str) -> Result<Self> {
        Self::of_table(
            "",
            text.parse().map_err(|cause: toml::de::Error| Error::Input(cause.to_string()))?,
        )
    }

    /// The fields of `value`, as keys that start with `prefix`.
    pub(super) fn of(prefix: &str, value: &impl Serialize) -> Result<Self> {
        let table = Table::try_from(value).map_err(|cause| {
            Error::Input(format!("a setting cannot be stored as TOML: {cause}."))
        })?;
        Self::of_table(prefix, table)
    }

    fn of_table(prefix: &str, table: Table) -> Result<Self> {
        let mut layer = Self::default();
        for (name, value) in table {
            match value {
                Value::Table(inner) => {
                    layer.0.extend(Self::of_table(&format!("{prefix}{name}."), inner)?.0)
                }
                value => layer.set(&format!("{prefix}{name}"), value)?,
            }
        }
        Ok(layer)
    }

    /// `key=value` arguments.
    pub fn changes(arguments: &[String]) -> Result<Self> {
        let mut layer = Self::default();
        for argument in arguments {
            let Some((name, text)) = argument.split_once('=') else {
                refuse!(
                    "`{argument}` is not a setting. Write key=value with no spaces, as in batch=8."
                );
            };
            layer.set(name, text.into())?;
        }
        Ok(layer)
    }

    pub fn set(&mut self, name: &str, value: Value) -> Result<()> {
        let key = keys::find(name)?;
        let Some(checked) = key.kind.checked(&value) else {
            refuse!("{} is {value}, and must be {}.", key.name, key.kind);
        };
        self.0.push((key.name, checked));
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().rev().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        self.get(name)
            .and_then(|value| value.as_float().or(value.as_integer().map(|whole| whole as f64)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|(key, _)| *key)
    }

    pub fn without(mut self, unwanted: impl Fn(&str) -> bool) -> Self {
        self.0.retain(|(key, _)| !unwanted(key));
        self
    }

    /// Gives the values of each first key to the second.
    pub fn renamed(mut self, pairs: &[(&str, &'static str)]) -> Self {
        for (key, _) in &mut self.0 {
            *key = pairs.iter().find(|(from, _)| from == key).map_or(key, |(_, to)| to);
        }
        self
    }

    /// Each key's value as it is typed after `key=`.
    pub fn to_texts(&self) -> BTreeMap<String, String> {
        let typed = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        self.0.iter().map(|(key, value)| (key.to_string(), typed(value))).collect()
    }

    /// TOML with every key and its meaning; unset keys are comments.
    pub fn to_commented_toml(&self, family: Family) -> String {
        let (mut text, mut open_table) = (String::new(), "");
        for key in KEYS.iter().filter(|key| key.families.contains(&family)) {
            let (table, name) = key.name.rsplit_once('.').unwrap_or(("", key.name));
            if std::mem::replace(&mut open_table, table) != table {
                text += &format!("\n[{table}]\n");
            }
            let setting = match self.get(key.name) {
                Some(value) => format!("{name} = {value}"),
                None => format!("# {name} ="),
            };
            text += &format!("{setting:<34} # {}\n", key.meaning);
        }
        text
    }
}

//! `kiln generate`.

use std::io::Write;
use std::time::Instant;

use kiln_gpt2::Gpt2;
use kiln_hub::{END_OF_LINE, Folder, Result, Tokenizer, UNKNOWN, Vocabulary, note, refuse};
use kiln_ops::sampling::{Reader, Sampler};
use kiln_train::{Hardware, Placement, Precision, choose_precision};
use kiln_transformer_xl::{Reach, TransformerXl};

use super::check_once;
use crate::decoder::check_vocabulary;
use crate::language_model::check_words;
use crate::report::Report;
use crate::settings::Layer;

const TOKENS: usize = 100;
const KEYS: [&str; 10] = [
    "tokens",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "devices",
    "precision",
    "tokenizer",
    "vocab",
    "mem_len",
];

struct Request<'a> {
    prompt: &'a str,
    changes: Layer,
    device: Hardware,
    precision: Precision,
    /// Whether text is printed as it comes.
    is_streamed: bool,
}

pub fn generate(
    model: &str,
    prompt: &str,
    changes: &[String],
    is_streamed: bool,
) -> Result<Report> {
    let changes = Layer::changes(changes)?;
    if let Some(key) = changes.keys().find(|key| !KEYS.contains(key)) {
        refuse!("{key} is not a key of `kiln generate`. These are: {}.", KEYS.join(", "));
    }
    if prompt.split_once('=').is_some_and(|(key, _)| KEYS.contains(&key)) {
        refuse!("{prompt} stands where the prompt belongs. Put a prompt, or '', before it.");
    }
    let device = Hardware::select(changes.text("devices").unwrap_or("auto"))?.swap_remove(0);
    let wanted = changes.text("precision").and_then(Precision::named);
    let precision = choose_precision(wanted, std::slice::from_ref(&device))?;
    check_once(&Placement::new(vec![device.clone()], None, None, precision)?)?;

    let (folder, request) =
        (Folder::find(model)?, Request { prompt, changes, device, precision, is_streamed });
    match folder.config()?.get("model_type").and_then(|kind| kind.as_str()) {
        Some("gpt2") => request.subwords(&folder),
        Some("transfo-xl") | None => request.words(&folder),
        Some(kind) => refuse!(
            "{folder} is of type {kind}, which does not generate text. Name a GPT-2 or a Transformer-XL."
        ),
    }
}

impl Request<'_> {
    fn refuse_keys(&self, keys: &[&str], model: &str) -> Result<()> {
        match keys.iter().find(|key| self.changes.get(key).is_some()) {
            Some(key) => refuse!("{key} does not apply to {model}. Leave it out."),
            None => Ok(()),
        }
    }

    fn subwords(&self, folder: &Folder) -> Result<Report> {
        self.refuse_keys(&["vocab", "mem_len"], "GPT-2")?;
        let tokenizer = Tokenizer::of(
            &self.changes.text("tokenizer").map_or(Ok(folder.clone()), Folder::find)?,
        )?;
        let model = Gpt2::load(folder, &self.device.device)?;
        check_vocabulary(&tokenizer, model.config())?;
        let (end, mut prompt) = (tokenizer.end_of_text()?, tokenizer.ids(self.prompt)?);
        prompt.extend(prompt.is_empty().then_some(end));
        if prompt.len() > model.config().n_positions {
            note!(
                "the prompt has {} tokens, and the model sees at most the last {}",
                prompt.len(),
                model.config().n_positions
            );
        }
        // A character may take several tokens, which are held back until it is whole.
        let mut held = Vec::new();
        self.run(model.reader(self.precision), &prompt, Some(end), |id| {
            held.extend(id);
            let text = tokenizer.decode(&held)?;
            if id.is_some() && text.ends_with(char::REPLACEMENT_CHARACTER) {
                return Ok(String::new());
            }
            held.clear();
            Ok(text)
        })
    }

    fn words(&self, folder: &Folder) -> Result<Report> {
        self.refuse_keys(&["tokenizer"], "Transformer-XL")?;
        let given =
            self.changes.text("vocab").map(|path| Vocabulary::read(path.as_ref())).transpose()?;
        let Some(vocabulary) =
            given.map_or_else(|| Vocabulary::of(folder), |given| Ok(Some(given)))?
        else {
            refuse!("{folder} has no vocabulary. Name its word list with vocab=FILE.");
        };
        let (model, words) =
            (TransformerXl::load(folder, &self.device.device)?, vocabulary.words());
        check_words(&vocabulary, model.config())?;
        let id = |word: &str| match vocabulary
            .id(word)
            .or_else(|| vocabulary.id(UNKNOWN).inspect(|_| note!("{word:?} is read as {UNKNOWN}")))
        {
            Some(id) => Ok(id),
            None => refuse!("{word:?} is not in the model's vocabulary. Use another word."),
        };
        // Every line starts after the end of another.
        let lines = self
            .prompt
            .split('\n')
            .flat_map(|line| [END_OF_LINE].into_iter().chain(line.split_whitespace()));
        let prompt = lines.map(id).collect::<Result<Vec<_>>>()?;
        let own = model.config().reach();
        let mem_len = self.changes.number("mem_len").map_or(own.mem_len, |len| len as usize);
        if mem_len == 0 {
            refuse!(
                "mem_len is 0, so each word would follow only the one before it. Add mem_len=N, with the length that the model was trained on."
            );
        }
        let mut is_in_line = self.prompt.ends_with(|last: char| !last.is_whitespace());
        self.run(model.reader(Reach { mem_len, ..own }, self.precision), &prompt, None, |id| {
            let word = id.map_or("", |id| &words[id as usize]);
            let follows_a_word = std::mem::replace(&mut is_in_line, word != END_OF_LINE);
            Ok(match word {
                END_OF_LINE => "\n".into(),
                _ if follows_a_word && id.is_some() => format!(" {word}"),
                _ => word.into(),
            })
        })
    }

    /// `spell` turns each token into text, and is called with `None` at the end.
    fn run(
        &self,
        reader: impl Reader,
        prompt: &[u32],
        end: Option<u32>,
        mut spell: impl FnMut(Option<u32>) -> Result<String>,
    ) -> Result<Report> {
        let (top_k, top_p) = (
            self.changes.number("top_k").map(|count| count as usize),
            self.changes.number("top_p"),
        );
        let temperature = self
            .changes
            .number("temperature")
            .unwrap_or(f64::from(top_k.is_some() || top_p.is_some()));
        let seed = self.changes.get("seed").and_then(|seed| seed.as_integer()).unwrap_or(1) as u64;
        let most = self.changes.number("tokens").map_or(TOKENS, |count| count as usize);
        let tokens = Sampler { temperature, top_k, top_p, seed }.generate(reader, prompt);

        // A reader such as `head` has seen what it wanted when this fails.
        let print = |text: &str| {
            !self.is_streamed
                || write!(std::io::stdout(), "{text}")
                    .and_then(|()| std::io::stdout().flush())
                    .is_ok()
        };
        let (mut ids, mut text, started) = (Vec::new(), String::new(), Instant::now());
        print(self.prompt);
        for id in tokens.take(most).take_while(|&id| Some(id) != end).map(Some).chain([None]) {
            let piece = spell(id)?;
            ids.extend(id);
            text += &piece;
            if !print(&piece) {
                break;
            }
        }
        let mut report = Report::default();
        report.set("tokens_per_second", ids.len() as f64 / started.elapsed().as_secs_f64());
        report.set("text", text);
        report.set("ids", ids);
        Ok(report)
    }
}

//! Plain text in blocks, with words masked anew in each epoch.

use std::ops::Range;
use std::path::PathBuf;

use burn::tensor::Tensor;
use indicatif::HumanCount;
use kiln_bert::{Bert, Config, Sequences};
use kiln_datasets::{Order, fingerprint, subwords};
use kiln_hub::{Encoded, Result, Tokenizer, note, refuse};
use kiln_ops::random::{draw, key};
use kiln_train::{Batches, Footprint, Losses, Pass, Precision};

use super::source::Source;
use super::{Data, Settings};

/// Of the words to predict, the share that is masked, and the share that is masked or replaced
/// by a random word. The others stay as they are (Devlin et al. 2019, section 3.1).
const MASKED: f64 = 0.8;
const CHANGED: f64 = 0.9;

/// The ids of `files`, checked. A block has `seq_len` tokens with its start and end.
pub fn read(files: &[PathBuf], tokenizer: &Tokenizer, settings: &Settings) -> Result<Vec<u32>> {
    let (ids, name) =
        (subwords(files, &Source::new(settings)?.columns(), tokenizer)?, files[0].display());
    if ids.is_empty() {
        refuse!("{name} has no text. Check the path.");
    }
    if settings.seq_len < 3 {
        refuse!(
            "seq_len is {}, and the tokenizer adds 2 tokens of its own. Raise it.",
            settings.seq_len
        );
    }
    let greatest = Vec::from_iter(ids.iter().copied().chain(tokenizer.start_end_and_mask()?).max());
    let checked = settings.arch.check_sequence(&Encoded {
        ids: greatest,
        types: vec![0],
        is_truncated: false,
    });
    checked.map_err(|error| error.reworded(|cause| format!("{name}: {cause}")))?;
    note!(
        "data: {} tokens in {name}{}",
        HumanCount(ids.len() as u64),
        if files.len() > 1 { " and the files after it" } else { "" }
    );
    Ok(ids)
}

/// Divides `ids` into the blocks that are trained on, and a seeded twentieth.
pub fn hold_out(ids: &[u32], settings: &Settings) -> Result<[Vec<u32>; 2]> {
    let blocks: Vec<_> = ids.chunks(settings.seq_len - 2).collect();
    let parts = crate::workload::hold_out(blocks.len(), "block", settings.seed)?;
    Ok(parts.map(|part| part.iter().flat_map(|&block| blocks[block as usize]).copied().collect()))
}

pub struct Masked {
    ids: Vec<u32>,
    /// The tokens of a block, between its start and end.
    block: usize,
    order: Order,
    special: [u32; 3],
    /// The ids that both the tokenizer and the model have.
    words: u32,
    rate: f64,
    /// `None` for evaluation, which masks the same words in every run.
    seed: Option<u64>,
    config: Config,
    live_layers: usize,
}

impl Masked {
    pub fn new(
        ids: Vec<u32>,
        tokenizer: &Tokenizer,
        settings: &Settings,
        is_training: bool,
    ) -> Result<Self> {
        let block = settings.seq_len - 2;
        Ok(Self {
            order: settings.order(ids.len().div_ceil(block), is_training, super::EVALUATION_BATCH),
            ids,
            block,
            special: tokenizer.start_end_and_mask()?,
            words: tokenizer.size().min(settings.arch.vocab_size) as u32,
            rate: settings.mask_rate,
            seed: is_training.then_some(settings.seed),
            config: settings.arch.clone(),
            live_layers: settings.live_layers(settings.arch.num_hidden_layers, is_training),
        })
    }

    /// Block `number` as the model sees it in `epoch`, and the place and word of each target. There is
    /// at least one.
    fn masked(&self, number: usize, epoch: usize) -> (Encoded, Vec<(u32, u32)>) {
        let words = &self.ids[number * self.block..self.ids.len().min((number + 1) * self.block)];
        let [start, end, mask] = self.special;
        let [choice, change, replacement] = [0, 1, 2]
            .map(|role| key(&[self.seed.unwrap_or(u64::MAX), epoch as u64, number as u64, role]));
        let chance = |key, place| f64::from(draw(key, place)) / 2f64.powi(32);
        let places = 1..=words.len() as u32;
        let likeliest = places.clone().min_by_key(|&place| draw(choice, place));

        let (mut ids, mut targets) = ([&[start], words, &[end]].concat(), Vec::new());
        for place in
            places.filter(|&place| chance(choice, place) < self.rate || Some(place) == likeliest)
        {
            let id = &mut ids[place as usize];
            targets.push((place, *id));
            match chance(change, place) {
                ..MASKED => *id = mask,
                ..CHANGED => *id = draw(replacement, place) % self.words,
                _ => {}
            }
        }
        (Encoded { types: vec![0; ids.len()], ids, is_truncated: false }, targets)
    }
}

impl Data for Masked {
    fn fingerprint(&self) -> String {
        fingerprint(&self.ids)
    }
}

impl Batches<Bert> for Masked {
    fn count(&self) -> usize {
        self.order.batches()
    }

    fn examples(&self, index: usize) -> usize {
        self.order.batch(index).len()
    }

    fn footprint(&self, precision: Precision, on_gpu: bool) -> Footprint {
        // A pass of few blocks may have many more targets than their share.
        let predicted = (2.0 * self.rate).min(1.0);
        super::footprint(
            &self.config,
            self.block + 2,
            predicted,
            self.live_layers,
            precision,
            on_gpu,
        )
    }

    fn losses(
        &self,
        model: &Bert,
        index: usize,
        examples: Range<usize>,
        _: Vec<Tensor<3>>,
        pass: &Pass,
    ) -> Losses {
        let chosen = &self.order.batch(index)[examples.clone()];
        let blocks: Vec<_> =
            chosen.iter().map(|&number| self.masked(number, self.order.epoch(index))).collect();
        let sequences =
            Sequences::new(&self.config, examples.start, blocks.iter().map(|(block, _)| block));
        let targets =
            blocks.iter().zip(sequences.first_rows()).flat_map(|((_, targets), first)| {
                targets.iter().map(move |&(place, word)| (first + place, word))
            });
        let (rows, words): (Vec<_>, Vec<_>) = targets.unzip();
        Losses {
            per_target: model.word_losses(&sequences, &rows, &words, pass),
            tokens: sequences.tokens(),
            carried: Vec::new(),
            answers: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_have_the_published_shares_and_change_with_the_epoch() {
        let (ids, order) = (vec![7; 100_001], Order::new(1001, 1, None));
        let text = Masked {
            ids,
            block: 100,
            order,
            special: [1, 2, 3],
            words: 9000,
            rate: 0.15,
            seed: Some(1),
            config: Config::default(),
            live_layers: 1,
        };
        let (mut chosen, mut masked, mut kept) = (0.0f64, 0.0, 0.0);
        for (block, targets) in (0..1000).map(|number| text.masked(number, 0)) {
            assert_eq!((block.ids[0], block.ids[101]), (1, 2));
            for (place, word) in targets {
                assert_eq!(word, 7);
                chosen += 1.0;
                masked += f64::from(block.ids[place as usize] == 3);
                kept += f64::from(block.ids[place as usize] == 7);
            }
        }
        for (share, expected) in
            [(chosen / 1e5, 0.15), (masked / chosen, 0.8), (kept / chosen, 0.1)]
        {
            assert!((share - expected).abs() < 0.01, "{share} is not {expected}");
        }
        assert!(text.masked(5, 0) == text.masked(5, 0) && text.masked(5, 0) != text.masked(5, 1));
        assert_eq!(text.masked(1000, 0).1, [(1, 7)], "the short last block is trained on");
    }
}

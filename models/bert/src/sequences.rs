//! A batch with no padding.

use kiln_hub::Encoded;

use crate::{Config, Family};

/// Sequences one after another, with a row for each token.
pub struct Sequences {
    pub(crate) ids: Vec<u32>,
    pub(crate) types: Vec<u32>,
    pub(crate) positions: Vec<u32>,
    /// Each row's sequence and its index there, which decide its dropout.
    pub(crate) places: Vec<(u64, u64)>,
    pub(crate) starts: Vec<u32>,
}

impl Sequences {
    /// Packs sequences that have passed [`Config::check_sequence`]. `first` numbers the first of them
    /// within the whole batch, so that its dropout is the same whichever others it is computed with.
    pub fn new<'a>(
        config: &Config,
        first: usize,
        sequences: impl IntoIterator<Item = &'a Encoded>,
    ) -> Self {
        let mut all = Self {
            ids: Vec::new(),
            types: Vec::new(),
            positions: Vec::new(),
            places: Vec::new(),
            starts: vec![0],
        };
        let is_bert = config.model_type == Family::Bert;
        for (number, sequence) in (first as u64..).zip(sequences) {
            let mut next = config.first_position() as u32;
            for (index, (&id, &kind)) in (0..).zip(sequence.ids.iter().zip(&sequence.types)) {
                // RoBERTa does not count a padding token, even one that the text spells out.
                let is_counted = is_bert || id != config.pad_token_id;
                all.ids.push(id);
                all.types.push(if is_bert { kind.into() } else { 0 });
                all.positions.push(if is_counted { next } else { id });
                all.places.push((number, index));
                next += u32::from(is_counted);
            }
            all.starts.push(all.ids.len() as u32);
        }
        all
    }

    /// The row of each sequence's first token.
    pub fn first_rows(&self) -> &[u32] {
        &self.starts[..self.starts.len() - 1]
    }

    /// The number of rows.
    pub fn tokens(&self) -> usize {
        self.ids.len()
    }
}

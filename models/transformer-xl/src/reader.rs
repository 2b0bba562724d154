//! Generation, one token at a time.

use burn::module::Module;
use kiln_ops::sampling::Reader;
use kiln_ops::{Pass, Precision, WeightStore, select_rows};

use crate::{Memory, Reach, TransformerXl};

/// A prompt is read in segments of this many tokens.
const SEGMENT: usize = 128;

struct WithMemory {
    model: TransformerXl,
    memory: Memory,
    reach: Reach,
    pass: Pass,
}

impl TransformerXl {
    /// The model at the start of a text, for a [`Sampler`](kiln_ops::sampling::Sampler). Its memory
    /// holds the keys and values of the last `reach.mem_len` tokens.
    pub fn reader(&self, reach: Reach, precision: Precision) -> impl Reader + use<> {
        let model = self.valid();
        let pass =
            Pass::evaluation().with_precision(precision).with_store(&WeightStore::new(&model));
        WithMemory { model, memory: Memory::for_evaluation(), reach, pass }
    }
}

impl Reader for WithMemory {
    fn read(&mut self, ids: &[u32]) -> Vec<f32> {
        let Self { model, memory, reach, pass } = self;
        let read = |segment: &[u32]| {
            let hidden;
            (hidden, *memory) = model.forward(segment, 0..1, std::mem::take(memory), *reach, pass);
            select_rows(hidden, &[segment.len() as u32 - 1], pass)
        };
        let hidden = ids.chunks(SEGMENT).map(read).reduce(|_, later| later).expect("there are ids");
        model.words.log_probabilities(hidden, &model.config, pass)
    }
}

//! What holds for a model of any architecture.

use burn::module::Module;
use burn::tensor::Device;
use kiln_ops::{HostValues, WeightStore, random};
use kiln_transformer_xl::{Config, Folder, Memory, Pass, Reach, TransformerXl, Vocabulary};
use proptest::prelude::*;
use proptest::test_runner::{Config as Runner, RngSeed};

const WORDS: usize = 41;
const TOKENS: usize = 24;

prop_compose! {
    fn architectures()(
        cutoffs in proptest::sample::subsequence(vec![1, 9, 20, 40], 0..4),
        [div_val, n_layer, n_head] in [1..3usize, 1..3, 1..4],
        [half_model, d_head, d_inner] in [4..12usize, 1..9, 1..30],
        d_embed in proptest::option::of(8..25usize),
        [untie_r, tie_word_embeddings, proj_share_all_but_first] in any::<[bool; 3]>(),
    ) -> Config {
        Config {
            vocab_size: WORDS, cutoffs, div_val, n_layer, n_head, d_head, d_inner,
            d_model: 2 * half_model,
            d_embed: d_embed.unwrap_or(2 * half_model),
            untie_r, tie_word_embeddings, proj_share_all_but_first,
            dropout: 0.2,
            dropatt: 0.2,
            // Large enough for a mistake to show.
            init_std: 0.3,
            proj_init_std: 0.3,
            ..Config::default()
        }
    }
}

fn new(config: &Config) -> TransformerXl {
    TransformerXl::new(config, 3, &Device::flex()).unwrap()
}

fn text() -> Vec<u32> {
    (0..=TOKENS as u32).map(|position| random::draw(5, position) % WORDS as u32).collect()
}

fn remembering(mem_len: usize) -> Reach {
    Reach { mem_len, clamp_len: None, same_length: false }
}

/// The loss of each token of the text, read in segments of `length`.
fn losses(model: &TransformerXl, length: usize, reach: Reach, mut memory: Memory) -> Vec<f32> {
    let (text, pass, mut losses) = (text(), Pass::evaluation(), Vec::new());
    for (inputs, targets) in text[..TOKENS].chunks(length).zip(text[1..].chunks(length)) {
        let hidden;
        (hidden, memory) = model.forward(inputs, 0..1, memory, reach, &pass);
        losses.extend(HostValues::of(model.losses(hidden, targets, &pass)).iter());
    }
    losses
}

fn are_close(a: &[f32], b: &[f32]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-4 * b.abs().max(1.0))
}

proptest! {
    #![proptest_config(Runner { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Runner::default() })]

    #[test]
    fn probabilities_sum_to_one(config in architectures()) {
        let (model, pass) = (new(&config), Pass::evaluation());
        let (hidden, _) = model.forward(&[7; WORDS], 0..WORDS, Memory::empty(), remembering(0), &pass);
        let every_word: Vec<u32> = (0..WORDS as u32).collect();
        let total: f32 = model.losses(hidden, &every_word, &pass).neg().exp().sum().into_scalar();
        prop_assert!((total - 1.0).abs() < 1e-5, "{total}");
    }

    #[test]
    fn the_length_of_segments_does_not_matter(config in architectures(), length in 1..TOKENS) {
        let model = new(&config);
        let window = Reach { mem_len: 6, clamp_len: Some(4), same_length: true };
        for reach in [remembering(TOKENS), window] {
            let at_once = losses(&model, TOKENS, reach, Memory::empty());
            for memory in [Memory::empty(), Memory::for_evaluation()] {
                prop_assert!(are_close(&losses(&model, length, reach, memory), &at_once));
            }
        }
        let [none, all] = [0, TOKENS].map(|rows| losses(&model, length, remembering(rows), Memory::empty()));
        prop_assert!(none != all);
    }

    #[test]
    fn kernels_and_references_give_the_same_gradients_with_dropout(config in architectures()) {
        let model = TransformerXl::new(&config, 3, &Device::flex().autodiff()).unwrap();
        let text = text();
        let [kernels, references] = [Pass::training(1, 2), Pass::training(1, 2).with_references()].map(|pass| {
            let (_, memory) = model.forward(&text[..TOKENS], 4..7, Memory::empty(), remembering(5), &pass);
            let (hidden, _) = model.forward(&text[1..], 4..7, memory, remembering(5), &pass);
            let store = WeightStore::new(&model);
            store.collect(&model, model.losses(hidden, &text[..TOKENS], &pass).mean().backward());
            let gradients = store.slots().iter().map(|slot| slot.with_gradient(|sum| HostValues::of(sum.clone()).to_vec()));
            gradients.flatten().collect::<Vec<_>>()
        });
        prop_assert!(are_close(&kernels, &references));
    }

    #[test]
    fn a_saved_model_loads_unchanged(config in architectures()) {
        let (model, folder) = (new(&config), tempfile::tempdir().unwrap());
        prop_assert_eq!(model.num_params() as u128, config.parameters());
        let words = ["<eos>".into()].into_iter().chain((1..WORDS).map(|id| format!("é{id}")));
        let vocabulary = Vocabulary::new(words.collect()).unwrap();
        model.save(folder.path(), &vocabulary).unwrap();

        let folder = Folder::find(folder.path()).unwrap();
        let loaded = TransformerXl::load(&folder, &Device::flex()).unwrap();
        let [before, after] = [&model, &loaded].map(|model| losses(model, 5, remembering(7), Memory::empty()));
        prop_assert_eq!(before, after);
        prop_assert_eq!(Vocabulary::of(&folder).unwrap(), Some(vocabulary));
    }

    #[test]
    fn memory_grows_to_its_length(config in architectures()) {
        let (model, mut memory) = (new(&config), Memory::empty());
        let rows = [(); 3].map(|()| {
            memory = model.forward(&text()[..4], 0..1, memory.clone(), remembering(6), &Pass::evaluation()).1;
            memory.rows()
        });
        prop_assert_eq!(rows, [4, 6, 6]);
    }
}

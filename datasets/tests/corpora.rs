//! Texts, vocabularies and lanes.

use std::path::Path;

use kiln_datasets::{Cache, Lanes, Split, Text, Tokens, Vocabulary, count_vocabulary, split_files};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn ids(tokens: &Tokens) -> Vec<u32> {
    tokens.read(0..tokens.count()).collect()
}

/// A text whose ids are 1, 2, 3 and on, then `<eos>`.
fn counting(tokens: usize) -> Tokens {
    let words: Vec<_> = (1..tokens).map(|word| word.to_string()).collect();
    let text = Text::new("counting", words.join(" ") + "\n").unwrap();
    text.tokens(&count_vocabulary(&[&text])).unwrap()
}

#[test]
fn words_are_ordered_by_count_and_then_by_first_occurrence() {
    let text = Text::new("text", "b A a\n\na c\n".into()).unwrap();
    let vocabulary = count_vocabulary(&[&text]);
    assert_eq!(vocabulary.words(), ["<eos>", "a", "b", "A", "c", "<unk>"]);
    assert_eq!(ids(&text.tokens(&vocabulary).unwrap()), [2, 3, 1, 0, 0, 1, 4, 0]);

    let short = Vocabulary::new(["<unk>", "a", "<eos>"].map(String::from).into()).unwrap();
    let tokens = text.tokens(&short).unwrap();
    assert_eq!((ids(&tokens), tokens.unlisted_share()), (vec![0, 0, 1, 2, 2, 1, 0, 2], 0.375));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn each_lane_is_read_once_in_order(tokens in 20..200usize, count in 1..10usize, length in 1..30usize) {
        let all = ids(&counting(tokens));
        let lanes = Lanes::new(counting(tokens), count, length).unwrap();
        for (lane, expected) in all.chunks(tokens / count).take(count).enumerate() {
            let segments = (0..lanes.segments()).map(|index| lanes.segment(index, lane..lane + 1));
            let (inputs, targets): (Vec<_>, Vec<_>) = segments.map(|one| (one.inputs, one.targets)).unzip();
            prop_assert_eq!(&inputs.concat(), &expected[..expected.len() - 1]);
            prop_assert_eq!(&targets.concat(), &expected[1..]);
        }
    }

    #[test]
    fn a_held_out_part_is_not_trained_on(tokens in 2..500usize, seed: u64) {
        let (rest, part) = counting(tokens).hold_out(seed);
        prop_assert_eq!(part.count(), tokens.div_ceil(20));
        let mut both = [ids(&rest), ids(&part)].concat();
        both.sort();
        prop_assert!(both.into_iter().eq(0..tokens as u32));
    }
}

#[test]
#[ignore = "needs ../shared"]
fn wikitext_has_its_published_counts_in_both_formats() {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data");
    let folder = tempfile::tempdir().unwrap();
    let read = |name: &str, split| {
        Cache::new(folder.path()).text(&split_files(&data.join(name), split).unwrap()).unwrap()
    };

    let splits = [Split::Train, Split::Valid, Split::Test];
    let texts = splits.map(|split| read("wikitext/wikitext-2", split));
    let vocabulary = count_vocabulary(&texts.each_ref());
    assert_eq!(vocabulary.words().len(), 33_278);
    let counts = texts.map(|text| text.tokens(&vocabulary).unwrap().count());
    assert_eq!(counts, [2_088_628, 217_646, 245_569]);

    let vocabulary = Vocabulary::read(&data.join("wikitext/wikitext-103/vocab.txt")).unwrap();
    let [tokens, parquet] = ["wikitext/wikitext-103", "parquet/wikitext/wikitext-103-v1"]
        .map(|name| read(name, Split::Test).tokens(&vocabulary).unwrap());
    assert_eq!((tokens.count(), tokens.unlisted_share()), (245_569, 0.0));
    assert!(ids(&tokens) == ids(&parquet) && tokens.fingerprint() == parquet.fingerprint());
}

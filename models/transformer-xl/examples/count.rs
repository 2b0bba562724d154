//! Teaches a small Transformer-XL to count, with this crate and burn's own optimizer.
//!
//!     cargo run --release -p kiln-transformer-xl --example count -- FOLDER

use burn::module::Module;
use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::Device;
use kiln_transformer_xl::{Config, Folder, Memory, Pass, Result, TransformerXl, Vocabulary};

fn main() -> Result<()> {
    let folder = std::env::args().nth(1).unwrap_or("runs/count".into());
    let words = "<eos> one two three four five six".split(' ').map(String::from);
    let vocabulary = Vocabulary::new(words.collect())?;
    let text: Vec<u32> = (0..1000).map(|position| position % 7).collect();

    let config = Config {
        n_layer: 2,
        d_model: 32,
        d_embed: 32,
        n_head: 2,
        d_head: 16,
        d_inner: 64,
        mem_len: 10,
        ..Config::default()
    };
    let config = config.with_vocabulary(vocabulary.words().len());
    let mut model = TransformerXl::new(&config, 1, &Device::flex().autodiff())?;
    let mut optimizer = AdamConfig::new().init();

    let mut memory = Memory::empty();
    for step in 0..99 {
        let (pass, segment) = (Pass::training(1, step as u64), &text[10 * step..][..11]);
        let hidden;
        (hidden, memory) = model.forward(&segment[..10], 0..1, memory, config.reach(), &pass);
        let loss = model.losses(hidden, &segment[1..], &pass).mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(5e-3, model, gradients);
    }
    model.valid().save(folder.as_ref(), &vocabulary)?;

    let (model, pass) =
        (TransformerXl::load(&Folder::find(&folder)?, &Device::flex())?, Pass::evaluation());
    let (hidden, _) =
        model.forward(&text[..50], 0..1, Memory::for_evaluation(), config.reach(), &pass);
    let perplexity: f32 = model.losses(hidden, &text[1..51], &pass).mean().exp().into_scalar();
    println!("perplexity {perplexity:.2} (7 is a guess); the model is in {folder}");
    Ok(())
}

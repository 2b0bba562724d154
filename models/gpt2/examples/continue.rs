//! Continues a text: `continue MODEL PROMPT`.

use burn::tensor::Device;
use kiln_gpt2::{Folder, Gpt2, Precision, Result, Sampler, Tokenizer};

fn main() -> Result<()> {
    let [model, prompt] = [1, 2].map(|index| std::env::args().nth(index).unwrap_or_default());
    let folder = Folder::find(model)?;
    let (model, tokenizer) = (Gpt2::load(&folder, &Device::flex())?, Tokenizer::of(&folder)?);

    let ids = [vec![tokenizer.end_of_text()?], tokenizer.ids(&prompt)?].concat();
    let sampler = Sampler { temperature: 0.8, top_k: Some(50), ..Sampler::default() };
    let next: Vec<u32> = sampler.generate(model.reader(Precision::F32), &ids).take(50).collect();
    println!("{prompt}{}", tokenizer.decode(&next)?);
    Ok(())
}

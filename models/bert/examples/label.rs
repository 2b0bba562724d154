//! Labels sentences with a trained classifier: `label MODEL SENTENCE...`.

use burn::tensor::Device;
use kiln_bert::{Bert, Folder, Result, Tokenizer};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = Folder::find(arguments.next().unwrap_or_default())?;
    let sentences: Vec<String> = arguments.collect();

    let model = Bert::load(&folder, &Device::flex())?;
    let texts: Vec<_> = sentences.iter().map(|sentence| (sentence.as_str(), None)).collect();
    let encoded = Tokenizer::of(&folder)?.encode(&texts, model.config().longest())?;
    for (sentence, probabilities) in sentences.iter().zip(model.predict(&encoded)?) {
        println!("{sentence}: {probabilities:.3?}");
    }
    Ok(())
}

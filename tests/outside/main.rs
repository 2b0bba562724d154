//! Trains a small GPT-2 in a plain burn loop, and prints each step's loss.

use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::Device;
use kiln_gpt2::{Config, Gpt2, Pass, Result};

fn main() -> Result<()> {
    let device = match std::env::args().nth(1).as_deref() {
        #[cfg(feature = "wgpu")]
        Some("wgpu") => Device::enumerate(burn::tensor::DeviceType::Wgpu).into_vec().remove(0),
        _ => Device::flex(),
    };
    let sizes = Config { vocab_size: 7, n_positions: 16, n_embd: 16, n_layer: 1, n_head: 2, ..Config::default() };
    let mut model = Gpt2::new(&sizes, 1, &device.autodiff())?;
    let mut optimizer = AdamWConfig::new().init();
    let text: Vec<u32> = (0..17).map(|position| position % 7).collect();
    for step in 0..20 {
        let pass = Pass::training(1, step);
        let loss = model.losses(model.forward(&[&text[..16]], 0, &pass), &text[1..], &pass).mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(2e-2, model, gradients);
        println!("{}", loss.into_scalar::<f32>());
    }
    Ok(())
}

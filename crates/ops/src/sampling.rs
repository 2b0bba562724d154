//! Choosing a language model's next token.

use crate::random::{draw, key};

/// A language model in the middle of a text.
pub trait Reader {
    /// Reads `ids`, which are not empty, after all earlier ones, and returns the next token's logits.
    fn read(&mut self, ids: &[u32]) -> Vec<f32>;
}

/// How a token is chosen from logits. The default takes the likeliest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampler {
    /// Divides the logits. 0 takes the likeliest token.
    pub temperature: f64,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Then keeps the fewest whose probabilities add up to this.
    pub top_p: Option<f64>,
    /// Decides the choices.
    pub seed: u64,
}

impl Sampler {
    /// The tokens that follow `prompt`, without end. Each is computed when it is asked for.
    pub fn generate(self, mut reader: impl Reader, prompt: &[u32]) -> impl Iterator<Item = u32> {
        let mut unread = prompt.to_vec();
        (0..).map(move |step| {
            unread = vec![self.choose(&reader.read(&unread), step)];
            unread[0]
        })
    }

    fn choose(&self, logits: &[f32], step: u32) -> u32 {
        let mut tokens: Vec<(f32, u32)> = logits.iter().copied().zip(0..).collect();
        let by_likelihood =
            |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let (most, likeliest) =
            tokens.iter().copied().min_by(by_likelihood).expect("there is a token");
        if self.temperature == 0.0 {
            return likeliest;
        }
        if let Some(count) = self.top_k.filter(|&count| count < tokens.len()) {
            tokens.select_nth_unstable_by(count, by_likelihood);
            tokens.truncate(count.max(1));
        }
        if self.top_k.is_some() || self.top_p.is_some() {
            tokens.sort_unstable_by(by_likelihood);
        }
        let mut total = 0.0;
        let add = |&(logit, _): &(f32, u32)| {
            total += (f64::from(logit - most) / self.temperature).exp();
            total
        };
        let sums: Vec<f64> = tokens.iter().map(add).collect();
        let reaching = |sum: f64| sums.partition_point(|&below| below < sum).min(sums.len() - 1);
        let kept = sums[reaching(self.top_p.unwrap_or(1.0) * total)];
        let chance = (f64::from(draw(key(&[self.seed]), step)) + 0.5) / 2f64.powi(32);
        tokens[reaching(chance * kept)].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_in_the_shares_that_each_setting_leaves() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let hot = Sampler { temperature: 1.0, ..Sampler::default() };
        let cases = [
            (Sampler::default(), [0.0, 1.0, 0.0, 0.0]),
            (hot, [0.1, 0.4, 0.2, 0.3]),
            (
                Sampler { temperature: 0.5, ..hot },
                [1.0, 16.0, 4.0, 9.0].map(|square| square / 30.0),
            ),
            (Sampler { top_k: Some(2), ..hot }, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]),
            (Sampler { top_p: Some(0.75), ..hot }, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]),
            (Sampler { top_k: Some(2), top_p: Some(0.5), ..hot }, [0.0, 1.0, 0.0, 0.0]),
        ];
        for (sampler, expected) in cases {
            let mut shares = [0.0f64; 4];
            (0..200_000)
                .for_each(|step| shares[sampler.choose(&logits, step) as usize] += 1.0 / 200_000.0);
            let is_near =
                |(share, expected): (&f64, f64)| (share - expected).abs() <= 0.05 * expected;
            assert!(shares.iter().zip(expected).all(is_near), "{sampler:?}: {shares:?}");
        }
    }
}

//! Choosing the next token from logits.

use fastrand::Rng;
use raddle_cpu::Shortlist;
use raddle_ir::Draw;
use raddle_text::SamplingDefaults;

use crate::error::{Error, Result};

/// How to choose. As in llama.cpp, the three filters apply in the order of these fields, to the model's own
/// probabilities, and the temperature then shapes what is left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Keep this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keep the likeliest tokens up to this share of the probability; 1 keeps all.
    pub top_p: f32,
    /// Keep the tokens with at least this share of the likeliest one's probability; 0 keeps all.
    pub min_p: f32,
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// Makes the choices repeatable. With `None`, each sampler makes its own.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { top_k: 40, top_p: 0.95, min_p: 0.05, temperature: 0.8, seed: None }
    }
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { top_k: 1, top_p: 1.0, min_p: 0.0, temperature: 0.0, seed: None };
}

/// The defaults, with each setting that the model's files give in place of its own.
impl From<SamplingDefaults> for Sampling {
    fn from(model: SamplingDefaults) -> Self {
        let own = Self::default();
        Self {
            top_k: model.top_k.unwrap_or(own.top_k),
            top_p: model.top_p.unwrap_or(own.top_p),
            min_p: model.min_p.unwrap_or(own.min_p),
            temperature: model.temperature.unwrap_or(own.temperature),
            ..own
        }
    }
}

/// Draws tokens, with one random number for each. After its first draw it allocates nothing.
pub struct Sampler {
    settings: Sampling,
    rng: Rng,
    shortlist: Shortlist,
}

impl Sampler {
    /// A sampler with these settings, if they are in range.
    pub fn new(settings: Sampling) -> Result<Self> {
        let Sampling { top_p, min_p, temperature, seed, .. } = settings;
        if !(0.0..=1.0).contains(&top_p)
            || !(0.0..=1.0).contains(&min_p)
            || !(0.0..f32::INFINITY).contains(&temperature)
        {
            return Err(Error::Usage(format!(
                "top-p ({top_p}) and min-p ({min_p}) must be from 0 to 1, and the temperature ({temperature}) at least 0"
            )));
        }
        Ok(Self { settings, rng: seed.map_or_else(Rng::new, Rng::with_seed), shortlist: Shortlist::default() })
    }

    /// Draws a token. A logit of minus infinity rules its token out.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let draw = self.peek(0);
        self.advance();
        self.shortlist.draw(&draw, logits).ok_or(Error::NotANumber)
    }

    /// The draw that comes `ahead` after the next one. Looking uses up no random number, so a step that is queued in
    /// vain changes no later token.
    pub(crate) fn peek(&self, ahead: usize) -> Draw {
        let Sampling { top_k, top_p, min_p, temperature, .. } = self.settings;
        let top_k = match top_k {
            _ if temperature == 0.0 => 1,
            0 => usize::MAX,
            top_k => top_k,
        };
        let mut rng = self.rng.clone();
        Draw { top_k, top_p, min_p, temperature, uniform: (0..=ahead).fold(0.0, |_, _| rng.f64()) }
    }

    /// Passes over the next draw, which a device has made.
    pub(crate) fn advance(&mut self) {
        self.rng.f64();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Sampling = Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 1.0, seed: Some(1) };

    /// How often each of four tokens with probabilities 0.1, 0.4, 0.2 and 0.3 is drawn, among many unlikely ones.
    fn frequencies(settings: Sampling) -> [f32; 4] {
        const DRAWS: usize = 20_000;
        let places = [3, 250, 251, 399];
        let mut logits: Vec<f32> = (0..400).map(|token| -60.0 + token as f32 / 100.0).collect();
        places.iter().zip([0.1f32, 0.4, 0.2, 0.3]).for_each(|(&token, p)| logits[token] = p.ln() + 5.0);
        let mut sampler = Sampler::new(settings).unwrap();
        let draws: Vec<usize> = (0..DRAWS).map(|_| sampler.sample(&logits).unwrap() as usize).collect();
        places.map(|token| draws.iter().filter(|&&draw| draw == token).count() as f32 / DRAWS as f32)
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let cases = [
            (ALL, [0.1, 0.4, 0.2, 0.3]),
            (Sampling::GREEDY, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { temperature: 0.0, ..ALL }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { temperature: 0.5, ..ALL }, [1.0, 16.0, 4.0, 9.0]),
            (Sampling { top_k: 2, ..ALL }, [0.0, 4.0, 0.0, 3.0]),
            (Sampling { top_k: usize::MAX, ..ALL }, [0.1, 0.4, 0.2, 0.3]),
            (Sampling { top_p: 0.75, ..ALL }, [0.0, 4.0, 2.0, 3.0]),
            (Sampling { top_p: 0.0, ..ALL }, [0.0, 1.0, 0.0, 0.0]),
            (Sampling { min_p: 0.6, ..ALL }, [0.0, 4.0, 0.0, 3.0]),
            // Among the three that top-k leaves, the first two hold 7/9.
            (Sampling { top_k: 3, top_p: 0.75, ..ALL }, [0.0, 4.0, 0.0, 3.0]),
        ];
        for (settings, weights) in cases {
            let total: f32 = weights.iter().sum();
            for (found, weight) in frequencies(settings).into_iter().zip(weights) {
                let tolerance = if weight == 0.0 { 0.0 } else { 0.015 };
                assert!((found - weight / total).abs() <= tolerance, "{settings:?}: {found} for {weight} of {total}");
            }
        }
    }

    #[test]
    fn a_seed_repeats_its_draws() {
        let draws = |seed| {
            let mut sampler = Sampler::new(Sampling { seed: Some(seed), ..ALL }).unwrap();
            [(); 20].map(|()| sampler.sample(&[0.0; 50]).unwrap())
        };
        assert_eq!(draws(7), draws(7));
        assert_ne!(draws(7), draws(8));
    }

    #[test]
    fn greedy_breaks_ties_towards_the_lower_id() {
        let mut logits = [0.0; 100];
        (logits[40], logits[41], logits[90]) = (2.0, 2.0, 2.0);
        assert_eq!(Sampler::new(Sampling::GREEDY).unwrap().sample(&logits).unwrap(), 40);
    }

    #[test]
    fn logits_that_are_not_numbers_are_an_error() {
        for (settings, bad) in [(Sampling::GREEDY, f32::NAN), (Sampling::default(), -f32::NAN), (ALL, f32::INFINITY)] {
            let mut logits: Vec<f32> = (0..500).map(|token| -token as f32).collect();
            logits[450] = bad;
            assert!(matches!(Sampler::new(settings).unwrap().sample(&logits), Err(Error::NotANumber)));
        }
        assert!(Sampler::new(ALL).unwrap().sample(&[]).is_err());
    }

    #[test]
    fn settings_out_of_range_are_refused() {
        assert!(Sampler::new(Sampling { temperature: -1.0, ..ALL }).is_err());
        assert!(Sampler::new(Sampling { top_p: f32::NAN, ..ALL }).is_err());
        assert!(Sampler::new(Sampling { min_p: 2.0, ..ALL }).is_err());
    }
}

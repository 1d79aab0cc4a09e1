//! Choosing the next token from logits.

mod constraint;
mod logprobs;
mod penalties;

use fastrand::Rng;
use raddle_cpu::Shortlist;
use raddle_ir::{Draw, Penalty};
use raddle_text::SamplingDefaults;

pub(crate) use self::constraint::Mask;
pub use self::constraint::{Constraint, ConstraintError};
pub use self::logprobs::Logprobs;
use self::penalties::Penalties;
use crate::error::{Error, Result};

/// How to choose. As in llama.cpp, the penalties and the three filters apply in the order of these fields, and the
/// temperature then shapes what is left.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or the reply; 1
    /// changes nothing.
    pub repetition_penalty: f32,
    /// Is taken off the logit of each token in the reply.
    pub presence_penalty: f32,
    /// Is taken off a token's logit for each time that it is in the reply.
    pub frequency_penalty: f32,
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
        Self { top_k: 40, top_p: 0.95, min_p: 0.05, temperature: 0.8, ..Self::GREEDY }
    }
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self {
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        top_k: 1,
        top_p: 1.0,
        min_p: 0.0,
        temperature: 0.0,
        seed: None,
    };
}

/// The defaults, with each setting that the model's files give in place of its own.
impl From<SamplingDefaults> for Sampling {
    fn from(model: SamplingDefaults) -> Self {
        let own = Self::default();
        Self {
            repetition_penalty: model.repetition_penalty.unwrap_or(own.repetition_penalty),
            top_k: model.top_k.unwrap_or(own.top_k),
            top_p: model.top_p.unwrap_or(own.top_p),
            min_p: model.min_p.unwrap_or(own.min_p),
            temperature: model.temperature.unwrap_or(own.temperature),
            ..own
        }
    }
}

/// Draws tokens, with one random number for each. After its first draw it allocates nothing.
///
/// ```
/// use raddle::{Sampler, Sampling};
///
/// let mut sampler = Sampler::new(Sampling { presence_penalty: 1.0, ..Sampling::GREEDY })?;
/// let logits = [0.0, 2.0, 1.5];
/// assert_eq!([sampler.sample(&logits)?, sampler.sample(&logits)?], [1, 2]);
/// # Ok::<(), raddle::Error>(())
/// ```
pub struct Sampler {
    settings: Sampling,
    rng: Rng,
    shortlist: Shortlist,
    penalties: Option<Penalties>,
    steering: Steering,
    /// The logits with the bias, the penalties and the constraint.
    adjusted: Vec<f32>,
    /// Those of the last draw.
    logprobs: Option<Logprobs>,
}

/// What a request can ask of a draw besides its [`Sampling`].
#[derive(Default)]
pub(crate) struct Steering {
    pub(crate) bias: Vec<(u32, f32)>,
    pub(crate) mask: Option<Mask>,
    /// If log-probabilities are wanted: of how many tokens besides the one that is drawn.
    pub(crate) alternatives: Option<usize>,
}

impl Sampler {
    /// A sampler with these settings, if they are in range.
    pub fn new(settings: Sampling) -> Result<Self> {
        Self::steered(settings, Steering::default())
    }

    pub(crate) fn steered(settings: Sampling, steering: Steering) -> Result<Self> {
        let Sampling { top_p, min_p, temperature, seed, .. } = settings;
        if !(0.0..=1.0).contains(&top_p)
            || !(0.0..=1.0).contains(&min_p)
            || !(0.0..f32::INFINITY).contains(&temperature)
        {
            return Err(Error::Usage(format!(
                "top-p ({top_p}) and min-p ({min_p}) must be from 0 to 1, and the temperature ({temperature}) at least 0"
            )));
        } else if let Some((token, bias)) = steering.bias.iter().find(|(_, bias)| bias.is_nan() || *bias > f32::MAX) {
            return Err(Error::Usage(format!(
                "the bias of token {token} must be finite or minus infinity, not {bias}"
            )));
        } else if let Some(count) = steering.alternatives.filter(|&count| count > Logprobs::MAX_TOP) {
            let most = Logprobs::MAX_TOP;
            return Err(Error::Usage(format!("log-probabilities come with at most {most} alternatives, not {count}")));
        }
        Ok(Self {
            settings,
            rng: seed.map_or_else(Rng::new, Rng::with_seed),
            shortlist: Shortlist::default(),
            penalties: Penalties::new(settings)?,
            steering,
            adjusted: Vec::new(),
            logprobs: None,
        })
    }

    /// Begins a reply: the penalties forget the tokens so far, and take note of `prompt`. The random numbers go on.
    pub fn start(&mut self, prompt: &[u32]) {
        self.penalties.iter_mut().for_each(|penalties| penalties.start(prompt));
    }

    /// Draws a token. A logit of minus infinity rules its token out.
    pub fn sample(&mut self, logits: &[f32]) -> Result<u32> {
        let draw = self.peek(0);
        let token = if self.adjusts() {
            self.adjust(logits)?;
            self.shortlist.draw(&draw, &self.adjusted).ok_or_else(|| {
                let is_empty = self.adjusted.iter().all(|&logit| logit == f32::NEG_INFINITY);
                if is_empty { Error::NoTokenAllowed } else { Error::NotANumber }
            })?
        } else {
            self.shortlist.draw(&draw, logits).ok_or(Error::NotANumber)?
        };
        self.take(token, logits)
    }

    /// Makes `token` the outcome of the next draw. It looks at `logits` only if it
    /// [wants log-probabilities](Self::wants_logprobs).
    pub(crate) fn take(&mut self, token: u32, logits: &[f32]) -> Result<u32> {
        self.rng.f64();
        self.penalties.iter_mut().for_each(|penalties| penalties.record(token));
        self.steering.mask.as_mut().map_or(Ok(()), |mask| mask.accept(token))?;
        let logprobs = |count| Logprobs::new(logits, token, count, &mut self.shortlist).ok_or(Error::NotANumber);
        self.logprobs = self.steering.alternatives.map(logprobs).transpose()?;
        Ok(token)
    }

    /// Does the part of the next [`sample`](Self::sample) that needs no logits, so that it can overlap with their step.
    pub(crate) fn prepare(&mut self) {
        self.steering.mask.iter_mut().for_each(Mask::prepare);
    }

    pub(crate) fn take_logprobs(&mut self) -> Option<Logprobs> {
        self.logprobs.take()
    }

    pub(crate) fn wants_logprobs(&self) -> bool {
        self.steering.alternatives.is_some()
    }

    /// Whether a [`Draw`] and a [`Penalty`] say all that decides its token, so that a device can draw it.
    pub(crate) fn can_delegate(&self) -> bool {
        let Steering { bias, mask, .. } = &self.steering;
        bias.is_empty() && mask.is_none() && self.penalties.as_ref().is_none_or(Penalties::can_delegate)
    }

    /// Tells it the size of the vocabulary, which it otherwise learns from the logits.
    pub(crate) fn fit(&mut self, vocab: usize) {
        self.penalties.iter_mut().for_each(|penalties| penalties.fit(vocab));
    }

    /// Its penalty, if any, with a mark for each token that it has been [fitted](Self::fit) to.
    pub(crate) fn penalty(&self) -> Option<(Penalty, &[u32])> {
        self.penalties.as_ref().map(Penalties::for_device)
    }

    fn adjusts(&self) -> bool {
        self.penalties.is_some() || !self.steering.bias.is_empty() || self.steering.mask.is_some()
    }

    fn adjust(&mut self, logits: &[f32]) -> Result<()> {
        logits.clone_into(&mut self.adjusted);
        for &(token, bias) in &self.steering.bias {
            let logit = &mut self.adjusted[token as usize];
            *logit = saturate(*logit + bias);
        }
        self.penalties.iter_mut().for_each(|penalties| penalties.apply(&mut self.adjusted));
        self.steering.mask.as_mut().map_or(Ok(()), |mask| mask.apply(&mut self.adjusted))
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
}

/// An extreme setting must not look like a damaged model. NaN stays what it is.
fn saturate(logit: f32) -> f32 {
    logit.clamp(f32::NEG_INFINITY, f32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Sampling = Sampling { top_k: 0, temperature: 1.0, seed: Some(1), ..Sampling::GREEDY };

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
        assert!(Sampler::new(Sampling { repetition_penalty: 0.0, ..ALL }).is_err());
        assert!(Sampler::new(Sampling { frequency_penalty: f32::NAN, ..ALL }).is_err());
        assert!(Sampler::steered(ALL, Steering { bias: vec![(0, f32::INFINITY)], ..Steering::default() }).is_err());
        assert!(Sampler::steered(ALL, Steering { alternatives: Some(65), ..Steering::default() }).is_err());
    }

    #[test]
    fn a_bias_moves_the_draw_but_not_the_logprobs() {
        let steered = |bias| Sampler::steered(Sampling::GREEDY, Steering { bias, mask: None, alternatives: Some(2) });
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(|p| p.ln() + 90.0);
        let mut sampler = steered(vec![(1, f32::NEG_INFINITY), (0, 1.2)]).unwrap();
        assert_eq!(sampler.sample(&logits).unwrap(), 0);
        let Logprobs { chosen, top } = sampler.take_logprobs().unwrap();
        let percent = |logprob: f32| (100.0 * logprob.exp()).round();
        assert_eq!(percent(chosen), 10.0);
        assert_eq!(Vec::from_iter(top.iter().map(|&(token, it)| (token, percent(it)))), [(1, 40.0), (3, 30.0)]);

        let mut banning = steered((0..4).map(|token| (token, f32::NEG_INFINITY)).collect()).unwrap();
        assert!(matches!(banning.sample(&logits), Err(Error::NoTokenAllowed)));
    }

    #[test]
    fn logprobs_are_always_numbers() {
        let steering = Steering { bias: vec![(0, -1.0)], mask: None, alternatives: Some(3) };
        let mut sampler = Sampler::steered(Sampling::GREEDY, steering).unwrap();
        assert_eq!(sampler.sample(&[f32::NEG_INFINITY, 7.0, f32::NEG_INFINITY]).unwrap(), 1);
        assert_eq!(sampler.take_logprobs(), Some(Logprobs { chosen: 0.0, top: vec![(1, 0.0)] }));
        // The bias makes this finite for the draw.
        assert!(matches!(sampler.sample(&[f32::INFINITY, 7.0]), Err(Error::NotANumber)));
    }

    #[test]
    fn a_device_can_stand_in_but_for_a_frequency_penalty_or_a_bias() {
        let delegates = |settings, steering| Sampler::steered(settings, steering).unwrap().can_delegate();
        let penalized = Sampling { repetition_penalty: 1.05, presence_penalty: 1.5, ..Sampling::default() };
        assert!(delegates(penalized, Steering { alternatives: Some(5), ..Steering::default() }));
        assert!(!delegates(Sampling { frequency_penalty: 0.1, ..penalized }, Steering::default()));
        assert!(!delegates(Sampling { repetition_penalty: 1e-38, ..penalized }, Steering::default()));
        assert!(!delegates(penalized, Steering { bias: vec![(0, 1.0)], ..Steering::default() }));
    }

    #[test]
    fn a_models_repetition_penalty_is_applied_to_its_prompt() {
        let mut defaults = SamplingDefaults::default();
        (defaults.repetition_penalty, defaults.temperature) = (Some(1.5), Some(0.0));
        let mut sampler = Sampler::new(defaults.into()).unwrap();
        sampler.start(&[1]);
        assert_eq!(sampler.sample(&[0.0, 4.0, 3.0]).unwrap(), 2);
    }
}

//! The flags that say how tokens are drawn.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use raddle::Sampling;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// The temperature; 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, value_name = "T", value_parser = within(0.0..=1e6))]
    temp: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 or -1 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(i32).range(-1..))]
    top_k: Option<i32>,
    /// Keep the likeliest tokens up to this share of the probability [default: the model's, or 0.95]
    #[arg(long, value_name = "P", value_parser = within(0.0..=1.0))]
    top_p: Option<f32>,
    /// Keep the tokens with at least this share of the likeliest one's probability [default: the model's, or 0.05]
    #[arg(long, value_name = "P", value_parser = within(0.0..=1.0))]
    min_p: Option<f32>,
    /// Divide the logits of the tokens so far by this; 1 is off [default: the model's, or 1]
    #[arg(long, value_name = "F", value_parser = within(0.01..=100.0))]
    repeat_penalty: Option<f32>,
    /// Take this off the logit of each token in the reply
    #[arg(long, value_name = "F", default_value_t = 0.0, value_parser = within(-100.0..=100.0))]
    presence_penalty: f32,
    /// Take this off a token's logit for each time that it is in the reply
    #[arg(long, value_name = "F", default_value_t = 0.0, value_parser = within(-100.0..=100.0))]
    frequency_penalty: f32,
    /// Make the reply repeatable; -1 for a random seed
    #[arg(short, long, value_name = "S", default_value_t = -1, value_parser = clap::value_parser!(i64).range(-1..))]
    seed: i64,
}

impl SamplingArgs {
    pub fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            repetition_penalty: self.repeat_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            top_k: self.top_k.map_or(defaults.top_k, |top_k| top_k.try_into().unwrap_or(0)),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            temperature: self.temp.unwrap_or(defaults.temperature),
            seed: self.seed.try_into().ok(),
        }
    }
}

fn within(range: RangeInclusive<f32>) -> impl Fn(&str) -> Result<f32> + Clone {
    move |text| {
        let number = text.parse()?;
        ensure!(range.contains(&number), "it must be from {} to {}", range.start(), range.end());
        Ok(number)
    }
}

//! The flags that say how tokens are drawn.

use anyhow::{Result, ensure};
use raddle::Sampling;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
pub struct SamplingArgs {
    /// The temperature; 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, value_name = "T", value_parser = up_to(1e6))]
    temp: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens up to this share of the probability [default: the model's, or 0.95]
    #[arg(long, value_name = "P", value_parser = up_to(1.0))]
    top_p: Option<f32>,
    /// Keep the tokens with at least this share of the likeliest one's probability [default: the model's, or 0.05]
    #[arg(long, value_name = "P", value_parser = up_to(1.0))]
    min_p: Option<f32>,
    /// Make the reply repeatable; -1 for a random seed
    #[arg(short, long, value_name = "S", default_value_t = -1, value_parser = clap::value_parser!(i64).range(-1..))]
    seed: i64,
}

impl SamplingArgs {
    pub fn over(&self, defaults: Sampling) -> Sampling {
        Sampling {
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            temperature: self.temp.unwrap_or(defaults.temperature),
            seed: self.seed.try_into().ok(),
            ..defaults
        }
    }
}

fn up_to(limit: f32) -> impl Fn(&str) -> Result<f32> + Clone {
    move |text| {
        let number = text.parse()?;
        ensure!(number >= 0.0, "it must be at least 0");
        ensure!(number <= limit, "it must be at most {limit}");
        Ok(number)
    }
}

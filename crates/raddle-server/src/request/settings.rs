//! The parameters that both endpoints read alike: how tokens are drawn, where a reply stops, and how it is sent.

use std::collections::BTreeMap;

use raddle::{Sampling, StopStrings};

use super::Reception;
use super::fields::Fields;
use crate::refusal::Answered;

const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    Whole,
    Stream,
    StreamWithUsage,
}

pub(crate) struct Settings {
    pub delivery: Delivery,
    /// The replies to each prompt.
    pub copies: usize,
    pub sampling: Sampling,
    pub logit_bias: Vec<(u32, f32)>,
    pub stop_strings: StopStrings,
    pub ignores_end_of_turn: bool,
}

impl Reception<'_> {
    pub(super) fn settings(self, fields: &mut Fields) -> Answered<Settings> {
        Ok(Settings {
            delivery: delivery(fields)?,
            copies: fields.within("n", 1..=self.capacity)?.unwrap_or(1),
            sampling: sampling(fields, self.options.sampling)?,
            logit_bias: self.logit_bias(fields)?,
            stop_strings: stop_strings(fields)?,
            ignores_end_of_turn: fields.flag("ignore_eos")?,
        })
    }

    fn logit_bias(self, fields: &mut Fields) -> Answered<Vec<(u32, f32)>> {
        let (biases, vocab) = (fields.take("logit_bias")?, self.language.tokenizer.vocab_size());
        let read = |(key, bias): (String, f32)| match key.parse::<u32>() {
            Ok(token) if (token as usize) < vocab && bias.abs() <= 100.0 => Ok((token, bias)),
            _ => Err(fields.invalid(
                "logit_bias",
                format!("expected token ids below {vocab} with biases from -100 to 100, found {key:?}: {bias}"),
            )),
        };
        biases.into_iter().flat_map(BTreeMap::into_iter).map(read).collect()
    }
}

fn delivery(fields: &mut Fields) -> Answered<Delivery> {
    let mut has_usage = false;
    if let Some(mut options) = fields.object("stream_options")? {
        has_usage = options.flag("include_usage")?;
        options.only("include_obfuscation", false)?;
        options.finish()?;
    }
    Ok(match (fields.flag("stream")?, has_usage) {
        (false, _) => Delivery::Whole,
        (true, false) => Delivery::Stream,
        (true, true) => Delivery::StreamWithUsage,
    })
}

fn sampling(fields: &mut Fields, defaults: Sampling) -> Answered<Sampling> {
    let repetition = fields.either("repetition_penalty", "repeat_penalty")?;
    // Other servers' clients turn top-k off with -1.
    let top_k = fields.within("top_k", -1..=i32::MAX)?.map(|top_k| top_k.max(0) as usize);
    let seed = fields.within("seed", i128::from(i64::MIN)..=i128::from(u64::MAX))?.map(|seed| seed as u64);
    let mut number = |name, range, default| Answered::Ok(fields.within(name, range)?.unwrap_or(default));
    Ok(Sampling {
        top_k: top_k.unwrap_or(defaults.top_k),
        top_p: number("top_p", 0.0..=1.0, defaults.top_p)?,
        min_p: number("min_p", 0.0..=1.0, defaults.min_p)?,
        temperature: number("temperature", 0.0..=2.0, defaults.temperature)?,
        repetition_penalty: number(repetition, 0.01..=100.0, defaults.repetition_penalty)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, defaults.frequency_penalty)?,
        seed: seed.or(defaults.seed),
    })
}

fn stop_strings(fields: &mut Fields) -> Answered<StopStrings> {
    let strings: Vec<String> =
        if fields.is_text("stop") { vec![fields.require("stop")?] } else { fields.take("stop")?.unwrap_or_default() };
    if strings.len() > MAX_STOP_STRINGS || strings.iter().any(|it| !(1..=MAX_STOP_BYTES).contains(&it.len())) {
        let reason = format!("expected at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes");
        return Err(fields.invalid("stop", reason));
    }
    Ok(StopStrings::new(strings)?)
}

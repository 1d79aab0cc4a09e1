//! The parameters of `/v1/chat/completions`.

use std::sync::Arc;

use raddle::text::ChatOptions;
use serde_json::json;

use super::fields::Fields;
use super::tools::{self, Offer};
use super::{MAX_TOP_LOGPROBS, Prompt, Reception, Task, max_tokens, messages, response_format};
use crate::calls::Tool;
use crate::dialect::Dialect;
use crate::grammar::Answer;
use crate::refusal::{Answered, Refusal};

impl Reception<'_> {
    pub(super) fn chat(self, mut fields: Fields) -> Answered<Task> {
        let tokenizer = &self.language.tokenizer;
        let dialect = self.language.dialect.as_ref().ok_or_else(|| {
            let reason = "the model has no chat template: use /v1/completions, or serve it with --chat-template";
            Refusal::unsupported("messages", reason)
        })?;
        let mut messages = messages::read(&mut fields, dialect)?;
        let offer = tools::read(&mut fields, dialect)?;
        let schema = response_format(&mut fields)?;
        let mut options = thinking(&mut fields, dialect)?;
        let logprobs = logprobs(&mut fields)?;
        let limit = max_tokens(&mut fields)?;
        fields.only("modalities", json!(["text"]))?;
        fields.only("verbosity", "medium")?;
        fields.only("store", false)?;
        // A prediction only makes a reply sooner.
        fields.skip(&["prediction"]);
        fields.finish()?;

        // Rendering takes longer than tokenizing, and every turn has a token.
        if messages.len() > self.context {
            return Err(Refusal::too_long(self.context, "more"));
        }
        if let Some(Offer { toolbox, .. }) = &offer {
            options.tools = toolbox.tools.iter().map(Tool::declaration).collect();
            if !dialect.declares_tools {
                messages::add_instructions(&mut messages, &toolbox.instructions());
            }
        }
        let tokens = dialect.template.encode_within(tokenizer, &messages, &options, self.context);
        let tokens = tokens.map_err(|error| Refusal::of_text("messages", error))?;
        let thought = dialect.thought_after(&tokens, tokenizer);

        let answer = match (&offer, &schema) {
            (Some(Offer { is_required: true, .. }), _) => Some(Answer::Calls),
            (Some(Offer { toolbox, .. }), Some(_)) if toolbox.format.opener().is_none() => {
                let reason = "this model's calls are bare JSON, and could not be told from the answer: leave out tools";
                return Err(Refusal::unsupported("response_format", reason));
            }
            (_, Some(schema)) => Some(Answer::Json(schema)),
            (Some(Offer { toolbox, .. }), None) if toolbox.tools.iter().any(|tool| tool.is_strict) => {
                Some(Answer::Text)
            }
            _ => None,
        };
        let toolbox = offer.map(|offer| Arc::new(offer.toolbox));
        let guide = answer.map(|answer| self.guide(thought, answer, toolbox.as_deref())).transpose()?;
        Ok(Task { prompts: vec![Prompt { tokens, echo: String::new() }], limit, logprobs, thought, toolbox, guide })
    }
}

fn logprobs(fields: &mut Fields) -> Answered<Option<usize>> {
    match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0)) {
        (true, top) => Ok(Some(top)),
        (false, 0) => Ok(None),
        (false, _) => Err(fields.invalid("top_logprobs", "it needs logprobs to be true")),
    }
}

/// Whether the model thinks, and how hard.
fn thinking(fields: &mut Fields, dialect: &Dialect) -> Answered<ChatOptions> {
    let mut options = ChatOptions::default();
    let mut wishes = Vec::new();
    match fields.take::<String>("reasoning_effort")?.as_deref() {
        None => {}
        Some("none") => wishes.push((fields.path("reasoning_effort"), false)),
        Some(effort) if dialect.has_effort => drop(options.variables.insert("reasoning_effort".into(), effort.into())),
        Some("medium") => wishes.push((fields.path("reasoning_effort"), true)),
        Some(_) => {
            let reason = "this model has no degrees of effort: give none to turn thinking off, or medium to turn it on";
            return Err(fields.unsupported("reasoning_effort", reason));
        }
    }
    if let Some(mut variables) = fields.object("chat_template_kwargs")? {
        wishes.extend(variables.take("enable_thinking")?.map(|thinks| (variables.path("enable_thinking"), thinks)));
        variables.finish()?;
    }
    for (parameter, thinks) in wishes {
        if !dialect.has_thinking_switch && thinks != dialect.marks.is_some() {
            let reason = if thinks { "this model does not think" } else { "this model cannot be kept from thinking" };
            return Err(Refusal::unsupported(&parameter, reason));
        }
        if options.thinking.replace(thinks) == Some(!thinks) {
            return Err(Refusal::invalid(&parameter, "it contradicts reasoning_effort"));
        }
    }
    Ok(options)
}

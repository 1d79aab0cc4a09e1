//! Writes what a reply may be as a grammar, in llguidance's dialect of Lark.

use raddle::text::Tokenizer;
use serde_json::{Map, Value, json};

use crate::calls::{CallFormat, DEEPSEEK_BEGIN, DEEPSEEK_END, DEEPSEEK_SEPARATOR, GEMMA_QUOTE, Tool, Toolbox};
use crate::dialect::Thought;
use crate::schema::{self, Budget};

const COMMON_RULES: &str = r#"
TEXT: /(?s:.+)/
UNBRACED_TEXT: /[^{\s](?s:.*)/
GAP: /\n{1,2}/
"#;

const XML_RULES: &str = r#"
own_arguments: ("<parameter=" /[^<>\s]+/ ">\n" xml_value)*
xml_value[lazy]: /(?s:.*)/ "\n</parameter>\n"
"#;

const GEMMA_RULES: &str = r#"
own_arguments: "{" (pair ("," pair)*)? "}"
pair: /[\w.-]+/ ":" value
value: string | own_arguments | "[" (value ("," value)*)? "]" | /true|false|null|-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?/
"#;

/// What may follow the reasoning.
#[derive(Clone, Copy)]
pub(crate) enum Answer<'a> {
    /// Any text.
    Text,
    /// JSON of this schema.
    Json(&'a Map<String, Value>),
    /// Nothing but calls.
    Calls,
}

/// The tools whose arguments are held to their schemas. The others' are any object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Enforce {
    All,
    Strict,
}

pub(crate) struct Grammar<'a> {
    tokenizer: &'a Tokenizer,
    source: String,
    schemas: Vec<Map<String, Value>>,
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

impl<'a> Grammar<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        thought: Thought,
        answer: Answer<'_>,
        toolbox: Option<&Toolbox>,
        enforce: Enforce,
    ) -> Self {
        let mut grammar = Self { tokenizer, source: COMMON_RULES.to_owned(), schemas: Vec::new() };
        let thought = match thought {
            Thought::Absent => String::new(),
            Thought::Open(marks) => format!("{} GAP?", grammar.until("thought", marks.closer)),
            Thought::Possible(marks) => {
                let (opener, label) = (grammar.marker(marks.opener), literal(marks.label));
                format!("({opener} {label} {} GAP?)?", grammar.until("thought", marks.closer))
            }
        };
        let opener = toolbox.and_then(|toolbox| toolbox.format.opener());
        let plain = match answer {
            Answer::Text => Some(if opener.is_some() { "TEXT" } else { "UNBRACED_TEXT" }.to_owned()),
            Answer::Json(schema) => Some(grammar.json(schema.clone())),
            Answer::Calls => None,
        };
        let calls = toolbox.map(|toolbox| {
            let lead = match (opener, answer) {
                (None, _) => String::new(),
                (Some(opener), Answer::Text) => grammar.until("lead", opener).to_owned(),
                (Some(opener), _) => grammar.marker(opener),
            };
            format!("{lead} {}", grammar.calls(toolbox, enforce))
        });
        let answers: Vec<_> = plain.into_iter().chain(calls).collect();
        grammar.rule("answer", &answers.join(" | "));
        grammar.rule("start", &format!("{thought} answer"));
        grammar
    }

    fn rule(&mut self, name: &str, body: &str) {
        self.source += &format!("{name}: {body}\n");
    }

    fn control(&self, spelling: &str) -> Option<u32> {
        self.tokenizer.id_of(spelling).filter(|&token| self.tokenizer.is_control(token))
    }

    fn marker(&self, spelling: &str) -> String {
        self.control(spelling).map_or_else(|| literal(spelling), |token| format!("<[{token}]>"))
    }

    /// Defines a rule for any text up to the first `marker`, and that marker.
    fn until(&mut self, name: &'static str, marker: &str) -> &'static str {
        match self.control(marker) {
            Some(_) => self.rule(name, &format!("TEXT? {}", self.marker(marker))),
            None => self.rule(&format!("{name}[lazy]"), &format!("/(?s:.*)/ {}", literal(marker))),
        }
        name
    }

    /// Names a schema, whose rule is written at the end.
    fn json(&mut self, schema: Map<String, Value>) -> String {
        self.schemas.push(schema);
        format!("schema_{}", self.schemas.len())
    }

    /// The size of its schemas, as compact JSON.
    pub fn schema_bytes(&self) -> usize {
        self.schemas.iter().map(|schema| json!(schema).to_string().len()).sum()
    }

    /// Fails if its schemas cannot be enforced, with the work that those of `schema_bytes` may take.
    pub fn into_source(mut self, schema_bytes: usize) -> Result<String, String> {
        let mut budget = Budget::for_bytes(schema_bytes);
        for (schema, number) in std::mem::take(&mut self.schemas).into_iter().zip(1..) {
            self.rule(&format!("schema_{number}"), &schema::embed(schema, &mut budget)?);
        }
        Ok(self.source)
    }

    /// All that follows the opener.
    fn calls(&mut self, toolbox: &Toolbox, enforce: Enforce) -> String {
        let format = toolbox.format;
        let each: Vec<_> = toolbox.tools.iter().map(|tool| self.call(format, tool, enforce)).collect();
        self.rule("call", &each.join(" | "));
        let [opener, closer] = [format.opener(), format.closer()].map(|it| self.marker(it.unwrap_or_default()));
        let more = |between: &str| if toolbox.is_parallel { format!("({between} call)*") } else { String::new() };
        match format {
            CallFormat::Hermes | CallFormat::Xml => {
                self.source += XML_RULES;
                format!("call {} {closer}", more(&format!(r#"{closer} "\n" {opener}"#)))
            }
            CallFormat::Gemma => {
                let string = format!("{} {}", self.marker(GEMMA_QUOTE), self.until("quoted", GEMMA_QUOTE));
                self.rule("string", &string);
                self.source += GEMMA_RULES;
                format!("call {} {closer}", more(&format!("{closer} {opener}")))
            }
            CallFormat::DeepSeek => format!("call {} {closer}", more(r#""\n""#)),
            CallFormat::Mistral => format!(r#""[" call {} "]""#, more(r#"", ""#)),
            CallFormat::Llama => "call".to_owned(),
        }
    }

    fn call(&mut self, format: CallFormat, tool: &Tool, enforce: Enforce) -> String {
        let name = &tool.name;
        // No schema applies to these two syntaxes, so a strict tool's arguments are JSON within the family's frame.
        let arguments = match format {
            CallFormat::Xml | CallFormat::Gemma if !tool.is_strict => "own_arguments".to_owned(),
            CallFormat::Xml => format!(r#"{} "\n""#, self.arguments(tool, enforce)),
            _ => self.arguments(tool, enforce),
        };
        let between = |before: &str, after: &str| format!("{} {arguments} {}", literal(before), literal(after));
        let head = |key: &str| format!(r#"{{"name": "{name}", "{key}": "#);
        match format {
            CallFormat::Hermes => between(&format!("\n{}", head("arguments")), "}\n"),
            CallFormat::Xml => between(&format!("\n<function={name}>\n"), "</function>\n"),
            CallFormat::Gemma => format!("{} {arguments}", literal(&format!("call:{name}"))),
            CallFormat::DeepSeek => {
                let [begin, separator, end] =
                    [DEEPSEEK_BEGIN, DEEPSEEK_SEPARATOR, DEEPSEEK_END].map(|it| self.marker(it));
                format!(r#"{begin} "function" {separator} {} {end}"#, between(&format!("{name}\n```json\n"), "\n```"))
            }
            CallFormat::Mistral => {
                format!(r#"{} {arguments} /(, "id": "[a-zA-Z0-9]{{9}}")?\}}/"#, literal(&head("arguments")))
            }
            CallFormat::Llama => between(&head("parameters"), "}"),
        }
    }

    fn arguments(&mut self, tool: &Tool, enforce: Enforce) -> String {
        let mut schema = match &tool.parameters {
            None => Map::from_iter([("additionalProperties".to_owned(), false.into())]),
            Some(schema) if tool.is_strict || enforce == Enforce::All => schema.clone(),
            Some(_) => Map::new(),
        };
        schema.insert("type".to_owned(), "object".into());
        self.json(schema)
    }
}

//! The `tools` of a chat, and the choice among them.

use serde_json::{Map, Value};

use super::fields::Fields;
use crate::calls::{CallFormat, Tool, Toolbox};
use crate::dialect::Dialect;
use crate::refusal::Answered;

pub(super) const NO_TOOLS: &str = "the model's chat template writes no calls of tools in a form that can be read back";

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;

/// The tools that the model is told of.
pub(super) struct Offer {
    pub toolbox: Toolbox,
    /// Whether it must call one.
    pub is_required: bool,
}

pub(super) fn read(fields: &mut Fields, dialect: &Dialect) -> Answered<Option<Offer>> {
    let declared = fields.objects("tools")?;
    if declared.len() > MAX_TOOLS {
        return Err(fields.invalid("tools", format!("expected at most {MAX_TOOLS}, found {}", declared.len())));
    }
    let mut tools = Vec::new();
    for declaration in declared {
        tools.push(tool(declaration, &tools)?);
    }
    let mut is_parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
    let mode = match fields.is_text("tool_choice") {
        true => fields.require("tool_choice")?,
        false => match fields.object("tool_choice")? {
            None => "auto".to_owned(),
            Some(choice) => narrow(choice, &mut tools, &mut is_parallel)?,
        },
    };
    let is_required = match mode.as_str() {
        "none" => return Ok(None),
        "auto" if tools.is_empty() => return Ok(None),
        "auto" => false,
        "required" if tools.is_empty() => return Err(fields.invalid("tool_choice", "there is no tool to call")),
        "required" => true,
        _ => return Err(fields.invalid("tool_choice", format!("expected none, auto or required, found {mode}"))),
    };
    let format = dialect.calls.filter(|&format| dialect.declares_tools || format == CallFormat::DeepSeek);
    let format = format.ok_or_else(|| fields.unsupported("tools", NO_TOOLS))?;
    // Llama's template refuses a turn with several calls, so such a reply could never be sent back.
    let is_parallel = is_parallel && format != CallFormat::Llama;
    Ok(Some(Offer { toolbox: Toolbox { format, tools, is_parallel }, is_required }))
}

fn tool(mut declaration: Fields, earlier: &[Tool]) -> Answered<Tool> {
    declaration.only("type", "function")?;
    declaration.skip(&["cache_control"]);
    let mut function = declaration.require_object("function")?;
    let name: String = function.require("name")?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) {
        return Err(function.invalid("name", format!("expected 1 to {MAX_NAME_BYTES} letters, digits, _, - or dots")));
    }
    if earlier.iter().any(|tool| tool.name == name) {
        return Err(function.invalid("name", format!("an earlier tool is named {name} too")));
    }
    let parameters: Option<Map<String, Value>> = function.take("parameters")?;
    if parameters.as_ref().and_then(|schema| schema.get("type")).is_some_and(|kind| kind != "object") {
        return Err(function.invalid("parameters", "expected the schema of an object"));
    }
    let tool =
        Tool { name, parameters, description: function.take("description")?, is_strict: function.flag("strict")? };
    declaration.finish().and(function.finish()).map(|()| tool)
}

/// Leaves the tools that a choice names, and gives its mode.
fn narrow(mut choice: Fields, tools: &mut Vec<Tool>, is_parallel: &mut bool) -> Answered<String> {
    let name = |reference: &mut Fields| {
        let mut function = reference.require_object("function")?;
        let name: String = function.require("name")?;
        match tools.iter().any(|tool| tool.name == name) {
            true => function.finish().map(|()| name),
            false => Err(function.invalid("name", format!("no tool is named {name}"))),
        }
    };
    let (names, mode) = match choice.require::<String>("type")?.as_str() {
        "function" => {
            *is_parallel = false;
            (vec![name(&mut choice)?], "required".to_owned())
        }
        "allowed_tools" => {
            let mut allowed = choice.require_object("allowed_tools")?;
            let listed = |mut reference: Fields| {
                reference.only("type", "function")?;
                let name = name(&mut reference)?;
                reference.finish().map(|()| name)
            };
            let names = allowed.objects("tools")?.into_iter().map(listed).collect::<Answered<_>>()?;
            let mode = allowed.require("mode")?;
            allowed.finish()?;
            (names, mode)
        }
        other => return Err(choice.unsupported("type", format!("expected function or allowed_tools, found {other}"))),
    };
    tools.retain(|tool| names.contains(&tool.name));
    choice.finish().map(|()| mode)
}

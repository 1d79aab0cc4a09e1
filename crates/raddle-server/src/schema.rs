//! Makes a client's JSON schema one that llguidance enforces in full, or says why it cannot be.

use serde_json::{Map, Value, json};

/// Enough to indent, and bounded, since a model that is kept from what it wants to write may write spaces for ever.
const JSON_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";

/// llguidance reads a number as `f64`, which tells integers apart up to here. Near the ends of `i64` it recurses
/// without end.
const MAX_EXACT: f64 = ((1u64 << 53) - 1) as f64;

/// It multiplies the digits of two divisors in 32 bits.
const MAX_DIVISOR: f64 = u16::MAX as f64;

/// The schema as a part of a grammar.
pub(crate) fn embed(mut schema: Map<String, Value>) -> Result<String, String> {
    // Under an old draft's name, llguidance would pass over the keywords that came later.
    schema.shift_remove("$schema");
    // This replaces the client's own options, with which keywords could be passed over too.
    schema.insert("x-guidance".to_owned(), json!({ "whitespace_pattern": JSON_SPACE }));
    let schema = Value::from(schema);
    check_numbers(&schema, "").map(|()| format!("%json {schema}"))
}

/// Checks the value of a keyword. A reference may point anywhere, so every object counts as a schema.
fn check_numbers(value: &Value, keyword: &str) -> Result<(), String> {
    let is_literal = matches!(keyword, "const" | "enum");
    let limit = match keyword {
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "const" | "enum" => MAX_EXACT,
        "multipleOf" => MAX_DIVISOR,
        _ => f64::INFINITY,
    };
    match value {
        Value::Object(fields) => {
            fields.iter().try_for_each(|(key, value)| check_numbers(value, if is_literal { keyword } else { key }))
        }
        Value::Array(items) => items.iter().try_for_each(|item| check_numbers(item, keyword)),
        _ if value.as_f64().is_some_and(|number| number.abs() > limit) => {
            Err(format!("{keyword} is limited to ±{limit}, found {value}"))
        }
        _ => Ok(()),
    }
}

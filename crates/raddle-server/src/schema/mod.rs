//! Makes a client's JSON schema one that llguidance enforces in full, or says why it cannot be.

mod numbers;
mod work;

use serde_json::{Map, Value, json};

pub(crate) use self::work::Budget;

/// Enough to indent, and bounded, since a model that is kept from what it wants to write may write spaces for ever.
const JSON_SPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";

/// The schema as a part of a grammar.
pub(crate) fn embed(mut schema: Map<String, Value>, budget: &mut Budget) -> Result<String, String> {
    // Under an old draft's name, llguidance would pass over the keywords that came later.
    schema.shift_remove("$schema");
    // This replaces the client's own options, with which keywords could be passed over too.
    schema.insert("x-guidance".to_owned(), json!({ "whitespace_pattern": JSON_SPACE }));
    let schema = Value::from(schema);
    work::survey(&schema, budget).map(|()| format!("%json {schema}"))
}

/// The items of a keyword's list, or its value if that stands alone.
pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter()
}

//! A GGUF file's metadata as JSON.

use serde_json::{Map, json};

use super::Gguf;
use super::value::Value;

impl Gguf {
    pub fn all_settings(&self) -> Map<String, serde_json::Value> {
        let to_json = |value: &Value| match *value {
            Value::Integer(number) => serde_json::Number::from_i128(number).into(),
            // Nearly all are single precision in the file, and would show digits that nobody wrote.
            Value::Float(number) => (number as f32).to_string().parse::<f64>().ok().into(),
            Value::Bool(flag) => flag.into(),
            Value::String(ref range) => String::from_utf8_lossy(&self.file.bytes()[range.clone()]).into(),
            Value::Array { len, .. } => json!({ "length": len }),
        };
        self.metadata.iter().map(|(key, value)| (key.clone(), to_json(value))).collect()
    }
}

//! The `tojson` filter of `transformers`, which is Python's `json.dumps`. Jinja's own would escape HTML.

use minijinja::Error;
use minijinja::value::{Kwargs, Value, ValueKind};

use crate::jinja::{MAX_CONTAINER_BYTES, failure};

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 64;

pub(crate) fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(both) => both.try_into().map_err(|_| failure("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (is_ascii, sorts_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    if let Some(width) = indent.filter(|&width| width > MAX_INDENT) {
        return Err(failure(format!("tojson(indent={width}) is too wide")));
    }
    let mut writer = Writer { indent, comma, colon, is_ascii, sorts_keys, json: String::new() };
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct Writer {
    indent: Option<usize>,
    comma: String,
    colon: String,
    is_ascii: bool,
    sorts_keys: bool,
    json: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if self.json.len() > MAX_CONTAINER_BYTES || depth > MAX_DEPTH {
            return Err(failure(format!("tojson is limited to {MAX_CONTAINER_BYTES} bytes and {MAX_DEPTH} levels")));
        }
        match value.kind() {
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.json += &value.to_string(),
            ValueKind::Number => self.json += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.text(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.each(['[', ']'], value.try_iter()?, depth, |writer, item| writer.value(&item, depth + 1))?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorts_keys {
                    keys.sort();
                }
                self.each(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.text(&key.to_string());
                    writer.json += &writer.colon;
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            kind => return Err(failure(format!("tojson cannot write a value of the kind {kind}"))),
        }
        Ok(())
    }

    fn each(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.json.push(open);
        let mut items = items.peekable();
        while let Some(item) = items.next() {
            self.new_line(depth + 1);
            write(self, item)?;
            match items.peek() {
                Some(_) => self.json += &self.comma,
                None => self.new_line(depth),
            }
        }
        self.json.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(width) = self.indent {
            self.json.push('\n');
            self.json += &" ".repeat(width * depth);
        }
    }

    fn text(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.is_ascii && character > '~' {
                self.json.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.json.push(character);
            }
        }
    }
}

/// Rust and Python turn to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}

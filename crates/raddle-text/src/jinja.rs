//! The dialect of Jinja in which `transformers` renders chat templates.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// A unit pays for one instruction or 64 bytes of data, so this bounds a rendering's time and, at 256 MiB, its memory.
const FUEL: u64 = 4 << 20;

/// The widest indent of `tojson`, whose output is paid for only once it exists.
const MAX_INDENT: usize = 64;

pub(crate) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    environment.add_filter("tojson", to_json);
    Ok(environment)
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`. Jinja's own filter would escape HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let ensure_ascii: Option<bool> = options.get("ensure_ascii")?;
    options.assert_all_used()?;
    match (indent, ensure_ascii) {
        (_, Some(true)) => Err(failure("tojson(ensure_ascii=true) is not supported")),
        (Some(width @ ..=MAX_INDENT), _) => {
            serialize(value, PrettyFormatter::with_indent(&[b' '; MAX_INDENT][..width]))
        }
        (Some(width), _) => Err(failure(format!("tojson(indent={width}) is too wide"))),
        (None, _) => serialize(value, Spaced),
    }
}

fn serialize(value: &Value, formatter: impl Formatter) -> Result<String, Error> {
    let mut json = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut json, formatter)).map_err(failure)?;
    String::from_utf8(json).map_err(failure)
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

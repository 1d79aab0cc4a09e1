//! The dialect of Jinja in which `transformers` renders chat templates.

use std::fmt::{self, Write};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

use crate::tojson::to_json;

/// A unit pays for one instruction or 64 bytes of data, so this bounds a rendering's time and, at 256 MiB, its memory.
const FUEL: u64 = 4 << 20;

/// The longest text of a list or a map. Fuel pays for a text only once it exists, and a list that holds another twice
/// doubles at no cost.
pub(crate) const MAX_CONTAINER_BYTES: usize = 16 << 20;

/// For what fuel misses, such as comparing two of those lists. Any other template runs out of fuel far sooner.
pub(crate) const DEADLINE: Duration = Duration::from_secs(10);

/// Freeing a list recurses as deep as the fuel lets it be nested. Only the part that is used takes memory.
const STACK_BYTES: usize = 256 << 20;

pub(crate) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    // Or an error would carry the template's values out of their thread.
    environment.set_debug(false);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    environment.set_formatter(|output, state, value| {
        check_size(value)?;
        minijinja::escape_formatter(output, state, value)
    });
    environment.add_filter("tojson", to_json);
    // Python's meanings, on which templates rely to tell absent tools from a list, and a text from its parts.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Map) || value.len().is_some()
    });
    Ok(environment)
}

pub(crate) fn compile(environment: &mut Environment<'static>, name: &'static str, source: &str) -> Result<(), Error> {
    // Jinja reads every kind of line ending as a newline.
    let source = source.replace("\r\n", "\n");
    // A `generation` block marks the assistant's words for training, and renders as its body.
    let tags = source.split_inclusive("{%").map(|rest| {
        let name = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match name {
            Some(name @ "generation") => rest.replacen(name, "with", 1),
            Some(name @ "endgeneration") => rest.replacen(name, "endwith", 1),
            _ => rest.to_owned(),
        }
    });
    environment.add_template_owned(name, tags.collect::<String>())
}

/// Renders on a thread of its own, which is left behind if it misses the deadline: it cannot be interrupted.
pub(crate) fn render(
    environment: &Arc<Environment<'static>>,
    name: &'static str,
    variables: Value,
    deadline: Duration,
) -> Result<String, Error> {
    let (environment, (sender, receiver)) = (environment.clone(), mpsc::channel());
    let work = move || sender.send(environment.get_template(name).and_then(|template| template.render(variables))).ok();
    thread::Builder::new().name("raddle-template".to_owned()).stack_size(STACK_BYTES).spawn(work).map_err(failure)?;
    receiver.recv_timeout(deadline).map_err(|_| failure(format!("it did not finish within {deadline:?}")))?
}

fn check_size(value: &Value) -> Result<(), Error> {
    struct Room(usize);

    impl Write for Room {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0 = self.0.checked_sub(text.len()).ok_or(fmt::Error)?;
            Ok(())
        }
    }

    if value.as_object().is_some() && write!(Room(MAX_CONTAINER_BYTES), "{value}").is_err() {
        return Err(failure(format!("the text of a list or a map is limited to {MAX_CONTAINER_BYTES} bytes")));
    }
    Ok(())
}

pub(crate) fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rendering spins until the process ends, so this test shares none with slow ones.
    #[test]
    fn a_rendering_that_fuel_does_not_end_meets_the_deadline() {
        let source = "{% set n = namespace(a=[], b=[]) %}\
            {% for _ in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}";
        let mut environment = environment().unwrap();
        compile(&mut environment, "endless", source).unwrap();
        let outcome = render(&Arc::new(environment), "endless", Value::UNDEFINED, Duration::from_millis(200));
        assert!(outcome.unwrap_err().to_string().contains("did not finish within 200ms"));
    }
}

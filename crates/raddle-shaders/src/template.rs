//! The directives that make up for WGSL's lack of conditional compilation, generics and unrolling.
//!
//! | Directive | Meaning |
//! |---|---|
//! | `#if NAME` or `#if NAME == 2`, `#else`, `#end` | Chooses lines by a constant; alone, by whether it is nonzero |
//! | `#each NAME`, `#end` | Repeats lines for each operand that has the constant `NAME`, with its name for `$` |
//! | `@unroll for (var i = 0u; i < BOUND; i++) {` | Repeats the body with `i` constant, so arrays stay in registers |
//! | `@rolled for (...) {` | Stays a loop unless it runs once, which drivers fail to notice |
//!
//! A bound is a sum of products and quotients of numbers and constants. Only the constants that Rust supplies can be
//! named. A directive that cannot be evaluated is left in the text, where the WGSL compiler points at it.

use std::collections::HashMap;

use crate::shader::{Constant, Value};

/// `text` with its directives carried out.
pub(crate) fn expand(text: &str, constants: &[Constant]) -> String {
    let count = |constant: &Constant| match constant.value {
        Value::Count(count) => Some((constant.to_string(), count)),
        Value::FloatBits(_) | Value::Call(..) => None,
    };
    Scope { constants, counts: constants.iter().filter_map(count).collect() }.expand(&text.lines().collect::<Vec<_>>())
}

struct Scope<'a> {
    constants: &'a [Constant],
    counts: HashMap<String, u32>,
}

impl Scope<'_> {
    fn expand(&self, mut lines: &[&str]) -> String {
        let mut text = String::new();
        while let [line, rest @ ..] = lines {
            let directive = self.choose(line, rest).or_else(|| self.repeat(line, rest));
            let (expanded, used) =
                directive.or_else(|| self.unroll(line, rest)).unwrap_or_else(|| (format!("{line}\n"), 0));
            text += &expanded;
            lines = &rest[used..];
        }
        text
    }

    /// Each directive gives its text and how many of the following lines it spans.
    fn choose(&self, line: &str, rest: &[&str]) -> Option<(String, usize)> {
        let condition = line.strip_prefix("#if ")?;
        let holds = match condition.split_once(" == ") {
            Some((left, right)) => self.evaluate(left)? == self.evaluate(right)?,
            None => self.evaluate(condition)? != 0,
        };
        let end = find_unnested(rest, "#end")?;
        let middle = find_unnested(&rest[..end], "#else").unwrap_or(end);
        let chosen = if holds { &rest[..middle] } else { &rest[end.min(middle + 1)..end] };
        Some((self.expand(chosen), end + 1))
    }

    fn repeat(&self, line: &str, rest: &[&str]) -> Option<(String, usize)> {
        let name = line.strip_prefix("#each ")?;
        let end = find_unnested(rest, "#end")?;
        let body = rest[..end].join("\n");
        let owners = self.constants.iter().filter(|constant| constant.name == name).filter_map(|found| found.owner);
        let copies =
            owners.map(|owner| self.expand(&body.replace('$', &owner.to_string()).lines().collect::<Vec<_>>()));
        Some((copies.collect(), end + 1))
    }

    fn unroll(&self, line: &str, rest: &[&str]) -> Option<(String, usize)> {
        let (indent, header) = line.split_once('@')?;
        let (attribute, header) = header.split_once(" for (var ")?;
        let (counter, header) = header.split_once(" = 0u; ")?;
        let count = self.evaluate(header.split_once(" < ")?.1.split_once(';')?.0)?;
        match attribute {
            "rolled" if count > 1 => return Some((line.replacen("@rolled ", "", 1) + "\n", 0)),
            "rolled" | "unroll" => {}
            _ => return None,
        }
        let end = rest.iter().position(|line| line.strip_prefix(indent) == Some("}"))?;
        let body = self.expand(&rest[..end]);
        let copies = (0..count).map(|i| format!("{indent}{{ const {counter} = {i}u;\n{body}{indent}}}\n"));
        Some((copies.collect(), end + 1))
    }

    fn evaluate(&self, expression: &str) -> Option<u32> {
        let value = |word: &str| word.parse().ok().or_else(|| self.counts.get(word).copied());
        let term = |term: &str| {
            let words: Vec<&str> = term.split(' ').collect();
            words[1..].chunks(2).try_fold(value(words[0])?, |left: u32, operation| match operation {
                ["*", right] => left.checked_mul(value(right)?),
                ["/", right] => left.checked_div(value(right)?),
                _ => None,
            })
        };
        expression.split(" + ").map(term).sum()
    }
}

/// The first `wanted` line that is not inside a block that these lines open.
fn find_unnested(lines: &[&str], wanted: &str) -> Option<usize> {
    let mut depth = 0;
    lines.iter().position(|&line| {
        let found = depth == 0 && line == wanted;
        depth += i32::from(line.starts_with("#if ") || line.starts_with("#each ")) - i32::from(line == "#end");
        found
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> String {
        let constant = |owner: Option<&'static str>, name, count| Constant {
            owner: owner.map(Into::into),
            name,
            value: Value::Count(count),
        };
        expand(text, &[constant(None, "N", 4), constant(Some("a"), "WIDE", 1), constant(Some("b"), "WIDE", 0)])
    }

    #[test]
    fn conditions_nest_inside_repeats() {
        let text = "#each WIDE\n#if $_WIDE\n#if N == 4\nwide $\n#end\n#else\nnarrow $\n#end\n#end\nlast";
        assert_eq!(expanded(text), "wide a\nnarrow b\nlast\n");
    }

    #[test]
    fn unrolling_ends_at_the_matching_brace() {
        let copy = |i| format!("{{ const i = {i}u;\n  if c {{\n  }}\n}}\n");
        let text = "@unroll for (var i = 0u; i < 1 + N * 2 / 8; i++) {\n  if c {\n  }\n}";
        assert_eq!(expanded(text), copy(0) + &copy(1));
    }

    #[test]
    fn a_rolled_loop_goes_only_if_it_runs_once() {
        let header = "for (var i = 0u; i < N; i++) {";
        assert_eq!(expanded(&format!("@rolled {header}\n}}")), format!("{header}\n}}\n"));
        assert_eq!(expanded("@rolled for (var i = 0u; i < N / 4; i++) {\n}"), "{ const i = 0u;\n}\n");
    }

    #[test]
    fn an_unknown_constant_leaves_its_directive() {
        assert_eq!(expanded("#if TYPO\nx\n#end"), "#if TYPO\nx\n#end\n");
    }
}

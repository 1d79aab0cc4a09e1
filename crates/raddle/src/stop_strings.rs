//! Ending a stream of text at the first of some strings.

use crate::error::{Error, Result};

/// Finds the first of some strings in a text that comes in parts, as a [`Request`](crate::Request) has it done.
///
/// ```
/// let mut stops = raddle::StopStrings::new(vec!["</a>".to_owned()])?;
/// assert_eq!(stops.push("1 <"), ("1 ".to_owned(), None));
/// assert_eq!(stops.push(" 2</"), ("< 2".to_owned(), None));
/// assert_eq!(stops.push("a>3"), (String::new(), Some("</a>3".to_owned())));
/// # Ok::<(), raddle::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    strings: Vec<String>,
    /// The end of the text so far, from where one of the strings may be beginning.
    held: String,
}

impl StopStrings {
    /// Looks for these, of which none may be empty.
    pub fn new(strings: Vec<String>) -> Result<Self> {
        if strings.iter().any(String::is_empty) {
            return Err(Error::Usage("a stop string must not be empty".to_owned()));
        }
        Ok(Self { strings, held: String::new() })
    }

    /// Takes more text, and gives what is thereby known to come before any of the strings. If one is complete, it
    /// also gives the text from there on, and begins anew.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held.push_str(text);
        let first = |meets: fn(&str, &str) -> bool| {
            let mut starts = self.held.char_indices().map(|(at, _)| at);
            starts.find(|&at| self.strings.iter().any(|string| meets(&self.held[at..], string)))
        };
        if let Some(at) = first(|rest, string| rest.starts_with(string)) {
            let found = self.held.split_off(at);
            return (self.finish(), Some(found));
        }
        let settled = first(|rest, string| string.starts_with(rest)).unwrap_or(self.held.len());
        (self.held.drain(..settled).collect(), None)
    }

    /// Ends the text, and gives what was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_ends_before_the_first_string_to_be_complete() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut word = |most| String::from_iter((0..rng.usize(1..=most)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]));
        for _ in 0..500 {
            let (strings, parts) = (vec![word(6), word(6) + "b"], Vec::from_iter((0..6).map(|_| word(3))));
            let mut stops = StopStrings::new(strings.clone()).unwrap();
            let (mut all, mut given) = (String::new(), String::new());
            for part in parts {
                all += &part;
                let ((settled, found), end) = (stops.push(&part), strings.iter().filter_map(|it| all.find(it)).min());
                assert_eq!(found.as_deref(), end.map(|end| &all[end..]), "{all} with {strings:?}");
                given += &settled;
                assert_eq!(given.clone() + &stops.held, all[..end.unwrap_or(all.len())]);
                assert!(strings.iter().any(|string| string.starts_with(&stops.held)));
                if end.is_some() {
                    break;
                }
            }
        }
    }
}

//! What reaches the terminal.

use std::fs;

use crate::{FOLDER, Terminal, piped, run};

#[test]
fn a_reply_has_control_characters_in_a_pipe_and_none_on_a_terminal() {
    let random_bytes = |seed| {
        let args = format!("--raw -p hi -n 400 --temp 1000 --top-k 0 --top-p 1 --min-p 0 --seed {seed}");
        (piped(FOLDER.as_ref(), &Vec::from_iter(args.split(' '))), args)
    };
    let (exact, args) = (0..50).map(random_bytes).find(|(reply, _)| reply.contains('\x1b')).unwrap();
    let mut command = run(FOLDER.as_ref(), &args);
    // Such a terminal gets no progress bar.
    command.env("TERM", "dumb");
    let shown = Terminal::start(command, None).until("prompt: 2 tokens at ").replace("\r\n", "\n");
    assert!(!shown.contains(|letter: char| letter.is_control() && !"\n\t".contains(letter)), "{shown:?}");
    assert!(shown.matches(char::is_alphanumeric).eq(exact.matches(char::is_alphanumeric)));
}

#[test]
fn errors_have_colour_unless_it_is_declined_and_never_a_models_escapes() {
    let model = tempfile::tempdir().unwrap();
    for file in fs::read_dir(FOLDER).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), model.path().join(file.file_name())).unwrap();
    }
    let template = "{{ raise_exception('\x1b]0;title\x07\u{9b}2J end') }}";
    fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    for (no_color, label) in [("", "\x1b[1m\x1b[31merror: \x1b[0m"), ("1", "error: ")] {
        let mut command = run(model.path(), "-p hi");
        command.env("NO_COLOR", no_color);
        let shown = Terminal::start(command, None).until("2J end");
        let (_, message) = shown.split_once(label).unwrap();
        assert!(message.ends_with("\u{fffd}]0;title\u{fffd}\u{fffd}") && !message.contains('\x1b'), "{shown:?}");
    }
}

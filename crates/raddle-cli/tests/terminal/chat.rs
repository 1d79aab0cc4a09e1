//! The chat.

use std::fs;

use crate::{CTRL_C, FOLDER, READY, Terminal, piped, run};

#[test]
fn edited_recalled_and_pasted_messages_get_the_replies_of_their_texts() {
    let replies = tempfile::NamedTempFile::new().unwrap();
    let mut terminal = Terminal::start(run(FOLDER.as_ref(), "--temp 0 -n 12"), Some(replies.reopen().unwrap()));
    terminal.until(READY);
    terminal.press(&format!("given up{CTRL_C}"));
    assert!(terminal.until(READY).contains("Ctrl-D leaves"));
    let messages = [
        ("wrldé\x7f\x1b[D\x1b[D\x1b[Do\x01the ", "the world"),
        ("\x1b[A\x1b[A!", "the world!"),
        ("\x1b[200~one\\n\r\rtwo\r\nthree\x1b[201~", "one\\n\n\ntwo\nthree"),
        ("up\x1b\rdown", "up\ndown"),
    ];
    for (keys, _) in messages {
        let shown = terminal.send(keys);
        assert!(shown.contains(" t/s; context: ") && shown.contains(" of 512"), "{shown}");
        assert!(terminal.send("/clear").contains("forgotten"));
    }
    terminal.leave();
    let expected = messages.map(|(_, text)| piped(FOLDER.as_ref(), &["--temp", "0", "-n", "12", "-p", text]));
    assert!(expected.array_windows().all(|[a, b]| a != b));
    assert_eq!(fs::read_to_string(replies.path()).unwrap(), expected.concat());
}

#[test]
fn ctrl_c_stops_the_reply_and_the_chat_goes_on() {
    // The greedy reply to this is a loop, which only the context would end.
    let mut terminal = Terminal::chat(FOLDER.as_ref(), "--temp 0 -c 100000 --speculate off");
    for _ in 0..2 {
        terminal.press("Go on.\r");
        terminal.until("\x1b[?2004l\r\n");
        terminal.until("\u{fffd}");
        terminal.press(CTRL_C);
        assert!(terminal.until(READY).contains("\r\nstopped\r\n"));
        assert!(terminal.send("/clear").contains("forgotten"));
    }
    terminal.leave();
}

#[test]
fn ctrl_c_gives_up_a_long_prompt() {
    let mut terminal = Terminal::chat(FOLDER.as_ref(), "--temp 0 -n 2 -c 65536");
    terminal.send("Hello.");
    terminal.press(&format!("\x1b[200~{}\x1b[201~\r", "x".repeat(60_000)));
    terminal.until("the oldest turn is forgotten");
    terminal.press(CTRL_C);
    assert!(terminal.until(READY).contains("not sent, since "));
    assert!(terminal.send("Hello.").contains(" t/s"));
    terminal.leave();
}

#[test]
fn a_full_context_is_explained_and_old_turns_make_room() {
    let mut terminal = Terminal::chat(FOLDER.as_ref(), "--temp 0 -n 2 -c 256");
    let shown: Vec<String> = (0..12).map(|_| terminal.send("0123456789")).collect();
    let shortened = Vec::from_iter((0..shown.len()).filter(|&turn| shown[turn].contains("turns are forgotten")));
    assert!(shortened.len() > 1 && shortened.array_windows().all(|[a, b]| a + 1 < *b), "{shown:#?}");

    assert!(shown[1].contains(" new tokens at "), "a turn reuses those before it: {shown:#?}");

    let used = |shown: &str| shown.split("context: ").last()?.split_once(' ')?.0.parse::<usize>().ok();
    terminal.send("/clear");
    let first = used(&terminal.send("0123456789")).unwrap();
    assert!(terminal.send(&"x".repeat(300)).contains("not sent, since "));
    assert!(used(&terminal.send("0123456789")).unwrap() > first, "a refusal keeps the earlier turns");
    assert!(terminal.send(&"x".repeat(237)).contains("the reply has filled the context"));
    assert!(terminal.send("more").contains("the oldest turn is forgotten"));
    terminal.leave();
}

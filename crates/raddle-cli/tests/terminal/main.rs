//! The program on a pseudo-terminal.

#![cfg(target_os = "linux")]

mod chat;
mod interrupt;
mod output;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::{Winsize, openpty};

const FOLDER: &str = "../../tests/data/families/llama";
const PATIENCE_MS: u16 = 60_000;

/// The editor asks for pasted text to be marked once it is ready for keys.
const READY: &str = "\x1b[?2004h";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";

struct Terminal {
    screen: File,
    child: Child,
    unread: Vec<u8>,
}

/// `raddle run` on the CPU, in a session of its own, so that its terminal sends it signals.
fn run(model: &Path, args: &str) -> Command {
    let mut command = Command::new("setsid");
    command.args(["--ctty", env!("CARGO_BIN_EXE_raddle"), "run", "--device", "cpu", "-t", "1", "-m"]).arg(model);
    command.args(args.split(' ')).env_clear().envs([("TERM", "xterm"), ("NO_COLOR", "1")]);
    command
}

impl Terminal {
    /// Standard output is the terminal unless there is a `file` for it.
    fn start(mut command: Command, file: Option<File>) -> Self {
        let pty = openpty(&Winsize { ws_row: 50, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let end = || Stdio::from(pty.slave.try_clone().unwrap());
        let child = command.stdin(end()).stdout(file.map_or_else(end, Stdio::from)).stderr(end()).spawn().unwrap();
        Self { screen: pty.master.into(), child, unread: Vec::new() }
    }

    fn chat(model: &Path, args: &str) -> Self {
        let mut terminal = Self::start(run(model, args), None);
        terminal.until(READY);
        terminal
    }

    fn press(&mut self, keys: &str) {
        self.screen.write_all(keys.as_bytes()).unwrap();
    }

    /// What is shown up to `end`.
    fn until(&mut self, end: &str) -> String {
        loop {
            if let Some(at) = self.unread.windows(end.len()).position(|window| window == end.as_bytes()) {
                let shown = String::from_utf8(self.unread[..at].to_vec()).unwrap();
                self.unread.drain(..at + end.len());
                return shown;
            }
            let ready = poll(&mut [PollFd::new(self.screen.as_fd(), PollFlags::POLLIN)], PATIENCE_MS).unwrap();
            let mut bytes = [0; 4096];
            let count = if ready == 0 { 0 } else { self.screen.read(&mut bytes).unwrap_or(0) };
            assert!(count > 0, "no {end:?} after {:?}", String::from_utf8_lossy(&self.unread));
            self.unread.extend(&bytes[..count]);
        }
    }

    /// Presses `keys` and Enter, and gives what is shown before the next prompt.
    fn send(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.until(READY)
    }

    fn leave(mut self) {
        self.press(CTRL_D);
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

fn piped(model: &Path, args: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_raddle"));
    let output = command.args(["run", "--device", "cpu", "-m"]).arg(model).args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

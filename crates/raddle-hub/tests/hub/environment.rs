//! The variables, each set for a process of its own.

use std::process::Command;
use std::{env, fs};

use raddle_hub::{Hub, RepoName};

use crate::mock::Mock;

const CHILD: &str = "RADDLE_TEST_HUB_CHILD";

#[test]
fn the_variables_apply() {
    if env::var_os(CHILD).is_some() {
        match Hub::from_env().and_then(|hub| hub.fetch(&RepoName::parse("acme/tiny").unwrap(), |_| {})) {
            Ok(path) => println!("{}", path.display()),
            Err(error) => println!("{error}"),
        }
        return;
    }
    let mock = Mock::serving(&["tiny-Q4_K_M.gguf"]);
    let home = mock.cache.path();
    let fetch = |variables: &[(&str, &str)], expected: &str| {
        let mut child = Command::new(env::current_exe().unwrap());
        child
            .args(["the_variables_apply", "--nocapture"])
            .env_clear()
            .envs(env::var_os("SYSTEMROOT").map(|it| ("SYSTEMROOT", it)));
        child.envs([("HOME", home), ("USERPROFILE", home)]).envs([(CHILD, "1"), ("HF_ENDPOINT", &mock.endpoint)]);
        let output = String::from_utf8(child.envs(variables.iter().copied()).output().unwrap().stdout).unwrap();
        assert!(output.replace('\\', "/").contains(expected), "{variables:?}: {output}");
        mock.server().requests.drain(..).next().map(|request| request.token)
    };
    assert_eq!(fetch(&[("HF_HUB_OFFLINE", "1")], "HF_HUB_OFFLINE forbids"), None);
    assert_eq!(fetch(&[("HF_ENDPOINT", "127.0.0.1")], "must start with https://"), None);
    assert_eq!(fetch(&[("HF_TOKEN", "")], "/.cache/huggingface/hub/models--"), Some(None));
    assert_eq!(fetch(&[("HF_HUB_OFFLINE", "1")], "/tiny-Q4_K_M.gguf"), None);

    fs::write(home.join("token"), "saved\n").unwrap();
    assert_eq!(fetch(&[("HF_HOME", "~")], "/hub/models--"), Some(Some("saved".into())));
    let all = [("HF_HOME", "~"), ("HF_HUB_CACHE", "~/other"), ("HF_TOKEN", "given")];
    assert_eq!(fetch(&all, "/other/models--"), Some(Some("given".into())));
}

//! Downloads that go wrong.

use std::{fs, thread};

use raddle_hub::{Error, RepoName};

use crate::mock::{Fault, Mock, content};

const FILE: &str = "tiny-Q4_K_M.gguf";

fn failing(fault: Fault) -> Mock {
    let mock = Mock::serving(&[FILE]);
    mock.server().fault = Some(("GET /large", fault));
    mock
}

fn assert_arrives(mock: &Mock) {
    assert_eq!(fs::read_to_string(mock.fetch("acme/tiny").unwrap()).unwrap(), content(FILE));
}

#[test]
fn a_broken_connection_is_taken_up_again() {
    let mock = failing(Fault::After(12));
    assert_arrives(&mock);
    assert_eq!(mock.starts(), [None, Some(12), Some(24)]);
}

#[test]
fn the_next_run_resumes_and_counts_what_it_has() {
    let mock = failing(Fault::At(10));
    assert!(matches!(mock.fetch("acme/tiny"), Err(Error::Download { cause, .. }) if cause.contains("at 10 of 31")));
    assert!(!mock.snapshot().join(FILE).exists());
    mock.server().fault = None;
    mock.starts();
    let mut reports = Vec::new();
    mock.hub().fetch(&RepoName::parse("acme/tiny").unwrap(), |now| reports.push((now.done, now.total))).unwrap();
    assert_eq!((reports.first(), reports.last()), (Some(&(10, 31)), Some(&(31, 31))));
    assert_eq!(mock.starts(), [Some(10)]);
    assert_arrives(&mock);
}

#[test]
fn a_server_may_ignore_the_range() {
    let mock = failing(Fault::At(10));
    mock.fetch("acme/tiny").unwrap_err();
    mock.server().fault = Some(("/", Fault::IgnoreRange));
    assert_arrives(&mock);
}

#[test]
fn wrong_content_is_not_kept() {
    let mock = failing(Fault::Garble);
    assert!(matches!(mock.fetch("acme/tiny"), Err(Error::Download { cause, .. }) if cause.contains("checksum")));
    mock.server().fault = None;
    assert_arrives(&mock);
    assert_eq!(mock.starts(), [None, None]);
}

#[test]
fn fetches_at_once_download_once() {
    let mock = Mock::serving(&[FILE]);
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| assert_arrives(&mock)))));
    assert_eq!(mock.starts(), [None]);
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let mock = Mock::serving(&[&crate::SETTINGS[..], &["model.safetensors"]].concat());
    mock.hub().with_token("made-up").fetch(&RepoName::parse("acme/tiny").unwrap(), |_| {}).unwrap();
    for request in &mock.server().requests {
        assert_eq!(request.token.as_deref(), (!request.line.contains("/large/")).then_some("made-up"), "{request:?}");
    }
    assert_eq!(mock.starts(), [None]);
}

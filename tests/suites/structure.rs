//! Holds the crates to the dependency rules of `ARCHITECTURE.md`.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use serde_json::Value;

/// Each crate, and those of ours that it may use, along with whatever they may use.
const LAYERS: &[(&str, &[&str])] = &[
    ("raddle-quant", &[]),
    ("raddle-ir", &["raddle-quant"]),
    ("raddle-backend", &["raddle-ir"]),
    ("raddle-sanitizer", &["raddle-backend"]),
    ("raddle-sched", &["raddle-sanitizer"]),
    ("raddle-sim", &["raddle-backend"]),
    ("raddle-cpu", &["raddle-backend"]),
    ("raddle-shaders", &["raddle-ir"]),
    ("raddle-gpu", &["raddle-backend", "raddle-shaders"]),
    ("raddle-vulkan", &["raddle-gpu"]),
    // Where wgpu runs on Vulkan, it asks the driver what wgpu does not tell.
    ("raddle-wgpu", &["raddle-vulkan"]),
    ("raddle-model", &["raddle-ir"]),
    ("raddle-text", &["raddle-model"]),
    ("raddle-hub", &[]),
    ("raddle", &["raddle-sched", "raddle-cpu", "raddle-wgpu", "raddle-text", "raddle-hub"]),
];

/// The crates that get only what any user of the library gets.
const APPLICATIONS: &[(&str, &[&str])] =
    &[("raddle-server", &["raddle"]), ("raddle-cli", &["raddle", "raddle-server"])];

/// Outside crates that only these of ours may use: GPU APIs, the network, an async runtime and the terminal.
const CONFINED: &[(&str, &[&str])] = &[
    ("ash", &["raddle-vulkan", "raddle-wgpu"]),
    ("wgpu", &["raddle-wgpu"]),
    ("ureq", &["raddle-hub"]),
    ("axum", &["raddle-server"]),
    ("tokio", &["raddle-server", "raddle-cli"]),
    ("anyhow", &["raddle-cli"]),
    ("clap", &["raddle-cli"]),
    ("indicatif", &["raddle-cli"]),
];

/// What each published crate depends on, for any target or feature, but not for its tests.
fn dependencies() -> BTreeMap<String, BTreeSet<String>> {
    let output = Command::new(env!("CARGO")).args(["metadata", "--no-deps", "--format-version=1"]).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let name = |item: &Value| item["name"].as_str().unwrap().to_owned();
    let published = metadata["packages"].as_array().unwrap().iter().filter(|package| package["publish"].is_null());
    let used = |package: &Value| {
        package["dependencies"].as_array().unwrap().iter().filter(|used| used["kind"] != "dev").map(name).collect()
    };
    published.map(|package| (name(package), used(package))).collect()
}

fn entry(rules: &[(&str, &'static [&'static str])], name: &str) -> Option<&'static [&'static str]> {
    rules.iter().find(|(known, _)| *known == name).map(|(_, names)| *names)
}

fn is_below(used: &str, user: &str) -> bool {
    entry(LAYERS, user).unwrap_or_default().iter().any(|below| *below == used || is_below(used, below))
}

fn may_use(user: &str, used: &str) -> bool {
    match (entry(CONFINED, used), entry(APPLICATIONS, user)) {
        (Some(users), _) => users.contains(&user),
        _ if !used.starts_with("raddle") => true,
        (None, Some(allowed)) => allowed.contains(&used),
        (None, None) => is_below(used, user),
    }
}

#[test]
fn each_crate_uses_only_what_it_may() {
    let dependencies = dependencies();
    let ruled = BTreeSet::from_iter(LAYERS.iter().chain(APPLICATIONS).map(|(name, _)| *name));
    assert_eq!(BTreeSet::from_iter(dependencies.keys().map(String::as_str)), ruled);
    for (user, used) in &dependencies {
        let forbidden = Vec::from_iter(used.iter().filter(|used| !may_use(user, used)));
        assert!(forbidden.is_empty(), "{user} may not use {forbidden:?}");
    }
}

#[test]
fn the_rules_keep_the_layers_apart() {
    for (user, used) in [
        ("raddle-sched", "raddle-model"),
        ("raddle-sched", "raddle-cpu"),
        ("raddle-model", "raddle-backend"),
        ("raddle-shaders", "wgpu"),
        ("raddle", "raddle-sim"),
        ("raddle", "tokio"),
        ("raddle-server", "raddle-sched"),
    ] {
        assert!(!may_use(user, used), "{user} may use {used}");
    }
}

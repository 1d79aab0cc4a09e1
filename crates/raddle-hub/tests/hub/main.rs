//! Fetching, against a mock hub.

mod choice;
mod environment;
mod mock;
mod transfer;

const SETTINGS: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];

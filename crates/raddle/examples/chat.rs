//! Streams a model's reply to one message.
//!
//! ```text
//! cargo run --release --example chat -- HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"
//! ```

use std::io::{Write, stdout};

use raddle::Llm;
use raddle::text::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, message] = &arguments[..] else { return Err("usage: chat MODEL MESSAGE".into()) };
    let llm = Llm::load(model)?;
    for piece in llm.chat(&[Message::user(message)])? {
        print!("{}", piece?.text);
        stdout().flush()?;
    }
    println!();
    Ok(())
}

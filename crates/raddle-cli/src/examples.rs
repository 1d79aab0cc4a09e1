//! The examples at the end of each command's help.

pub const ALL: &str = r#"Examples:
  raddle run -m HuggingFaceTB/SmolLM2-135M-Instruct
  raddle run -m model.gguf -p "What is the capital of France?"
  raddle plan -m model.gguf -o summary
  raddle help run"#;

pub const RUN: &str = r#"Examples:
  raddle run -m HuggingFaceTB/SmolLM2-135M-Instruct
  raddle run -m model.gguf -p "What is the capital of France?" --temp 0
  raddle run -m model.gguf --system "Summarise the text." -n 100 < notes.txt
  raddle run -m model.gguf --raw -p "Once upon a time" -n 50 --device vulkan -ngl 15"#;

#[cfg(feature = "serve")]
pub const SERVE: &str = "Examples:
  raddle serve -m HuggingFaceTB/SmolLM2-135M-Instruct
  raddle serve -m model.gguf --port 8081 --parallel 32 -c 32768
  raddle serve -m model.gguf --host 0.0.0.0 --api-key-file keys.txt --allow-host llm.example.com";

pub const LOGITS: &str = "Examples:
  raddle logits -m model.gguf --tokens 1,504,3575 -o logits.npy";

pub const TOKENIZE: &str = r#"Examples:
  raddle tokenize -m model.gguf -p "Hello, world"
  raddle tokenize -m model.gguf -f notes.txt"#;

pub const INSPECT: &str = "Examples:
  raddle inspect -m model.gguf
  raddle inspect -m HuggingFaceTB/SmolLM2-135M-Instruct -o json";

pub const BENCH: &str = "Examples:
  raddle bench -m model.gguf
  raddle bench -m model.gguf -p 0 -n 32 -d 0,1024 --profile";

pub const PLAN: &str = "Examples:
  raddle plan -m model.gguf -o summary
  raddle plan -m model.gguf --memory-limit host=2GiB -o svg > plan.svg";

pub const DEVICES: &str = "Examples:
  raddle devices
  raddle devices -o toml > machine.toml";

pub const COMPLETIONS: &str = "Examples:
  raddle completions bash > ~/.local/share/bash-completion/completions/raddle
  raddle completions fish > ~/.config/fish/completions/raddle.fish
  raddle completions zsh > ~/.zfunc/_raddle";

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use clap::error::ErrorKind;

    use crate::{Command, spell_out};

    #[test]
    fn every_command_has_examples_that_parse() {
        let program = Command::command();
        for command in program.get_subcommands().chain([&program]) {
            let help = command.get_after_help().unwrap_or_else(|| panic!("{command} has no examples")).to_string();
            for example in help.lines().skip(1) {
                let words = shlex::split(example).unwrap().into_iter().skip_while(|word| word != "raddle");
                let words = words.take_while(|word| !["<", ">"].contains(&word.as_str())).map(Into::into);
                if let Err(error) = program.clone().try_get_matches_from(spell_out(words)) {
                    assert_eq!(error.kind(), ErrorKind::DisplayHelp, "{example}: {error}");
                }
            }
        }
    }
}

//! Encoding, and the special tokens.

use std::fs;

use raddle_model::{GgufVocabulary, TokenKind, TokenRef, Vocabulary};
use raddle_text::ControlTokens::{AsText, Parse};
use raddle_text::{Error, TextData, Tokenizer};
use serde_json::{Value, json};

use crate::{both_forms, cases, data, expected, fixture, public_data, smollm2};

fn assert_matches(tokenizer: &Tokenizer, name: &str) {
    for (case, text) in cases().texts.iter().enumerate() {
        let ids = tokenizer.encode(text, AsText).unwrap();
        assert_eq!(ids, expected(name, case), "{name}: {text:?}");
        assert_decodes(tokenizer, &ids, text);
    }
}

/// SentencePiece adds spaces, and takes its mark for one.
fn assert_decodes(tokenizer: &Tokenizer, ids: &[u32], text: &str) {
    let decoded = tokenizer.decode(ids);
    match tokenizer.decode(&tokenizer.encode("▁", AsText).unwrap()).as_str() {
        "▁" => assert_eq!(decoded, text),
        " " => assert_eq!(decoded, text.replace('▁', " ")),
        _ => assert_eq!(decoded.replace(' ', ""), text.replace(['▁', ' '], "")),
    }
}

fn edited_gguf(edit: impl FnOnce(&mut GgufVocabulary)) -> Result<Tokenizer, Error> {
    let mut data = data("gpt-2.gguf");
    let Vocabulary::Gguf(vocabulary) = &mut data.vocabulary else { unreachable!() };
    edit(vocabulary);
    Tokenizer::new(&data)
}

fn edited_json(edit: impl FnOnce(&mut Value)) -> Result<Tokenizer, Error> {
    let mut json = serde_json::from_slice(&fs::read(fixture("tokenizer.json")).unwrap()).unwrap();
    edit(&mut json);
    Tokenizer::new(&TextData { vocabulary: Vocabulary::Json(json.to_string()), ..data("") })
}

#[test]
fn every_kind_of_vocabulary_matches_llama_cpp() {
    for name in ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "qwen35", "tekken", "llama", "gemma3", "gemma4"]
    {
        assert_matches(&Tokenizer::open(fixture(&format!("{name}.gguf"))).unwrap(), name);
    }
}

#[test]
fn the_first_text_gets_the_ids_of_the_full_tables() {
    let (letters, mut rng) = (cases().texts.concat().chars().collect::<Vec<_>>(), fastrand::Rng::with_seed(0));
    for name in ["llama-bpe.gguf", "qwen2.gguf", "llama.gguf", "gemma3.gguf", "gemma4.gguf"] {
        let data = data(name);
        let full = Tokenizer::new(&data).unwrap();
        full.prepare().unwrap();
        for _ in 0..40 {
            let [a, b] = [0; 2].map(|_| letters.iter().skip(rng.usize(..letters.len())).take(24).collect::<String>());
            let text = [a, b].join(["", "</s>"][rng.usize(..2)]);
            let first = Tokenizer::new(&data).unwrap().encode(&text, Parse).unwrap();
            assert_eq!(first, full.encode(&text, Parse).unwrap(), "{name}: {text:?}");
        }
    }
}

#[test]
fn a_folder_matches_transformers() {
    assert_matches(&Tokenizer::open(fixture("")).unwrap(), "folder");
    assert_matches(&Tokenizer::open(fixture("pieces")).unwrap(), "pieces");
}

#[test]
fn the_json_of_llama_3_and_qwen_needs_no_regex_engine() {
    for (name, digits, normalizer) in [("llama-bpe", "{1,3}", json!(null)), ("qwen2", "", json!({ "type": "NFC" }))] {
        let letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        let words = format!(r"{letters}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+");
        let split = json!({ "type": "Split", "pattern": { "Regex": words }, "behavior": "Isolated", "invert": false });
        let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false });
        let tokenizer = edited_json(|json| {
            json["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": [split, bytes] });
            (json["normalizer"], json["post_processor"]) = (normalizer, bytes);
        });
        let tokenizer = tokenizer.unwrap();
        // On other text llama.cpp differs, since it does not normalize.
        for (case, text) in cases().texts[..5].iter().enumerate() {
            assert_eq!(tokenizer.encode(text, AsText).unwrap(), expected(name, case), "{name}: {text:?}");
        }
    }
}

#[test]
fn smollm2_matches_transformers() {
    let Some(folder) = smollm2() else { return };
    assert_matches(&Tokenizer::open(folder).unwrap(), "smollm2");
}

#[test]
fn published_vocabularies_match_the_cases_of_llama_cpp() {
    let Some(folder) = public_data() else { return };
    for name in ["gpt-2", "llama-spm", "phi-3"] {
        let path = |suffix: &str| folder.join(format!("vocab/ggml-vocab-{name}.gguf{suffix}"));
        let tokenizer = Tokenizer::open(path("")).unwrap();
        let [texts, ids] = [".inp", ".out"].map(|suffix| fs::read_to_string(path(suffix)).unwrap());
        let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert_eq!(texts.len(), ids.lines().count());
        for (text, ids) in texts.into_iter().zip(ids.lines()) {
            let ids: Vec<u32> = ids.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, AsText).unwrap(), ids, "{name}: {text:?}");
            assert_decodes(&tokenizer, &ids, text);
        }
    }
}

#[test]
fn control_tokens_are_parsed_only_on_request() {
    for tokenizer in both_forms() {
        assert_eq!(tokenizer.encode("<|im_end|>", Parse).unwrap(), [tokenizer.eos().unwrap()]);
        assert!(!tokenizer.encode("<|im_end|>", AsText).unwrap().into_iter().any(|id| tokenizer.is_control(id)));
    }
}

#[test]
fn bos_is_added_where_the_model_wants_it_and_never_twice() {
    let bos_count = |tokenizer: &Tokenizer, text| {
        let ids = tokenizer.encode_prompt(text, Parse).unwrap();
        ids.into_iter().take_while(|&id| Some(id) == tokenizer.bos()).count()
    };
    let gguf = |name, add_bos| Tokenizer::new(&TextData { add_bos, ..data(name) }).unwrap();
    let post_processed = edited_json(|json| {
        let bos = json["added_tokens"][1].clone();
        let [first, a, b] =
            [("SpecialToken", bos["content"].clone()), ("Sequence", "A".into()), ("Sequence", "B".into())]
                .map(|(kind, id)| json!({ kind: { "id": id, "type_id": 0 } }));
        let entry = json!({ "id": bos["content"], "ids": [bos["id"]], "tokens": [bos["content"]] });
        json["post_processor"] = json!({
            "type": "TemplateProcessing", "single": [first, a], "pair": [first, a, b],
            "special_tokens": { "<|im_start|>": entry },
        });
    });
    for wants in [
        gguf("llama-bpe.gguf", None),
        gguf("tekken.gguf", None),
        gguf("qwen2.gguf", Some(true)),
        post_processed.unwrap(),
    ] {
        assert_eq!(["", "tide", "<|im_start|>tide"].map(|text| bos_count(&wants, text)), [1; 3]);
        assert_eq!(wants.encode("", Parse).unwrap(), [0; 0]);
    }
    for wants in ["llama.gguf", "gemma3.gguf", "gemma4.gguf"].map(|name| gguf(name, None)) {
        assert_eq!(["", "tide", "<s>tide"].map(|text| bos_count(&wants, text)), [1; 3]);
    }
    for declines in [gguf("llama-bpe.gguf", Some(false)), gguf("qwen2.gguf", None), gguf("", None)] {
        assert_eq!(bos_count(&declines, "tide"), 0);
    }
}

#[test]
fn every_end_token_ends_a_turn() {
    for name in ["", "gpt-2.gguf"] {
        let tokenizer = Tokenizer::new(&TextData { other_ends: vec![7], ..data(name) }).unwrap();
        let ends: Vec<_> = (0..1000).filter(|&id| tokenizer.is_end_of_turn(id)).collect();
        let named = tokenizer.encode("<|endoftext|><|im_end|><|eot_id|>", Parse).unwrap();
        assert_eq!(ends, [vec![7], named].concat());
    }
}

#[test]
fn tokens_that_files_leave_unmarked_get_their_roles() {
    // Each with whether it is a control token, whether it ends a turn, and whether it is decoded.
    let roles = [
        ("<end_of_turn>", [true, true, false]),
        ("<eos>", [true, true, false]),
        ("<｜User｜>", [true, false, false]),
        ("<|channel>", [true, false, true]),
        ("</s>", [false, false, true]),
    ];
    let gguf = edited_gguf(|it| it.tokens.extend(roles.map(|(token, _)| (token.to_owned(), TokenKind::UserDefined))));
    let folder = edited_json(|json| {
        let added = json["added_tokens"].as_array_mut().unwrap();
        for (token, _) in roles {
            added.push(added.last().unwrap().clone());
            added.last_mut().unwrap()["content"] = token.into();
        }
    });
    for tokenizer in [gguf.unwrap(), folder.unwrap()] {
        for (token, role) in roles {
            let id = tokenizer.id_of(token).unwrap();
            let found = [tokenizer.is_control(id), tokenizer.is_end_of_turn(id), tokenizer.decode(&[id]) == token];
            assert_eq!(found, role, "{token}");
            assert_eq!(tokenizer.encode(token, AsText).unwrap() == [id], !role[0], "{token}");
        }
    }
}

#[test]
fn text_that_would_merge_into_a_control_token_is_refused() {
    let tokenizer = edited_gguf(|vocabulary| {
        vocabulary.tokens.push(("@@".into(), TokenKind::Control));
        vocabulary.merges.push("@ @".into());
    });
    assert!(matches!(tokenizer.unwrap().encode("@@", AsText), Err(Error::Tokenizer(cause)) if cause.contains("@@")));
}

#[test]
fn other_tokenizers_are_refused_by_name() {
    let message = |result: Result<Tokenizer, Error>| result.unwrap_err().to_string();
    assert!(message(edited_gguf(|vocabulary| vocabulary.model = "t5".into())).contains("`t5`"));
    assert!(message(edited_gguf(|vocabulary| vocabulary.pre_tokenizer = Some("viking".into()))).contains("`viking`"));
    let unnamed = edited_gguf(|vocabulary| vocabulary.pre_tokenizer = None);
    assert!(matches!(unnamed, Err(Error::UnknownPreTokenizer { .. })));
    let by_characters = edited_json(|json| (json["pre_tokenizer"], json["decoder"]) = (Value::Null, Value::Null));
    assert!(message(by_characters).contains("no fallback"));
    assert!(message(edited_json(|json| json["model"]["type"] = json!("Unigram"))).contains("Unigram"));
}

#[test]
fn a_damaged_vocabulary_is_an_error() {
    for damaged in [
        edited_gguf(|vocabulary| vocabulary.merges.push("whole".into())),
        edited_gguf(|vocabulary| vocabulary.merges.push("not there".into())),
        edited_gguf(|vocabulary| (vocabulary.tokens, vocabulary.merges) = (Vec::new(), Vec::new())),
        edited_gguf(|vocabulary| vocabulary.model = "llama".into()),
        edited_json(|json| *json = json!([])),
        edited_json(|json| json["model"] = json!(1)),
        edited_json(|json| json["model"]["vocab"]["far"] = json!(u32::MAX - 1)),
        Tokenizer::new(&TextData { bos: Some(TokenRef::Id(100_000)), ..data("gpt-2.gguf") }),
    ] {
        let damaged = damaged.and_then(|tokenizer| tokenizer.prepare());
        assert!(matches!(damaged, Err(Error::Tokenizer(_))), "{damaged:?}");
    }
}

#[test]
fn repeated_and_unused_tokens_shadow_nothing() {
    let tokenizer = edited_gguf(|vocabulary| {
        vocabulary.tokens.extend([vocabulary.tokens[0].clone(), (" ".into(), TokenKind::Unused)]);
    });
    let tokenizer = tokenizer.unwrap();
    let text = "! <think> !";
    assert_eq!(tokenizer.decode(&tokenizer.encode(text, Parse).unwrap()), text);
}

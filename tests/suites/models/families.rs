//! Each family matches `transformers` on a small, fully randomised model, and would not with a feature taken out.

use std::fs;
use std::path::Path;

use raddle::ir::{Graph, NodeId, Op, Origin, Rewriter};
use raddle::{EngineOptions, Feed, Model, Want};
use raddle_sim::conformance::Share;
use raddle_sim::{Sim, SimOptions};
use raddle_vulkan::{Limits, MemoryPath, Options};
use serde_json::{Value, json};

use crate::rig::{FLOAT_BAR, Rig, TokenWrites, cpu, decoder, mean_kl, reference, vulkan, wgpu};

#[rustfmt::skip]
const FAMILIES: [&str; 15] = [
    "llama", "llama3", "qwen2", "qwen3", "mistral", "mixtral", "qwen3moe", "qwen35", "qwen35moe", "gpt2", "phi2",
    "phi3", "gemma3", "gemma4", "gemma4moe",
];

/// Some tokens, and the logits that `transformers` gives at the last of every few.
struct Expected {
    tokens: Vec<u32>,
    logits: Vec<f32>,
}

impl Expected {
    fn of(name: &str) -> Self {
        let file = format!("families/{name}.expected.safetensors");
        Self { tokens: reference(&file, "tokens"), logits: reference(&file, "logits") }
    }

    /// The mean KL divergence of the logits of all the tokens.
    fn kl(&self, found: &[f32]) -> f64 {
        let (vocab, stride) = (found.len() / self.tokens.len(), found.len() / self.logits.len());
        let rows: Vec<&[f32]> = found.chunks(vocab).skip(stride - 1).step_by(stride).collect();
        mean_kl(&self.logits, &rows.concat(), vocab as u32)
    }

    fn assert_matches(&self, rig: &Rig, name: &str, micro_batch: u32) {
        let kl = self.kl(&rig.score(&open(name), &self.tokens, micro_batch));
        println!("{name}: KL {kl:.1e}");
        assert!(kl <= FLOAT_BAR, "{name}: KL {kl:.1e}");
    }
}

fn open(name: &str) -> Model {
    Model::open(Path::new("data/families").join(name)).unwrap()
}

/// Folders in micro-batches that end inside pages, and GGUF files a token at a time.
fn assert_families_match(rig: Option<Rig>, families: &[&str]) {
    let Some(rig) = rig else { return };
    for family in families {
        let expected = Expected::of(family);
        expected.assert_matches(&rig, family, 49);
        expected.assert_matches(&rig, &format!("{family}.gguf"), 1);
    }
}

#[test]
fn on_the_cpu() {
    assert_families_match(Rig::new([cpu()]), &FAMILIES);
}

#[test]
fn on_vulkan() {
    assert_families_match(Rig::new([vulkan()]), &FAMILIES);
}

#[test]
fn on_wgpu() {
    let Some(backend) = wgpu() else { return };
    // This share has experts, recurrent layers and windows.
    let (share, kind) = (Share::one_in(5, 3), backend.info().kind);
    let families = (0..).zip(FAMILIES).filter_map(|(index, family)| share.holds(index, kind).then_some(family));
    assert_families_match(Rig::new([Some(backend)]), &Vec::from_iter(families));
}

#[test]
fn split_between_the_cpu_and_vulkan() {
    assert_families_match(Rig::new([cpu(), vulkan()]), &["qwen2", "mixtral", "qwen35moe", "gemma4", "gemma4moe"]);
}

#[test]
fn split_between_non_coherent_vulkan_and_the_cpu() {
    let options = Options { memory: MemoryPath::NonCoherent, ..Options::default() };
    let backend = raddle_vulkan::testing::adapter().map(|adapter| Box::new(adapter.open_with(&options).unwrap()) as _);
    assert_families_match(Rig::new([backend, cpu()]), &["llama3", "qwen3moe"]);
}

#[test]
fn with_weights_and_cache_split_at_a_small_binding_limit() {
    // The scratch of kernels for matrix units would not fit a limit this far below any real one.
    let options = Options { limits: Some(Limits { binding: 32 << 10, ..Limits::MINIMAL }), ..Options::minimal() };
    let backend = raddle_vulkan::testing::adapter().map(|adapter| Box::new(adapter.open_with(&options).unwrap()) as _);
    let Some(rig) = Rig::new([backend]) else { return };
    let options = EngineOptions { context: Some(150), micro_batch: 16, ..Default::default() };
    let plan = raddle::Blueprint::on(&rig.devices, &open("llama3"), &options).unwrap().plan(16).unwrap();
    let ops: Vec<&str> = plan.graph.nodes().map(|(_, node)| node.op.name()).collect();
    assert!(ops.contains(&"attention_merge") && ops.contains(&"concat"));
    for family in ["llama3", "gemma4", "gemma4moe"] {
        Expected::of(family).assert_matches(&rig, family, 16);
    }
}

/// Two sequences share each step at different positions, in slots that an earlier one has used.
#[test]
fn sequences_keep_their_windows_and_states_apart() {
    const STRIDE: usize = 23;
    for rig in [cpu(), vulkan()].into_iter().filter_map(|backend| Rig::new([backend])) {
        for family in ["mistral", "qwen35moe", "gemma4"] {
            let (expected, model) = (Expected::of(family), open(family));
            let options = EngineOptions { context: Some(640), sequences: 2, micro_batch: 64, ..Default::default() };
            let mut engine = rig.engine(&model, &options);
            let earlier = engine.new_sequence();
            engine.feed(earlier, &[7; 250]).unwrap();
            engine.release(earlier);

            let sequences = [engine.new_sequence(), engine.new_sequence()];
            let (chunks, mut found) = (Vec::from_iter(expected.tokens.chunks(STRIDE)), [Vec::new(), Vec::new()]);
            for step in 0..chunks.len() + 2 {
                let parts = [chunks.get(step), step.checked_sub(2).and_then(|late| chunks.get(late))];
                let feed =
                    |index: usize| Some(Feed { sequence: sequences[index], tokens: parts[index]?, logits: Want::All });
                let feeds = (0..2).filter_map(feed);
                let step = engine.step(&Vec::from_iter(feeds)).unwrap();
                let mut rows = &engine.logits(step).unwrap().to_vec()[..];
                for (found, part) in found.iter_mut().zip(parts) {
                    found.extend(rows.split_off(..part.map_or(0, |part| part.len()) * engine.vocab()).unwrap());
                }
            }
            for kl in found.map(|logits| expected.kl(&logits)) {
                assert!(kl <= FLOAT_BAR, "{family}: KL {kl:.1e}");
            }
        }
    }
}

#[test]
fn long_rope_takes_its_short_factors_within_the_original_context() {
    let (rig, expected) = (Rig::new([cpu()]).unwrap(), Expected::of("phi3-start"));
    ["phi3", "phi3.gguf"].into_iter().for_each(|name| expected.assert_matches(&rig, name, 49));
}

/// The simulated device rounds no activation, so it shows that the weights are exactly GPTQModel's. The others round
/// them to 8 bits, as for any block format, which here costs up to 2e-3.
#[test]
fn gptq_gives_the_weights_that_were_packed() {
    const ROUNDED_BAR: f64 = 1e-2;
    let exact = Some(Box::new(Sim::new(SimOptions::discrete("exact"))) as _);
    for (backend, bar) in
        [(exact, FLOAT_BAR / 10.0), (cpu(), ROUNDED_BAR), (vulkan(), ROUNDED_BAR), (wgpu(), ROUNDED_BAR)]
    {
        let Some(rig) = Rig::new([backend]) else { continue };
        for name in ["gptq-sym", "gptq-v1", "gptq-v2"] {
            let expected = Expected::of(name);
            let kl = expected.kl(&rig.score(&open(name), &expected.tokens, 32));
            println!("{name}: KL {kl:.1e}");
            assert!(kl <= bar, "{name}: KL {kl:.1e}");
        }
    }
}

/// `graph` with the first input of the node `removed` in place of its result.
fn without(graph: &Graph, removed: NodeId) -> Graph {
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        match node.result.filter(|_| id == removed) {
            Some(result) => rewriter.replace(result, rewriter.resolve(node.inputs[0])),
            None => rewriter.keep(id).unwrap(),
        }
    }
    rewriter.finish().unwrap()
}

/// Every norm, bias, scale, rotation, activation, gate and sum, one at a time.
#[test]
fn taking_any_step_out_breaks_the_match() {
    let (rig, mut unnoticed) = (Rig::new([cpu()]).unwrap(), Vec::new());
    for family in FAMILIES {
        let (expected, model) = (Expected::of(family), open(&format!("{family}.gguf")));
        let io = decoder(&model, expected.tokens.len());
        let graph = &io.graph;
        for (id, node) in graph.nodes().filter(|(_, node)| node.op != Op::MatMul) {
            if node.result.is_none_or(|result| graph[result].ty != graph.view_type(node.inputs[0])) {
                continue;
            }
            let logits =
                rig.drive(&io, &without(graph, id), &expected.tokens, expected.tokens.len(), TokenWrites::Guarded);
            let kl = expected.kl(&logits);
            if kl <= 3.0 * FLOAT_BAR {
                let mut inputs = node.inputs.iter().map(|input| &graph[input.tensor]);
                let weight = inputs.find(|input| matches!(input.origin, Origin::Weight(_)));
                println!("{family} {}: {kl:.1e}", node.name);
                unnoticed.push(format!("{family} {}", weight.map_or(&node.name, |weight| &weight.name)));
            }
        }
    }
    // These cannot matter: without RoPE a bias on the keys shifts all of a query's scores alike, and a norm undoes a
    // scale that comes before it.
    let biases = ["gpt2 blk.0.attn_qkv.bias:k", "gpt2 blk.1.attn_qkv.bias:k"];
    let last_scales = ["gemma4 blk.3.layer_output_scale.weight", "gemma4moe blk.1.layer_output_scale.weight"];
    assert_eq!(unnoticed, [biases, ["gemma4 0.17677669", "gemma4 0.70710677"], last_scales].concat());
}

#[test]
fn changing_a_setting_breaks_the_match() {
    let rig = Rig::new([cpu()]).unwrap();
    for (family, setting, value) in [
        ("llama3", "/rope_parameters/rope_type", json!("default")),
        ("mistral", "/sliding_window", json!(41)),
        ("mixtral", "/num_experts_per_tok", json!(3)),
        ("qwen3moe", "/norm_topk_prob", json!(false)),
        ("qwen3moe", "/rope_parameters/original_max_position_embeddings", json!(64)),
        ("qwen35", "/rope_parameters/partial_rotary_factor", json!(1)),
        ("gpt2", "/activation_function", json!("silu")),
        ("phi2", "/rope_parameters/partial_rotary_factor", json!(1)),
        ("phi3", "/sliding_window", json!(null)),
        ("phi3", "/rope_parameters/long_factor/2", json!(1.3)),
        ("gemma3", "/sliding_window", json!(39)),
        ("gemma3", "/query_pre_attn_scalar", json!(32)),
        ("gemma3", "/rope_parameters/full_attention/factor", json!(1)),
        ("gemma3", "/rope_parameters/sliding_attention/rope_theta", json!(1e6)),
        ("gemma4", "/rope_parameters/full_attention/partial_rotary_factor", json!(1)),
        ("gemma4", "/hidden_activation", json!("silu")),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for file in fs::read_dir(Path::new("data/families").join(family)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        let path = folder.path().join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        *config.pointer_mut(setting).unwrap() = value;
        fs::write(path, config.to_string()).unwrap();
        let expected = Expected::of(family);
        let kl = expected.kl(&rig.score(&Model::open(folder.path()).unwrap(), &expected.tokens, 100));
        println!("{family}: KL {kl:.1e} with another {setting}");
        assert!(kl > 3.0 * FLOAT_BAR, "{family}: KL {kl:.1e} with another {setting}");
    }
}

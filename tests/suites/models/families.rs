//! Each family matches `transformers` on a small, fully randomised model, and would not with a feature taken out.

use std::path::Path;

use raddle::Model;
use raddle::ir::{Graph, Node, Op, Rewriter};
use raddle_vulkan::{Limits, MemoryPath, Options};

use crate::rig::{FLOAT_BAR, Rig, TokenWrites, cpu, decoder, mean_kl, reference, vulkan, wgpu};

const FAMILIES: [&str; 4] = ["llama", "llama3", "qwen2", "qwen3"];

fn expected(family: &str) -> (Vec<u32>, Vec<f32>) {
    let file = format!("families/{family}.expected.safetensors");
    (reference(&file, "tokens"), reference(&file, "logits"))
}

fn open(name: &str) -> Model {
    Model::open(Path::new("data/families").join(name)).unwrap()
}

/// Folders in micro-batches that end inside pages, and GGUF files a token at a time.
fn assert_families_match(rig: Option<Rig>) {
    let Some(rig) = rig else { return };
    for family in FAMILIES {
        let (tokens, logits) = expected(family);
        for (name, micro_batch) in [(family.to_owned(), 49), (format!("{family}.gguf"), 1)] {
            let model = open(&name);
            let kl = mean_kl(&logits, &rig.score(&model, &tokens, micro_batch), model.config().vocab);
            println!("{name}: KL {kl:.1e}");
            assert!(kl <= FLOAT_BAR, "{name}: KL {kl:.1e}");
        }
    }
}

#[test]
fn on_the_cpu() {
    assert_families_match(Rig::new([cpu()]));
}

#[test]
fn on_vulkan() {
    assert_families_match(Rig::new([vulkan()]));
}

#[test]
fn on_wgpu() {
    assert_families_match(Rig::new([wgpu()]));
}

#[test]
fn split_between_the_cpu_and_vulkan() {
    assert_families_match(Rig::new([cpu(), vulkan()]));
}

#[test]
fn split_between_non_coherent_vulkan_and_the_cpu() {
    let options = Options { memory: MemoryPath::NonCoherent, ..Options::default() };
    let backend = raddle_vulkan::testing::adapter().map(|adapter| Box::new(adapter.open_with(&options).unwrap()) as _);
    assert_families_match(Rig::new([backend, cpu()]));
}

#[test]
fn with_weights_and_cache_split_at_a_small_binding_limit() {
    // The scratch of kernels for matrix units would not fit a limit this far below any real one.
    let options = Options { limits: Some(Limits { binding: 32 << 10, ..Limits::MINIMAL }), ..Options::minimal() };
    let backend = raddle_vulkan::testing::adapter().map(|adapter| Box::new(adapter.open_with(&options).unwrap()) as _);
    let Some(rig) = Rig::new([backend]) else { return };
    let ((tokens, logits), model) = (expected("llama3"), open("llama3"));
    let options = raddle::EngineOptions { context: Some(150), micro_batch: 16, ..Default::default() };
    let plan = raddle::Blueprint::on(&rig.devices, &model, &options).unwrap().plan(16).unwrap();
    let ops: Vec<&str> = plan.graph.nodes().map(|(_, node)| node.op.name()).collect();
    assert!(ops.contains(&"attention_merge") && ops.contains(&"concat"));
    assert!(mean_kl(&logits, &rig.score(&model, &tokens, 16), model.config().vocab) <= FLOAT_BAR);
}

/// `graph` with each node that `is_removed` replaced by its first input.
fn without(graph: &Graph, is_removed: impl Fn(&Node) -> bool) -> Graph {
    let mut rewriter = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        match node.result.filter(|_| is_removed(node)) {
            Some(result) => rewriter.replace(result, rewriter.resolve(node.inputs[0])),
            None => rewriter.keep(id).unwrap(),
        }
    }
    rewriter.finish().unwrap()
}

#[test]
fn taking_a_feature_out_breaks_the_match() {
    let rig = Rig::new([cpu()]).unwrap();
    let kl = |family: &str, model: &Model, feature: &str| {
        let (tokens, logits) = expected(family);
        let io = decoder(model, tokens.len());
        let uses = |node: &Node| node.inputs.iter().any(|input| io.graph[input.tensor].name.ends_with(feature));
        let graph =
            without(&io.graph, |node| if feature == "RoPE" { matches!(node.op, Op::Rope { .. }) } else { uses(node) });
        mean_kl(&logits, &rig.drive(&io, &graph, &tokens, tokens.len(), TokenWrites::Guarded), model.config().vocab)
    };
    let biases = ["blk.1.attn_q.bias", "blk.1.attn_k.bias", "blk.1.attn_v.bias"].map(|name| ("qwen2", name));
    let norms = ["blk.1.attn_q_norm.weight", "blk.1.attn_k_norm.weight"].map(|name| ("qwen3", name));
    for (family, feature) in FAMILIES.map(|family| (family, "RoPE")).into_iter().chain(biases).chain(norms) {
        let model = open(&format!("{family}.gguf"));
        let (with, without) = (kl(family, &model, "nothing"), kl(family, &model, feature));
        println!("{family}: KL {with:.1e}, and {without:.1e} without {feature}");
        assert!(with <= FLOAT_BAR && without > 100.0 * FLOAT_BAR, "{family} without {feature}: {with} and {without}");
    }

    let folder = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir("data/families/llama3").unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let path = folder.path().join("config.json");
    let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config["rope_parameters"] =
        serde_json::json!({ "rope_type": "default", "rope_theta": config["rope_parameters"]["rope_theta"] });
    std::fs::write(path, config.to_string()).unwrap();
    let unscaled = kl("llama3", &Model::open(folder.path()).unwrap(), "nothing");
    println!("llama3: KL {unscaled:.1e} without its RoPE scaling");
    assert!(unscaled > 100.0 * FLOAT_BAR);
}

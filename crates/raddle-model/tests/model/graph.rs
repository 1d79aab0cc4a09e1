//! The structure of the decoder's graph. What it computes is tested where there are backends to run it.

use raddle_ir::{Blob, DType, Graph, Op, Origin, Rows};
use raddle_model::{CacheSize, DecoderGraph, ErrorKind, Model};

use crate::fixture;

const CACHE: CacheSize = CacheSize { pages: 5, pages_per_sequence: 3 };

fn decoder(name: &str) -> DecoderGraph {
    Model::open(fixture(name)).unwrap().graph(CACHE).unwrap()
}

fn weight<'g>(graph: &'g Graph, name: &str) -> (DType, &'g Blob) {
    let (_, tensor) = graph.tensors().find(|(_, tensor)| tensor.name == name).unwrap();
    let Origin::Weight(blob) = &tensor.origin else { panic!("{name} is no weight") };
    (tensor.ty.dtype, blob)
}

#[test]
fn both_formats_of_a_model_give_the_same_graph() {
    for family in ["llama", "llama3", "qwen2", "qwen3"] {
        let [folder, gguf] = [family, &format!("{family}.gguf")].map(|name| Model::open(fixture(name)).unwrap());
        let outline = |model: &Model| {
            let graph = model.graph(CACHE).unwrap().graph;
            let nodes = graph.nodes().map(|(_, node)| (node.name.clone(), node.inputs.clone()));
            (nodes.collect::<Vec<_>>(), model.config().norm_epsilon, model.config().context)
        };
        assert_eq!(outline(&folder), outline(&gguf), "{family}");
        // The file of llama3 holds the factors that `transformers` computed, and the folder only their parameters.
        for (ours, theirs) in folder.config().rope_frequencies().iter().zip(gguf.config().rope_frequencies()) {
            assert!((ours / theirs - 1.0).abs() < 1e-6, "{family}: {ours} and {theirs}");
        }
    }
}

#[test]
fn each_layer_is_a_stage_with_its_own_pool() {
    let DecoderGraph { graph, kv_pools, .. } = decoder("qwen3.gguf");
    assert_eq!(graph.stages(), ["embedding", "layer0", "layer1", "output"]);
    let writes = graph.nodes().filter(|(_, node)| matches!(node.op, Op::KvWrite(_)));
    let written: Vec<_> = writes.map(|(_, node)| (node.stage.index(), node.inputs[0].tensor)).collect();
    assert_eq!(written, [(1, kv_pools[0].0), (2, kv_pools[1].0)]);
    assert!(kv_pools.iter().all(|pool| graph[pool.0].ty.rows == Rows::Fixed(CACHE.pages)));
}

#[test]
fn only_the_output_rows_go_past_the_last_attention() {
    let DecoderGraph { graph, outputs, .. } = decoder("llama");
    let tail = graph.nodes().rev().take_while(|(_, node)| !matches!(node.op, Op::Attention { .. }));
    let matmuls = tail.filter(|(_, node)| node.op == Op::MatMul);
    let rows: Vec<_> = matmuls.map(|(_, node)| graph[node.result.unwrap()].ty.rows).collect();
    assert_eq!(rows, [Rows::Extent(outputs); 5]);
}

#[test]
fn a_tied_embedding_is_one_weight() {
    for (name, is_tied) in [("llama", true), ("llama.gguf", true), ("llama3", false), ("llama3.gguf", false)] {
        let graph = decoder(name).graph;
        let (first, last) = (graph.nodes().next().unwrap().1, graph.nodes().next_back().unwrap().1);
        assert_eq!(first.inputs[0] == last.inputs[1], is_tied, "{name}");
    }
}

#[test]
fn matrices_are_shared_as_stored_and_vectors_are_f32() {
    let model = Model::open(fixture("qwen3")).unwrap();
    let [one, other] = [(); 2].map(|()| model.graph(CACHE).unwrap().graph);
    drop(model);
    let (dtype, matrix) = weight(&one, "lm_head.weight");
    assert_eq!(dtype, DType::BF16);
    assert!(std::ptr::eq(matrix.bytes(), weight(&other, "lm_head.weight").1.bytes()));
    assert_eq!(weight(&one, "model.norm.weight").0, DType::F32);
}

#[cfg(target_os = "linux")]
#[test]
fn a_released_matrix_leaves_memory_and_stays_readable() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(fixture("llama.gguf"), &file).unwrap();
    let resident_kib = || -> usize {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, ours) = maps.split_once(file.path().file_name().unwrap().to_str().unwrap()).unwrap();
        ours.split_whitespace().skip_while(|word| *word != "Rss:").nth(1).unwrap().parse().unwrap()
    };
    let graph = Model::open(&file).unwrap().graph(CACHE).unwrap().graph;
    let (_, matrix) = weight(&graph, "token_embd.weight");
    let (copy, before) = (matrix.bytes().to_vec(), resident_kib());
    matrix.release();
    assert!(resident_kib() + copy.len() / 1024 <= before);
    assert_eq!(matrix.bytes(), copy);
}

#[test]
fn an_empty_cache_is_an_error() {
    let error = Model::open(fixture("llama")).unwrap().graph(CacheSize { pages: 0, ..CACHE }).unwrap_err();
    assert!(matches!(error.kind, ErrorKind::Graph(_)));
}

//! The structure of the decoder's graph. What it computes is tested where there are backends to run it.

use raddle_ir::{Blob, DType, Graph, Op, Origin, Rows};
use raddle_model::{CacheSize, DecoderGraph, ErrorKind, Model};

use crate::{FAMILIES, fixture};

const CACHE: CacheSize = CacheSize { pages: 5, pages_per_sequence: 3, slots: 3, step_tokens: 16, dtype: DType::F16 };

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
    for family in FAMILIES {
        let [folder, gguf] = [family, &format!("{family}.gguf")].map(|name| Model::open(fixture(name)).unwrap());
        let outline = |model: &Model| {
            let graph = model.graph(CACHE).unwrap().graph;
            let nodes = graph.nodes().map(|(_, node)| (node.name.clone(), node.inputs.clone()));
            (nodes.collect::<Vec<_>>(), model.config().norm_epsilon, model.config().context)
        };
        assert_eq!(outline(&folder), outline(&gguf), "{family}");
        // The file of llama3 holds the factors that `transformers` computed, and the folder only their parameters.
        for (ours, theirs) in folder.config().rope_frequencies().iter().zip(gguf.config().rope_frequencies()) {
            assert!((ours - theirs).abs() < 1e-6 * theirs + 1e-20, "{family}: {ours} and {theirs}");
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
fn a_window_holds_its_own_pages_whatever_the_context() {
    let model = Model::open(fixture("gemma3")).unwrap();
    let pools = |context: u32| {
        let DecoderGraph { graph, kv_pools, slots, rewind, .. } = model.graph(CacheSize::new(context, 2, 100)).unwrap();
        assert_eq!(slots.is_some(), rewind.is_some());
        (Vec::from_iter(kv_pools.iter().map(|pool| graph[pool.0].ty.rows)), rewind)
    };
    // The window of 40 and a step of 100 fill three pages, and may straddle a fourth.
    assert_eq!(pools(1 << 20), (vec![Rows::Fixed(2 * 4), Rows::Fixed((1 << 14) + 1)], Some(3 * 64 - 40)));
    assert_eq!(pools(256), (vec![Rows::Fixed(5); 2], None));
}

#[test]
fn layers_that_share_keys_or_are_recurrent_have_no_pool() {
    let pools = |name: &str| {
        let DecoderGraph { graph, kv_pools, rewind, .. } = decoder(name);
        (Vec::from_iter(kv_pools.iter().map(|pool| graph[pool.0].name.clone())).join(" "), rewind)
    };
    assert_eq!(pools("gemma4"), ("kv0 kv1".to_owned(), None));
    assert_eq!(pools("qwen35"), ("kv1 kv3".to_owned(), Some(0)));
}

#[test]
fn experts_stay_in_a_gguf_file_and_are_stacked_on_demand_from_a_folder() {
    let (gguf, folder) = (decoder("mixtral.gguf").graph, decoder("mixtral").graph);
    let (stored_type, stored) = weight(&gguf, "blk.1.ffn_up_exps.weight");
    let (stacked_type, stacked) = weight(&folder, "model.layers.1.block_sparse_moe.experts.w3");
    assert!(!stored.is_derived() && stacked.is_derived());
    let values = |dtype: DType, blob: &Blob| {
        let mut values = vec![0.0; 2000];
        dtype.decode(blob.slice(3000..7000).unwrap().bytes(), &mut values);
        values
    };
    assert_eq!(values(stored_type, stored), values(stacked_type, stacked));
}

#[test]
fn learned_positions_limit_the_context() {
    let model = Model::open(fixture("gpt2")).unwrap();
    model.graph(CacheSize::new(320, 1, 1)).unwrap();
    assert!(model.graph(CacheSize::new(321, 1, 1)).unwrap_err().to_string().contains("320 positions"));
}

#[test]
fn an_empty_cache_is_an_error() {
    let error = Model::open(fixture("llama")).unwrap().graph(CacheSize { pages: 0, ..CACHE }).unwrap_err();
    assert!(matches!(error.kind, ErrorKind::Graph(_)));
}

//! What each format calls each weight.

use crate::family::Family;

/// A weight's job. Those from `MixerNorm` on are within a layer.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Embedding,
    Positions,
    LayerEmbeddings,
    LayerEmbeddingsProjection,
    LayerEmbeddingsNorm,
    OutputNorm,
    Output,

    MixerNorm,
    AfterMixerNorm,
    FfnNorm,
    AfterFfnNorm,
    LayerScale,

    Qkv,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOutput,

    DeltaQkv,
    DeltaGate,
    DeltaStep,
    DeltaStrength,
    DeltaTaps,
    DeltaDecay,
    DeltaStepBias,
    DeltaNorm,
    DeltaOutput,

    GateUp,
    Gate,
    Up,
    Down,
    DenseGate,
    AfterDenseNorm,

    Router,
    RouterNorm,
    ExpertsNorm,
    ExpertsGateUp,
    ExpertsGate,
    ExpertsUp,
    ExpertsDown,
    ExpertsScale,
    AfterExpertsNorm,

    EmbeddingGate,
    EmbeddingProjection,
    AfterEmbeddingNorm,
}

impl Role {
    /// The names in GGUF and in `transformers`. A `*` stands for an expert's number. `.weight` or `.bias` follows a
    /// name, unless its role is claimed as a bare parameter.
    pub fn names(self, family: Family) -> (&'static str, &'static str) {
        use Family::{Gemma3, Gemma4, Gpt2, Llama, Phi2, Qwen35, Qwen35Moe};
        match (self, family) {
            (Self::Embedding, Gpt2) => ("token_embd", "wte"),
            (Self::Embedding, _) => ("token_embd", "embed_tokens"),
            (Self::Positions, _) => ("position_embd", "wpe"),
            (Self::LayerEmbeddings, _) => ("per_layer_token_embd", "embed_tokens_per_layer"),
            (Self::LayerEmbeddingsProjection, _) => ("per_layer_model_proj", "per_layer_model_projection"),
            (Self::LayerEmbeddingsNorm, _) => ("per_layer_proj_norm", "per_layer_projection_norm"),
            (Self::OutputNorm, Gpt2) => ("output_norm", "ln_f"),
            (Self::OutputNorm, Phi2) => ("output_norm", "final_layernorm"),
            (Self::OutputNorm, _) => ("output_norm", "norm"),
            (Self::Output, _) => ("output", "lm_head"),

            (Self::MixerNorm, Gpt2) => ("attn_norm", "ln_1"),
            (Self::MixerNorm, _) => ("attn_norm", "input_layernorm"),
            (Self::AfterMixerNorm, _) | (Self::FfnNorm, Qwen35 | Qwen35Moe) => {
                ("post_attention_norm", "post_attention_layernorm")
            }
            (Self::FfnNorm, Gpt2) => ("ffn_norm", "ln_2"),
            (Self::FfnNorm, Gemma3 | Gemma4) => ("ffn_norm", "pre_feedforward_layernorm"),
            (Self::FfnNorm, _) => ("ffn_norm", "post_attention_layernorm"),
            (Self::AfterFfnNorm, _) => ("post_ffw_norm", "post_feedforward_layernorm"),
            (Self::LayerScale, _) => ("layer_output_scale.weight", "layer_scalar"),

            (Self::Qkv, Gpt2) => ("attn_qkv", "attn.c_attn"),
            (Self::Qkv, _) => ("attn_qkv", "self_attn.qkv_proj"),
            (Self::Query, _) => ("attn_q", "self_attn.q_proj"),
            (Self::Key, _) => ("attn_k", "self_attn.k_proj"),
            (Self::Value, _) => ("attn_v", "self_attn.v_proj"),
            (Self::QueryNorm, _) => ("attn_q_norm", "self_attn.q_norm"),
            (Self::KeyNorm, _) => ("attn_k_norm", "self_attn.k_norm"),
            (Self::AttentionOutput, Gpt2) => ("attn_output", "attn.c_proj"),
            (Self::AttentionOutput, Phi2) => ("attn_output", "self_attn.dense"),
            (Self::AttentionOutput, _) => ("attn_output", "self_attn.o_proj"),

            (Self::DeltaQkv, _) => ("attn_qkv", "linear_attn.in_proj_qkv"),
            (Self::DeltaGate, _) => ("attn_gate", "linear_attn.in_proj_z"),
            (Self::DeltaStep, _) => ("ssm_alpha", "linear_attn.in_proj_a"),
            (Self::DeltaStrength, _) => ("ssm_beta", "linear_attn.in_proj_b"),
            (Self::DeltaTaps, _) => ("ssm_conv1d.weight", "linear_attn.conv1d.weight"),
            (Self::DeltaDecay, _) => ("ssm_a", "linear_attn.A_log"),
            (Self::DeltaStepBias, _) => ("ssm_dt.bias", "linear_attn.dt_bias"),
            (Self::DeltaNorm, _) => ("ssm_norm.weight", "linear_attn.norm.weight"),
            (Self::DeltaOutput, _) => ("ssm_out", "linear_attn.out_proj"),

            (Self::GateUp, _) => ("ffn_up", "mlp.gate_up_proj"),
            (Self::Gate, Qwen35Moe) => ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
            (Self::Gate, _) => ("ffn_gate", "mlp.gate_proj"),
            (Self::Up, Qwen35Moe) => ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
            (Self::Up, Gpt2) => ("ffn_up", "mlp.c_fc"),
            (Self::Up, Phi2) => ("ffn_up", "mlp.fc1"),
            (Self::Up, _) => ("ffn_up", "mlp.up_proj"),
            (Self::Down, Qwen35Moe) => ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
            (Self::Down, Gpt2) => ("ffn_down", "mlp.c_proj"),
            (Self::Down, Phi2) => ("ffn_down", "mlp.fc2"),
            (Self::Down, _) => ("ffn_down", "mlp.down_proj"),
            (Self::DenseGate, _) => ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
            (Self::AfterDenseNorm, _) => ("post_ffw_norm_1", "post_feedforward_layernorm_1"),

            (Self::Router, Llama) => ("ffn_gate_inp", "block_sparse_moe.gate"),
            (Self::Router, Gemma4) => ("ffn_gate_inp", "router.proj"),
            (Self::Router, _) => ("ffn_gate_inp", "mlp.gate"),
            (Self::RouterNorm, _) => ("ffn_gate_inp.scale", "router.scale"),
            (Self::ExpertsNorm, _) => ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
            (Self::ExpertsGateUp, Gemma4) => ("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
            (Self::ExpertsGateUp, _) => ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
            (Self::ExpertsGate, Llama) => ("ffn_gate_exps.weight", "block_sparse_moe.experts.*.w1"),
            (Self::ExpertsGate, Gemma4) => ("ffn_gate_exps.weight", "experts.*.gate_proj"),
            (Self::ExpertsGate, _) => ("ffn_gate_exps.weight", "mlp.experts.*.gate_proj"),
            (Self::ExpertsUp, Llama) => ("ffn_up_exps.weight", "block_sparse_moe.experts.*.w3"),
            (Self::ExpertsUp, Gemma4) => ("ffn_up_exps.weight", "experts.*.up_proj"),
            (Self::ExpertsUp, _) => ("ffn_up_exps.weight", "mlp.experts.*.up_proj"),
            (Self::ExpertsDown, Llama) => ("ffn_down_exps.weight", "block_sparse_moe.experts.*.w2"),
            (Self::ExpertsDown, Gemma4) => ("ffn_down_exps.weight", "experts.*.down_proj"),
            (Self::ExpertsDown, _) => ("ffn_down_exps.weight", "mlp.experts.*.down_proj"),
            (Self::ExpertsScale, _) => ("ffn_down_exps.scale", "router.per_expert_scale"),
            (Self::AfterExpertsNorm, _) => ("post_ffw_norm_2", "post_feedforward_layernorm_2"),

            (Self::EmbeddingGate, _) => ("inp_gate", "per_layer_input_gate"),
            (Self::EmbeddingProjection, _) => ("proj", "per_layer_projection"),
            (Self::AfterEmbeddingNorm, _) => ("post_norm", "post_per_layer_input_norm"),
        }
    }
}

// What the attention kernels share. Scores are kept in base 2.

const LOG2_E = 1.4426950408889634;
const HEADS = KV_HEADS * GROUP_HEADS;

// The positions `x..y` that a token attends to, of those that the page table can hold.
fn span_of(position: u32) -> vec2<u32> {
    let end = min(position, pages_COLS * PAGE_TOKENS - 1u) + 1u;
#if WINDOW
    return vec2(min(position - min(position, WINDOW - 1u), end), end);
#else
    return vec2(0u, end);
#end
}

fn log_sum(peak: f32, weight: f32) -> f32 {
    return select(NO_KEYS, (peak + log2(weight)) / LOG2_E, weight > 0.0);
}

#if FINISHES
// Stores four columns of a head, from the sum of its values weighted by `exp2(score - peak)` and that of the weights.
fn finish_out(row: u32, head: u32, col: u32, sum: vec4<f32>, peak: f32, weight: f32) {
    set_out_quad(row, head * HEAD_DIM + col, sum / max(weight, 1e-30), HEAD_DIM - col);
#if PARTIAL
    if col == 0u {
        set_out(row, HEADS * HEAD_DIM + head, log_sum(peak, weight));
    }
#end
}
#end

#if MERGES
// The same for the merge, with a row for each split of each token. A head's quads are followed by its log-sum-exp.
fn finish_splits(row: u32, head: u32, col: u32, sum: vec4<f32>, peak: f32, weight: f32) {
    let first = (row * HEADS + head) * SPLIT_QUADS;
    splits_data[first + col / 4u] = sum / max(weight, 1e-30);
    if col == 0u {
        splits_data[first + (HEAD_DIM + 3u) / 4u] = vec4(log_sum(peak, weight));
    }
}
#end

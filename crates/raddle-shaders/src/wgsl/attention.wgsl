// What the attention kernels share. Scores are kept in base 2.

const LOG2_E = 1.4426950408889634;
const OCTETS = (HEAD_DIM + 7u) / 8u;
const HEADS = KV_HEADS * GROUP_HEADS;

// How many positions a token attends to, of those that the page table can hold.
fn reach(token: u32) -> u32 {
    return min(positions_data[token], pages_COLS * PAGE_TOKENS - 1u) + 1u;
}

// Four scaled elements of a query from `col`, a multiple of 4, with zeros past the end of the head.
fn query_quad(token: u32, head: u32, col: u32) -> vec4<f32> {
    let start = head * HEAD_DIM;
    let cols = col + vec4(0u, 1u, 2u, 3u);
#if WHOLE_OCTETS
    let quad = queries_quad(token, start + col);
#else
    let at = start + min(cols, vec4(HEAD_DIM - 1u));
    let quad = vec4(queries(token, at.x), queries(token, at.y), queries(token, at.z), queries(token, at.w));
#end
    return select(vec4(0.0), quad * SCALE * LOG2_E, cols < vec4(HEAD_DIM));
}

// Eight halves of a slot. Those past its end repeat earlier ones.
fn pool_octet(slot: u32, octet: u32) -> vec4<u32> {
#if WHOLE_OCTETS
    return pool_data[slot * OCTETS + min(octet, OCTETS - 1u)];
#else
    var words: vec4<u32>;
    @unroll for (var i = 0u; i < 4; i++) {
        let at = slot * HEAD_WORDS + min(octet * 4u + i, HEAD_WORDS - 1u);
        words[i] = pool_data[at / 4u][at % 4u];
    }
    return words;
#end
}

// Stores four columns of a head, from the sum of its values weighted by `exp2(score - peak)` and that of the weights.
fn finish(row: u32, head: u32, col: u32, sum: vec4<f32>, peak: f32, weight: f32) {
    set_out_quad(row, head * HEAD_DIM + col, sum / max(weight, 1e-30), HEAD_DIM - col);
#if PARTIAL
    if col == 0u {
        set_out(row, HEADS * HEAD_DIM + head, select(NO_KEYS, (peak + log2(weight)) / LOG2_E, weight > 0.0));
    }
#end
}

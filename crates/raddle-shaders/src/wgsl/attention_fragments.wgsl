// Flash attention on cooperative matrices, over the tiles of `attention_tiles.wgsl`. A subgroup has SIDE queries, and a
// team one.
//
// Fragments cannot be scaled row by row in registers. So a row's peak is only raised, through workgroup memory, when
// a score passes it by more than SLACK, and until then the weights may exceed one.

const SLACK = 10.0;
const KV_PITCH = HEAD_DIM / 4u + PADDING;
const SCORE_PITCH = STEP / 4u + 1u;
const SHARE_PITCH = STEP / 4u + PADDING;

var<workgroup> key_tile: array<vec4<f16>, STEP * KV_PITCH>;
var<workgroup> value_tile: array<vec4<f16>, STEP * KV_PITCH>;
// Also what the sums pass through.
var<workgroup> score_tile: array<vec4<f32>, QUERIES * SCORE_PITCH>;
// Also what the queries pass through.
var<workgroup> share_tile: array<vec4<f16>, QUERIES * SHARE_PITCH>;
// The end of the last step in which a peak was raised.
var<workgroup> raised: atomic<u32>;

var<private> query: array<Left, HEAD_FRAGMENTS>;
var<private> sums: array<Sum, HEAD_FRAGMENTS>;
var<private> peak: f32;
// This thread's part of the weight.
var<private> weight: f32;

fn store(kind: u32, octets: Load) {
    @unroll for (var i = 0u; i < LOADS; i++) {
        let at = i * THREADS + thread;
        let quad = at / OCTETS * KV_PITCH + at % OCTETS * 2u;
        let halves = halves_of(octets[i], kind);
        if at < STEP * OCTETS && kind == KEY {
            key_tile[quad] = bitcast<vec4<f16>>(halves.xy);
            key_tile[quad + 1u] = bitcast<vec4<f16>>(halves.zw);
        }
        if at < STEP * OCTETS && kind == VALUE {
            value_tile[quad] = bitcast<vec4<f16>>(halves.xy);
            value_tile[quad + 1u] = bitcast<vec4<f16>>(halves.zw);
        }
    }
}

// Which quad of its row in a fragment is this thread's `i`th.
fn own_quad(i: u32) -> u32 {
    return thread % TEAM * (SIDE_QUADS / TEAM) + i;
}

fn subgroup_row() -> u32 {
    return thread / LANES * SIDE;
}

fn load_queries() {
    let own = query_at(thread / TEAM);
    let scale = query_scale(own);
    peak = NO_KEYS;
    if thread == 0u {
        atomicStore(&raised, 0u);
    }
    var quads: array<array<vec4<f16>, SIDE_QUADS / TEAM>, HEAD_FRAGMENTS>;
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
        @unroll for (var i = 0u; i < SIDE / 4 / TEAM; i++) {
            let quad = queries_turned(own.token, own.head, f * SIDE + own_quad(i) * 4u) * scale;
            quads[f][i] = vec4<f16>(clamp(quad, vec4(-65504.0), vec4(65504.0)));
        }
    }
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
        @unroll for (var i = 0u; i < SIDE / 4 / TEAM; i++) {
            share_tile[thread / TEAM * SHARE_PITCH + own_quad(i)] = quads[f][i];
        }
        workgroupBarrier();
        query[f] = coopLoadT<Left>(&share_tile[subgroup_row() * SHARE_PITCH], SHARE_PITCH);
        workgroupBarrier();
    }
}

fn score() {
    var scores = array<Sum, STEP / SIDE>();
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
        @unroll for (var k = 0u; k < STEP / SIDE; k++) {
            let keys = coopLoad<Right>(&key_tile[k * SIDE * KV_PITCH + f * SIDE_QUADS], KV_PITCH);
            scores[k] = coopMultiplyAdd(query[f], keys, scores[k]);
        }
    }
    @unroll for (var k = 0u; k < STEP / SIDE; k++) {
        coopStoreT(scores[k], &score_tile[subgroup_row() * SCORE_PITCH + k * SIDE_QUADS], SCORE_PITCH);
    }
}

// Turns the scores `met.x..met.y` of this thread's row into shares, and the others into zeros. Returns the factor
// that the row's sums need.
fn soften(met: vec2<u32>) -> f32 {
    const QUADS = STEP / 4u / TEAM;
    let first = thread % TEAM * QUADS;
    var scores: array<vec4<f32>, QUADS>;
    @unroll for (var i = 0u; i < STEP / 4 / TEAM; i++) {
        scores[i] = score_tile[thread / TEAM * SCORE_PITCH + first + i];
    }
    if met.x > 0u || met.y < STEP {
        @unroll for (var i = 0u; i < STEP / 4 / TEAM; i++) {
            // Far enough below any peak, NO_KEYS included, to give a share of zero.
            let slots = (first + i) * 4u + vec4(0u, 1u, 2u, 3u);
            scores[i] = select(vec4(2.0 * NO_KEYS), scores[i], (slots >= vec4(met.x)) & (slots < vec4(met.y)));
        }
    }
    var highest = vec4(NO_KEYS);
    @unroll for (var i = 0u; i < STEP / 4 / TEAM; i++) {
        highest = max(highest, scores[i]);
    }
    let top = team_max(largest(highest));
    var kept = 1.0;
    if top > peak + SLACK {
        // The sums of a row that has met no key are zero as they are.
        kept = select(exp2(peak - top), 1.0, peak == NO_KEYS);
        peak = top;
    }
    var added = vec4(0.0);
    @unroll for (var i = 0u; i < STEP / 4 / TEAM; i++) {
        let shares = exp2(scores[i] - peak);
        share_tile[thread / TEAM * SHARE_PITCH + first + i] = vec4<f16>(shares);
        added += shares;
    }
    weight = weight * kept + total(added);
    return kept;
}

fn spill(sum: Sum) {
    coopStoreT(sum, &score_tile[subgroup_row() * SCORE_PITCH], SCORE_PITCH);
    workgroupBarrier();
}

fn rescale(kept: f32) {
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
        spill(sums[f]);
        @unroll for (var i = 0u; i < SIDE / 4 / TEAM; i++) {
            score_tile[thread / TEAM * SCORE_PITCH + own_quad(i)] *= kept;
        }
        workgroupBarrier();
        sums[f] = coopLoadT<Sum>(&score_tile[subgroup_row() * SCORE_PITCH], SCORE_PITCH);
        workgroupBarrier();
    }
}

fn gather() {
    @unroll for (var k = 0u; k < STEP / SIDE; k++) {
        let shares = coopLoadT<Left>(&share_tile[subgroup_row() * SHARE_PITCH + k * SIDE_QUADS], SHARE_PITCH);
        @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
            let values = coopLoadT<Right>(&value_tile[k * SIDE * KV_PITCH + f * SIDE_QUADS], KV_PITCH);
            sums[f] = coopMultiplyAdd(shares, values, sums[f]);
        }
    }
}

fn attend(sequence: u32, span: vec2<u32>) {
    // Without a window, the product tells the compiler that a span starts at zero.
    let own_span = row_span(thread / TEAM, sequence) * vec2(min(WINDOW, 1u), 1u);
    var start = span.x / STEP * STEP;
    var page = page_of(sequence, start);
    var next_page = page_of(sequence, start + STEP);
    store(KEY, load(page, KEY, start, span));
    var values = load(page, VALUE, start, span);
    var keys = load(next_page, KEY, start + STEP, span);
    workgroupBarrier();
    while start < span.y {
        // The rare rescaling stays out of this loop, where merging its result would copy the sums in every step.
        var kept = 1.0;
        loop {
            let later_page = page_of(sequence, start + 2u * STEP);
            score();
            workgroupBarrier();
            store(VALUE, values);
            store(KEY, keys);
            values = load(next_page, VALUE, start + STEP, span);
            keys = load(later_page, KEY, start + 2u * STEP, span);
            kept = soften(select(own_span - min(own_span, vec2(start)), vec2(0u), page == NO_PAGE));
            start += STEP;
            page = next_page;
            next_page = later_page;
            if kept != 1.0 {
                atomicStore(&raised, start);
            }
            workgroupBarrier();
            if start >= span.y || atomicLoad(&raised) == start {
                break;
            }
            gather();
        }
        // A mark that an earlier pass left costs only a rescaling by one.
        if atomicLoad(&raised) == start {
            rescale(kept);
        }
        gather();
    }
}

fn finish_queries() {
    let own = query_at(thread / TEAM);
    let whole_weight = team_sum(vec4(weight)).x;
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
        spill(sums[f]);
        @unroll for (var i = 0u; i < SIDE / 4 / TEAM; i++) {
            let sum = score_tile[thread / TEAM * SCORE_PITCH + own_quad(i)];
            finish_query(own, f * SIDE + own_quad(i) * 4u, sum, peak, whole_weight);
        }
        workgroupBarrier();
    }
}

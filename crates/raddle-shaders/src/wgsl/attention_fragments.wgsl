// Flash attention on cooperative matrices. A workgroup has QUERIES consecutive (token, head) pairs of one KV head, a
// subgroup SIDE of them, and a team one. Each step takes STEP positions.
//
// The tokens of a tile may belong to several sequences. Each gets a pass in which the other rows are masked, and
// TURNS workgroups take those passes in turn.
//
// Fragments cannot be scaled row by row in registers. So a row's peak is only raised, through workgroup memory, when
// a score passes it by more than SLACK, and until then the weights may exceed one.

const QUERIES = THREADS / TEAM;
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
// Each token's sequence and reach.
var<workgroup> tokens: array<vec2<u32>, TILE_TOKENS>;
// For the first token of each sequence, the farthest reach of its tokens. Zero for the others.
var<workgroup> passes: array<u32, TILE_TOKENS>;
// The end of the last step in which a peak was raised.
var<workgroup> raised: atomic<u32>;

var<private> query: array<Left, HEAD_FRAGMENTS>;
var<private> sums: array<Sum, HEAD_FRAGMENTS>;
var<private> peak: f32;
// This thread's part of the weight.
var<private> weight: f32;

alias Load = array<vec4<u32>, LOADS>;

// This thread's part of a step's keys or values. Slots past the end may hold NaN, so the last one stands in.
fn load(page: u32, kv_head: u32, kind: u32, start: u32, end: u32) -> Load {
    var octets = Load();
    if page != NO_PAGE && start < end {
        @unroll for (var i = 0u; i < LOADS; i++) {
            let at = min(i * THREADS + thread, STEP * OCTETS - 1u);
            let slot = slot_of(page, kv_head, kind, start) + min(at / OCTETS, end - 1u - start);
            octets[i] = pool_octet(slot, at % OCTETS);
        }
    }
    return octets;
}

fn store(kind: u32, octets: Load) {
    @unroll for (var i = 0u; i < LOADS; i++) {
        let at = i * THREADS + thread;
        let quad = at / OCTETS * KV_PITCH + at % OCTETS * 2u;
        if at < STEP * OCTETS && kind == KEY {
            key_tile[quad] = bitcast<vec4<f16>>(octets[i].xy);
            key_tile[quad + 1u] = bitcast<vec4<f16>>(octets[i].zw);
        }
        if at < STEP * OCTETS && kind == VALUE {
            value_tile[quad] = bitcast<vec4<f16>>(octets[i].xy);
            value_tile[quad + 1u] = bitcast<vec4<f16>>(octets[i].zw);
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

fn load_query(token: u32, head: u32) {
    var quads: array<array<vec4<f16>, SIDE_QUADS / TEAM>, HEAD_FRAGMENTS>;
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
        @unroll for (var i = 0u; i < SIDE / 4 / TEAM; i++) {
            let quad = query_quad(token, head, f * SIDE + own_quad(i) * 4u);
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

// Turns the first `count` scores of this thread's row into shares, and the others into zeros. Returns the factor
// that the row's sums need.
fn soften(count: u32) -> f32 {
    const QUADS = STEP / 4u / TEAM;
    let first = thread % TEAM * QUADS;
    var scores: array<vec4<f32>, QUADS>;
    @unroll for (var i = 0u; i < STEP / 4 / TEAM; i++) {
        scores[i] = score_tile[thread / TEAM * SCORE_PITCH + first + i];
    }
    if count < STEP {
        @unroll for (var i = 0u; i < STEP / 4 / TEAM; i++) {
            // Far enough below any peak, NO_KEYS included, to give a share of zero.
            scores[i] = select(vec4(2.0 * NO_KEYS), scores[i], (first + i) * 4u + vec4(0u, 1u, 2u, 3u) < vec4(count));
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

// One pass over positions `0..end` of a sequence, of which this thread's row takes `0..own_end`.
fn attend(sequence: u32, kv_head: u32, end: u32, own_end: u32) {
    var page = page_of(sequence, 0u);
    var next_page = page_of(sequence, STEP);
    store(KEY, load(page, kv_head, KEY, 0u, end));
    var values = load(page, kv_head, VALUE, 0u, end);
    var keys = load(next_page, kv_head, KEY, STEP, end);
    workgroupBarrier();
    var start = 0u;
    while start < end {
        // The rare rescaling stays out of this loop, where merging its result would copy the sums in every step.
        var kept = 1.0;
        loop {
            let later_page = page_of(sequence, start + 2u * STEP);
            score();
            workgroupBarrier();
            store(VALUE, values);
            store(KEY, keys);
            values = load(next_page, kv_head, VALUE, start + STEP, end);
            keys = load(later_page, kv_head, KEY, start + 2u * STEP, end);
            kept = soften(select(own_end - min(own_end, start), 0u, page == NO_PAGE));
            start += STEP;
            page = next_page;
            next_page = later_page;
            if kept != 1.0 {
                atomicStore(&raised, start);
            }
            workgroupBarrier();
            if start >= end || atomicLoad(&raised) == start {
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

fn find_passes(first_token: u32, count: u32) {
    if thread < count {
        tokens[thread] = vec2(sequences_data[first_token + thread], reach(first_token + thread));
    }
    if thread == 0u {
        atomicStore(&raised, 0u);
    }
    workgroupBarrier();
    if thread < count {
        var end = 0u;
        var first = thread;
        for (var other = 0u; other < count; other++) {
            if tokens[other].x == tokens[thread].x {
                end = max(end, tokens[other].y);
                first = min(first, other);
            }
        }
        passes[thread] = select(0u, end, first == thread);
    }
    workgroupBarrier();
}

fn run(group: u32) {
    let kv_head = group % KV_HEADS;
    // Later tokens have more to do, so they start first.
    let first = (TILES - 1u - group / KV_HEADS % TILES) * QUERIES;
    let turn = group / (KV_HEADS * TILES);
    let live = queries_rows() * GROUP_HEADS;
    if first >= live {
        return;
    }
    let first_token = first / GROUP_HEADS;
    let count = (min(first + QUERIES, live) - 1u) / GROUP_HEADS + 1u - first_token;
    let own = min(first + thread / TEAM, live - 1u);
    let token = own / GROUP_HEADS;
    let head = kv_head * GROUP_HEADS + own % GROUP_HEADS;
    find_passes(first_token, count);

    peak = NO_KEYS;
    var found = 0u;
    var attended = false;
    for (var leader = 0u; leader < count; leader++) {
        let end = passes[leader];
        if end > 0u && found % TURNS == turn {
            if found == turn {
                load_query(token, head);
            }
            let place = tokens[token - first_token];
            let member = place.x == tokens[leader].x;
            attend(tokens[leader].x, kv_head, end, select(0u, place.y, member));
            attended = attended || member;
        }
        found += u32(end > 0u);
    }
    if found <= turn {
        return;
    }

    let whole_weight = team_sum(vec4(weight)).x;
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS; f++) {
        spill(sums[f]);
        if attended && first + thread / TEAM < live {
            @unroll for (var i = 0u; i < SIDE / 4 / TEAM; i++) {
                let sum = score_tile[thread / TEAM * SCORE_PITCH + own_quad(i)];
                finish(token, head, f * SIDE + own_quad(i) * 4u, sum, peak, whole_weight);
            }
        }
        workgroupBarrier();
    }
}

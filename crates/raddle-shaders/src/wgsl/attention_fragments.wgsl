// Flash attention on cooperative matrices, over the tiles of `attention_tiles.wgsl`.
//
// A band is STACK fragments of queries, one above the other, and SLICES subgroups work on each. For the scores they
// share out the keys in KEY_PARTS and the head in HEAD_PARTS, whose products add up; for the sums, the columns. Between
// the two, a team has each query.
//
// Fragments cannot be scaled row by row in registers. So a row's peak is only raised, through workgroup memory, when
// a score passes it by more than SLACK, and until then the weights may exceed one.

const SLACK = 10.0;
const STEP_QUADS = STEP / 4u;
const KV_PITCH = HEAD_DIM / 4u + PADDING;
const QUERY_PITCH = HEAD_DIM / 4u / ROUNDS + PADDING;
const SCORE_PITCH = HEAD_PARTS * STEP_QUADS + 1u;
const SHARE_PITCH = STEP_QUADS + PADDING;

// The keys and then the values. Also what the queries pass through, their columns in ROUNDS.
var<workgroup> kv_tile: array<vec4<f16>, max(2u * STEP * KV_PITCH, QUERIES * QUERY_PITCH)>;
// The parts of a row lie side by side. Also what the sums pass through.
var<workgroup> score_tile: array<vec4<f32>, QUERIES * SCORE_PITCH>;
var<workgroup> share_tile: array<vec4<f16>, QUERIES * SHARE_PITCH>;
// The first is the end of the last step in which a peak was raised.
var<workgroup> raised: array<atomic<u32>, 4>;

var<private> query: array<array<Left, HEAD_FRAGMENTS / HEAD_PARTS>, STACK>;
var<private> sums: array<array<Sum, HEAD_FRAGMENTS / SLICES>, STACK>;
var<private> peak: f32;
// This thread's part of the weight.
var<private> weight: f32;

fn store(kind: u32, octets: Load) {
    @unroll for (var i = 0u; i < LOADS; i++) {
        let at = i * THREADS + thread;
        let quad = (kind * STEP + at / OCTETS) * KV_PITCH + at % OCTETS * 2u;
        let halves = halves_of(octets[i], kind);
        if at < STEP * OCTETS {
            kv_tile[quad] = bitcast<vec4<f16>>(halves.xy);
            kv_tile[quad + 1u] = bitcast<vec4<f16>>(halves.zw);
        }
    }
}

// Which quad of its team's row is this thread's `i`th.
fn own_quad(i: u32) -> u32 {
    return i * TEAM + thread % TEAM;
}

// The first row of this subgroup's `s`th fragment of queries.
fn fragment_row(s: u32) -> u32 {
    return (thread / LANES / SLICES * STACK + s) * SIDE;
}

fn own_slice() -> u32 {
    return thread / LANES % SLICES;
}

// The first quad of the `f`th fragment in this subgroup's part of a head, for queries and keys.
fn part_quad(f: u32) -> u32 {
    return (f * HEAD_PARTS + own_slice() / KEY_PARTS) * SIDE_QUADS;
}

fn load_queries() {
    let row = thread / TEAM;
    let own = query_at(row);
    peak = NO_KEYS;
    if thread == 0u {
        atomicStore(&raised[0], 0u);
    }
    var quads: array<vec4<f32>, HEAD_DIM / 4u / TEAM>;
    var squares = vec4(0.0);
    @unroll for (var i = 0u; i < HEAD_DIM / 4 / TEAM; i++) {
        let raw = queries_raw(own.token, own.head, own_quad(i) * 4u);
        squares += raw * raw;
        quads[i] = queries_turned(own.token, own.head, own_quad(i) * 4u);
    }
    var scale = SCALE * LOG2_E;
#if queries_NORMED
    scale *= queries_factor(team_sum(vec4(total(squares))).x);
#end
    @unroll for (var round = 0u; round < ROUNDS; round++) {
        @unroll for (var i = 0u; i < HEAD_DIM / 4 / TEAM / ROUNDS; i++) {
            let quad = quads[round * (HEAD_DIM / 4u / TEAM / ROUNDS) + i] * scale;
            kv_tile[row * QUERY_PITCH + own_quad(i)] = vec4<f16>(clamp(quad, vec4(-65504.0), vec4(65504.0)));
        }
        workgroupBarrier();
        @unroll for (var s = 0u; s < STACK; s++) {
            @unroll for (var f = 0u; f < HEAD_FRAGMENTS / HEAD_PARTS / ROUNDS; f++) {
                const INDEX = round * (HEAD_FRAGMENTS / HEAD_PARTS / ROUNDS) + f;
                query[s][INDEX] = coopLoadT<Left>(&kv_tile[fragment_row(s) * QUERY_PITCH + part_quad(f)], QUERY_PITCH);
            }
        }
        workgroupBarrier();
    }
}

fn score() {
    const OWN_KEYS = STEP / KEY_PARTS;
    let first = own_slice() % KEY_PARTS * OWN_KEYS * KV_PITCH;
    var scores = array<array<Sum, OWN_KEYS / SIDE>, STACK>();
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS / HEAD_PARTS; f++) {
        @unroll for (var k = 0u; k < STEP / KEY_PARTS / SIDE; k++) {
            let keys = coopLoad<Right>(&kv_tile[first + k * SIDE * KV_PITCH + part_quad(f)], KV_PITCH);
            @unroll for (var s = 0u; s < STACK; s++) {
                scores[s][k] = coopMultiplyAdd(query[s][f], keys, scores[s][k]);
            }
        }
    }
    @unroll for (var s = 0u; s < STACK; s++) {
        let place = fragment_row(s) * SCORE_PITCH + own_slice() * (OWN_KEYS / 4u);
        @unroll for (var k = 0u; k < STEP / KEY_PARTS / SIDE; k++) {
            coopStoreT(scores[s][k], &score_tile[place + k * SIDE_QUADS], SCORE_PITCH);
        }
    }
}

// Turns the scores `met.x..met.y` of this thread's row into shares, and the others into zeros. Returns the factor
// that the row's sums need. A thread has OWN_QUADS of them. Where there are too few, the last threads only repeat.
fn soften(met: vec2<u32>) -> f32 {
    let first = thread % TEAM * OWN_QUADS % STEP_QUADS;
    var scores: array<vec4<f32>, OWN_QUADS>;
    @unroll for (var i = 0u; i < OWN_QUADS; i++) {
        let at = thread / TEAM * SCORE_PITCH + first + i;
        scores[i] = score_tile[at];
        @unroll for (var part = 0u; part < HEAD_PARTS; part++) {
            if part > 0u {
                scores[i] += score_tile[at + part * STEP_QUADS];
            }
        }
    }
    if met.x > 0u || met.y < STEP {
        @unroll for (var i = 0u; i < OWN_QUADS; i++) {
            // Far enough below any peak, NO_KEYS included, to give a share of zero.
            let slots = (first + i) * 4u + vec4(0u, 1u, 2u, 3u);
            scores[i] = select(vec4(2.0 * NO_KEYS), scores[i], (slots >= vec4(met.x)) & (slots < vec4(met.y)));
        }
    }
    var highest = vec4(NO_KEYS);
    @unroll for (var i = 0u; i < OWN_QUADS; i++) {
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
    if thread % TEAM < STEP_QUADS {
        @unroll for (var i = 0u; i < OWN_QUADS; i++) {
            let shares = exp2(scores[i] - peak);
            share_tile[thread / TEAM * SHARE_PITCH + first + i] = vec4<f16>(shares);
            added += shares;
        }
    }
    weight = weight * kept + total(added);
    return kept;
}

// Where the sums pass through: a fragment of each slice side by side, as they lie in the head.
fn spill_place(s: u32) -> u32 {
    return fragment_row(s) * SCORE_PITCH + own_slice() * SIDE_QUADS;
}

fn rescale(kept: f32) {
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS / SLICES; f++) {
        @unroll for (var s = 0u; s < STACK; s++) {
            coopStoreT(sums[s][f], &score_tile[spill_place(s)], SCORE_PITCH);
        }
        workgroupBarrier();
        @unroll for (var i = 0u; i < SLICES * SIDE / 4 / TEAM; i++) {
            score_tile[thread / TEAM * SCORE_PITCH + own_quad(i)] *= kept;
        }
        workgroupBarrier();
        @unroll for (var s = 0u; s < STACK; s++) {
            sums[s][f] = coopLoadT<Sum>(&score_tile[spill_place(s)], SCORE_PITCH);
        }
        workgroupBarrier();
    }
}

fn gather() {
    let first = STEP * KV_PITCH + own_slice() * SIDE_QUADS;
    @unroll for (var k = 0u; k < STEP / SIDE; k++) {
        var shares: array<Left, STACK>;
        @unroll for (var s = 0u; s < STACK; s++) {
            shares[s] = coopLoadT<Left>(&share_tile[fragment_row(s) * SHARE_PITCH + k * SIDE_QUADS], SHARE_PITCH);
        }
        @unroll for (var f = 0u; f < HEAD_FRAGMENTS / SLICES; f++) {
            let values = coopLoadT<Right>(&kv_tile[first + k * SIDE * KV_PITCH + f * SLICES * SIDE_QUADS], KV_PITCH);
            @unroll for (var s = 0u; s < STACK; s++) {
                sums[s][f] = coopMultiplyAdd(shares[s], values, sums[s][f]);
            }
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
                atomicStore(&raised[0], start);
            }
            workgroupBarrier();
            if start >= span.y || atomicLoad(&raised[0]) == start {
                break;
            }
            gather();
        }
        // A mark that an earlier pass left costs only a rescaling by one.
        if atomicLoad(&raised[0]) == start {
            rescale(kept);
        }
        gather();
    }
}

fn finish_queries() {
    let own = query_at(thread / TEAM);
    let whole_weight = team_sum(vec4(weight)).x;
    @unroll for (var f = 0u; f < HEAD_FRAGMENTS / SLICES; f++) {
        @unroll for (var s = 0u; s < STACK; s++) {
            coopStoreT(sums[s][f], &score_tile[spill_place(s)], SCORE_PITCH);
        }
        workgroupBarrier();
        @unroll for (var i = 0u; i < SLICES * SIDE / 4 / TEAM; i++) {
            let sum = score_tile[thread / TEAM * SCORE_PITCH + own_quad(i)];
            finish_query(own, f * SLICES * SIDE + own_quad(i) * 4u, sum, peak, whole_weight);
        }
        workgroupBarrier();
    }
}

// Flash attention with neither matrix units nor subgroups, over the tiles of `attention_tiles.wgsl`.
//
// The threads form bands of ACROSS. A band has four queries, and every vector here has an element for each. In a step,
// a thread scores OWN_KEYS positions, and then adds all the step's values to its OWN_OCTETS of the head.

const BANDS = THREADS / ACROSS;
// Odd pitches spread the bands, and the positions, over the banks.
const QUERY_PITCH = OCTETS * 4u + 1u;
const KV_PITCH = OCTETS | 1u;
const SHARE_PITCH = STEP + 1u;

// For each band and each pair of columns, its queries' halves.
var<workgroup> query_tile: array<vec4<u32>, BANDS * QUERY_PITCH>;
// The step's keys as halves, and then its values.
var<workgroup> kv_tile: array<vec4<u32>, STEP * KV_PITCH>;
var<workgroup> share_tile: array<vec4<f32>, BANDS * SHARE_PITCH>;
// What the threads of a band tell each other.
var<workgroup> notes: array<vec4<f32>, THREADS>;

var<private> sums: array<array<vec4<f32>, 8>, OWN_OCTETS>;
var<private> peak: vec4<f32>;
// This thread's part of the weight.
var<private> weight: vec4<f32>;

alias Scores = array<vec4<f32>, OWN_KEYS>;

fn band() -> u32 {
    return thread / ACROSS;
}

// This thread's `i`th key of a step, or octet of a head.
fn own(i: u32) -> u32 {
    return i * ACROSS + thread % ACROSS;
}

// What `queries_turned` must be multiplied by.
fn query_scale(query: Query) -> f32 {
#if queries_NORMED
    var squares = vec4(0.0);
    for (var col = 0u; col < HEAD_DIM; col += 4u) {
        let quad = queries_raw(query.token, query.head, col);
        squares += quad * quad;
    }
    return queries_factor(total(squares)) * (SCALE * LOG2_E);
#else
    return SCALE * LOG2_E;
#end
}

fn load_queries() {
    peak = vec4(NO_KEYS);
    for (var row = 0u; row < 4u; row++) {
        let query = query_at(band() * 4u + row);
        let scale = query_scale(query);
        for (var octet = own(0u); octet < OCTETS; octet += ACROSS) {
            let low = queries_turned(query.token, query.head, octet * 8u);
            let halves = narrow(Octet(low * scale, queries_turned(query.token, query.head, octet * 8u + 4u) * scale));
            @unroll for (var word = 0u; word < 4; word++) {
                query_tile[band() * QUERY_PITCH + octet * 4u + word][row] = halves[word];
            }
        }
    }
}

fn store(kind: u32, octets: Load) {
    @unroll for (var i = 0u; i < LOADS; i++) {
        let at = i * THREADS + thread;
        if at < STEP * OCTETS {
            kv_tile[at / OCTETS * KV_PITCH + at % OCTETS] = halves_of(octets[i], kind);
        }
    }
}

fn score() -> Scores {
    var scores = Scores();
    for (var octet = 0u; octet < OCTETS; octet++) {
        var keys: array<vec4<u32>, OWN_KEYS>;
        @unroll for (var k = 0u; k < OWN_KEYS; k++) {
            keys[k] = kv_tile[own(k) * KV_PITCH + octet];
        }
        @unroll for (var word = 0u; word < 4; word++) {
            let pairs = widen(query_tile[band() * QUERY_PITCH + octet * 4u + word]);
            @unroll for (var k = 0u; k < OWN_KEYS; k++) {
                let key = unpack2x16float(keys[k][word]);
                scores[k] += vec4(pairs[0].xz, pairs[1].xz) * key.x;
                scores[k] += vec4(pairs[0].yw, pairs[1].yw) * key.y;
            }
        }
    }
    return scores;
}

// Takes the step's peak from the band's notes, and stores this thread's shares.
fn soften(scores: Scores) {
    var top = peak;
    @unroll for (var i = 0u; i < ACROSS; i++) {
        top = max(top, notes[band() * ACROSS + i]);
    }
    let kept = exp2(peak - top);
    peak = top;
    weight *= kept;
    @unroll for (var k = 0u; k < OWN_KEYS; k++) {
        let shares = exp2(scores[k] - peak);
        share_tile[band() * SHARE_PITCH + own(k)] = shares;
        weight += shares;
    }
    @unroll for (var i = 0u; i < OWN_OCTETS * 8; i++) {
        sums[i / 8u][i % 8u] *= kept;
    }
}

fn gather() {
    for (var first = 0u; first < STEP; first += 2u) {
        @unroll for (var k = 0u; k < 2; k++) {
            let shares = share_tile[band() * SHARE_PITCH + first + k];
            @unroll for (var i = 0u; i < OWN_OCTETS; i++) {
                let value = widen(kv_tile[(first + k) * KV_PITCH + min(own(i), OCTETS - 1u)]);
                @unroll for (var col = 0u; col < 8; col++) {
                    sums[i][col] += shares * value[col / 4u][col % 4u];
                }
            }
        }
    }
}

fn attend(sequence: u32, span: vec2<u32>) {
    var starts: vec4<u32>;
    var ends: vec4<u32>;
    @unroll for (var row = 0u; row < 4; row++) {
        let own_span = row_span(band() * 4u + row, sequence);
        starts[row] = own_span.x;
        ends[row] = own_span.y;
    }
    let first = span.x / STEP * STEP;
    var page = page_of(sequence, first);
    var octets = load(page, KEY, first, span);
    for (var start = first; start < span.y; start += STEP) {
        let next_page = page_of(sequence, start + STEP);
        store(KEY, octets);
        octets = load(page, VALUE, start, span);
        workgroupBarrier();
        var scores = score();
        var top = vec4(NO_KEYS);
        @unroll for (var k = 0u; k < OWN_KEYS; k++) {
            let position = vec4(select(start + own(k), NO_PAGE, page == NO_PAGE));
            // Far enough below any peak, NO_KEYS included, to give a share of zero.
            scores[k] = select(vec4(2.0 * NO_KEYS), scores[k], (position >= starts) & (position < ends));
            top = max(top, scores[k]);
        }
        notes[thread] = top;
        workgroupBarrier();
        store(VALUE, octets);
        page = next_page;
        octets = load(page, KEY, start + STEP, span);
        soften(scores);
        workgroupBarrier();
        gather();
        workgroupBarrier();
    }
}

// Indexing a variable at run time would take it out of the registers.
fn pick(rows: vec4<f32>, row: u32) -> f32 {
    let pair = select(rows.xy, rows.zw, row >= 2u);
    return select(pair.x, pair.y, row % 2u == 1u);
}

fn finish_queries() {
    notes[thread] = weight;
    workgroupBarrier();
    var whole_weight = vec4(0.0);
    @unroll for (var i = 0u; i < ACROSS; i++) {
        whole_weight += notes[band() * ACROSS + i];
    }
    for (var row = 0u; row < 4u; row++) {
        let query = query_at(band() * 4u + row);
        @unroll for (var quad = 0u; quad < OWN_OCTETS * 2; quad++) {
            const I = quad / 2u;
            const C = quad % 2u * 4u;
            var sum: vec4<f32>;
            @unroll for (var col = 0u; col < 4; col++) {
                sum[col] = pick(sums[I][C + col], row);
            }
            if own(I) < OCTETS {
                finish_query(query, own(I) * 8u + C, sum, pick(peak, row), pick(whole_weight, row));
            }
        }
    }
}

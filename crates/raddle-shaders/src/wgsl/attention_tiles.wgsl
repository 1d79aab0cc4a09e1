// What the kernels for many tokens share. A workgroup has a tile of QUERIES consecutive (token, head) pairs of one KV
// head, and takes their keys STEP positions at a time through workgroup memory.
//
// The tokens of a tile may belong to several sequences. Each gets a pass in which the other rows are masked. TURNS
// workgroups share the sequences out by their remainders, and SPLITS share out the positions of each pass. A token
// before position UNSPLIT meets keys only in the first split, which stores its finished result.
//
// A kernel supplies `load_queries()`, `attend(sequence, span)` and `finish_queries()`.

// Each token's span, its sequence, and whether its result is merged.
var<workgroup> tokens: array<vec4<u32>, TILE_TOKENS>;
// For the first token of each sequence, this workgroup's part of the span of all its tokens. Empty for the others.
var<workgroup> passes: array<vec2<u32>, TILE_TOKENS + TILE_TOKENS % 2u>;

var<private> kv_head: u32;
var<private> first_query: u32;
var<private> split: u32;
var<private> turn: u32;

struct Query {
    token: u32,
    head: u32,
    span: vec2<u32>,
    sequence: u32,
    is_merged: bool,
    // Whether it is live, and this workgroup's to store.
    is_own: bool,
}

// Rows past the last live one repeat it.
fn query_at(row: u32) -> Query {
    let index = min(first_query + row, queries_rows() * GROUP_HEADS - 1u);
    let token = index / GROUP_HEADS;
    let place = tokens[token - first_query / GROUP_HEADS];
    let is_merged = SPLITS > 1u && place.w == 1u;
    let is_own = index == first_query + row && place.z % TURNS == turn && (is_merged || split == 0u);
    return Query(token, kv_head * GROUP_HEADS + index % GROUP_HEADS, place.xy, place.z, is_merged, is_own);
}

// The positions that a row takes in the pass of a sequence.
fn row_span(row: u32, sequence: u32) -> vec2<u32> {
    let query = query_at(row);
    return select(vec2(0u), query.span, query.sequence == sequence);
}

fn finish_query(query: Query, col: u32, sum: vec4<f32>, peak: f32, weight: f32) {
    if query.is_own && !query.is_merged {
        finish_out(query.token, query.head, col, sum, peak, weight);
    }
#if MERGES
    if query.is_own && query.is_merged {
        finish_splits(query.token * SPLITS + split, query.head, col, sum, peak, weight);
    }
#end
}

alias Load = array<Stored, LOADS>;

// This thread's part of a step's keys or values: octet `i * THREADS + thread` of them all. Slots outside the span may
// hold NaN, so the nearest inside stands in.
fn load(page: u32, kind: u32, start: u32, span: vec2<u32>) -> Load {
    var octets = Load();
    if page != NO_PAGE && start < span.y {
        @unroll for (var i = 0u; i < LOADS; i++) {
            let at = min(i * THREADS + thread, STEP * OCTETS - 1u);
#if WINDOW
            let position = clamp(start + at / OCTETS, span.x, span.y - 1u);
#else
            let position = min(start + at / OCTETS, span.y - 1u);
#end
            octets[i] = pool_octet(page, kv_head, kind, position, at % OCTETS);
        }
    }
    return octets;
}

fn split_of(span: vec2<u32>) -> vec2<u32> {
#if SPLITS == 1
    return span;
#else
    let start = span.x / STEP * STEP;
    let length = max(((span.y - start) / STEP / SPLITS + 1u) * STEP, UNSPLIT);
    return vec2(max(span.x, start + split * length), min(span.y, start + (split + 1u) * length));
#end
}

fn find_passes(count: u32) {
    for (var own = thread; own < count; own += THREADS) {
        let token = first_query / GROUP_HEADS + own;
        let position = positions_data[token];
        // The sequences that do not exist are all alike.
        tokens[own] = vec4(span_of(position), min(sequences_data[token], pages_ROWS), u32(position >= UNSPLIT));
    }
    workgroupBarrier();
    for (var own = thread; own < count; own += THREADS) {
        var span = tokens[own].xy;
        var leads = tokens[own].z % TURNS == turn;
        for (var other = 0u; other < count; other++) {
            if tokens[other].z == tokens[own].z {
                span = vec2(min(span.x, tokens[other].x), max(span.y, tokens[other].y));
                leads = leads && other >= own;
            }
        }
        passes[own] = select(vec2(0u), split_of(span), leads);
    }
    workgroupBarrier();
}

fn run(group: u32) {
    kv_head = group % KV_HEADS;
    // Later tokens have more to do, so they start first.
    first_query = (TILES - 1u - group / KV_HEADS % TILES) * QUERIES;
    split = group / (KV_HEADS * TILES) % SPLITS;
    turn = group / (KV_HEADS * TILES * SPLITS);
    let live = queries_rows() * GROUP_HEADS;
    if first_query >= live {
        return;
    }
    let count = (min(first_query + QUERIES, live) - 1u) / GROUP_HEADS + 1u - first_query / GROUP_HEADS;
    find_passes(count);

    var has_begun = false;
    for (var leader = 0u; leader < count; leader++) {
        let span = passes[leader];
        if span.x < span.y {
            if !has_begun {
                load_queries();
            }
            has_begun = true;
            attend(tokens[leader].z, span);
        }
    }
    if has_begun {
        finish_queries();
    } else if thread < QUERIES {
        // Of a split with no keys, the merge needs only the log-sum-exp.
        let query = query_at(thread);
        for (var col = 0u; query.is_own && col < select(HEAD_DIM, 1u, query.is_merged); col += 4u) {
            finish_query(query, col, vec4(0.0), NO_KEYS, 0.0);
        }
    }
}

// Attention of one token to a workgroup, on cooperative matrices, for a batch of the query heads that share a KV head.
//
// In each step a subgroup takes a block of SIDE positions into a softmax of its own, and the subgroups merge at the
// end. With SPLITS above 1, that many workgroups take the steps in turn, and each stores a partial result.
//
// The heads fill only BATCH_ROWS rows of a fragment. So the sums fold a head's columns into PARTS, one above the other,
// and take that much fewer registers: the shares lie among rows of zeros, and are loaded at another height for each
// part. As in `attention_fragments.wgsl`, a peak is only raised when a score passes it by more than SLACK.
//
// If it STORES, the step's own tokens are left out of their blocks. The last split makes their keys and values itself,
// and takes them as a step of their own, so no workgroup waits for the one that stores them.

const SLACK = 10.0;
const NONE = 0xffffffffu;
const STEP = SUBGROUPS * SIDE;
const STRIDE = SPLITS * STEP;
const QUADS = HEAD_DIM / 4u;
const PART_QUADS = QUADS / PARTS;
const KV_PITCH = QUADS + PADDING;
const SCORE_PITCH = PART_QUADS + 1u;
const SHARE_PITCH = SIDE_QUADS + PADDING;

// The rows past BATCH_ROWS are never written, and their scores never read.
var<workgroup> query_tile: array<vec4<f16>, SIDE * KV_PITCH>;
// A block's keys, and then its values.
var<workgroup> kv_tiles: array<vec4<f16>, STEP * KV_PITCH>;
// Also what the sums pass through.
var<workgroup> score_tiles: array<vec4<f32>, STEP * SCORE_PITCH>;
var<workgroup> share_tiles: array<vec4<f16>, (STEP + SIDE) * SHARE_PITCH>;
// The peak and the weight, in `xy`.
var<workgroup> softmaxes: array<vec4<f32>, SUBGROUPS * BATCH_ROWS>;
// The first is the start of the step after the last one in which a peak was raised.
var<workgroup> raised: array<atomic<u32>, 4>;

var<private> kv_head: u32;
var<private> sums: array<Sum, PART_FRAGMENTS>;
// Those of this lane's row, and its part of the weight.
var<private> peak: f32;
var<private> weight: f32;
// The position of the step's token that has this lane's number, if it is among those that the workgroup attends to.
var<private> written: u32;

// The first of this subgroup's rows in a tile, and of its positions in a step.
fn own_rows() -> u32 {
    return thread / LANES * SIDE;
}

// In the softmax a lane has a quad of one row. The lanes that are left over only repeat.
fn softmax_row() -> u32 {
    return thread / SIDE_QUADS % BATCH_ROWS;
}

fn counts() -> bool {
    return thread % LANES < BATCH_ROWS * SIDE_QUADS;
}

// The slot of the block in a lane's `i`th load. A team spans a head, an octet to each lane.
fn slot_of(i: u32) -> u32 {
    return (i * LANES + thread % LANES) / TEAM;
}

struct Block {
    page: u32,
    start: u32,
    // A bit for each slot to attend to.
    met: u32,
}

fn block_at(page: u32, start: u32, span: vec2<u32>) -> Block {
    let ends = vec2(1u) << min(span - min(span, vec2(start)), vec2(SIDE));
    var met = select(ends.y - ends.x, 0u, page == NO_PAGE);
#if STORES
    let own = u32(written - start < SIDE) << (written % SIDE);
#if queries_ROWS == 1
    met &= ~own;
#else
    met &= ~subgroupOr(own);
#end
#end
    return Block(page, start, met);
}

alias Load = array<Stored, LOADS>;

// The other slots may hold NaN, which a share of zero would not cancel.
fn load(block: Block, kind: u32) -> Load {
    var octets = Load();
    @unroll for (var i = 0u; i < LOADS; i++) {
        if (block.met >> slot_of(i)) % 2u == 1u {
            octets[i] = pool_octet(block.page, kv_head, kind, block.start % PAGE_TOKENS + slot_of(i), thread % TEAM);
        }
    }
    return octets;
}

#if STORES
alias LoadPointer = ptr<function, Load>;

// The page in which the step stores token `other`, if a token of `sequence` finds it there within its `span`.
fn page_met(other: u32, sequence: u32, span: vec2<u32>) -> u32 {
    let row = min(other, queries_ROWS - 1u);
    let position = positions_data[row];
    let page = page_of(sequences_data[row], position);
    let is_met = other < queries_rows() && position >= span.x && position < span.y;
    return select(NO_PAGE, page, is_met && page == page_of(sequence, position));
}

// Makes the block of the step's own tokens, one to each team in each round, and stores the one that is `kept`. Gives
// the slots that are met.
fn encode_block(sequence: u32, span: vec2<u32>, kept: u32, keys: LoadPointer, values: LoadPointer) -> u32 {
    var met = 0u;
    @unroll for (var round = 0u; round < TOKEN_ROUNDS; round++) {
        let token = (round * THREADS + thread) / TEAM;
        let page = page_met(token, sequence, span);
        let entry = encode(min(token, queries_rows() - 1u), kv_head);
        if page != NO_PAGE {
            (*keys)[round] = entry[KEY];
            (*values)[round] = entry[VALUE];
            met |= 1u << slot_of(round);
        }
        if token == kept {
            store_entry(page, kv_head, positions_data[token], entry);
        }
    }
    return subgroupOr(met);
}
#end

fn stage(octets: Load, kind: u32) {
    @unroll for (var i = 0u; i < LOADS; i++) {
        let at = (own_rows() + slot_of(i)) * KV_PITCH + thread % TEAM * 2u;
        let halves = halves_of(octets[i], kind);
        if thread % TEAM < OCTETS {
            kv_tiles[at] = bitcast<vec4<f16>>(halves.xy);
            kv_tiles[at + 1u] = bitcast<vec4<f16>>(halves.zw);
        }
    }
}

fn stage_queries(token: u32, first_head: u32, heads: u32) {
    @unroll for (var round = 0u; round < QUERY_ROUNDS; round++) {
        let row = (round * THREADS + thread) / TEAM;
        let octet = queries_octet(token, first_head + min(row, heads - 1u));
        if row < BATCH_ROWS && thread % TEAM < OCTETS {
            @unroll for (var i = 0u; i < 2; i++) {
                let quad = clamp(octet[i] * (SCALE * LOG2_E), vec4(-65504.0), vec4(65504.0));
                query_tile[row * KV_PITCH + thread % TEAM * 2u + i] = vec4<f16>(quad);
            }
        }
    }
}

fn score() {
    var scores = Sum();
    @unroll for (var f = 0u; f < PARTS * PART_FRAGMENTS; f++) {
        let queries = coopLoadT<Left>(&query_tile[f * SIDE_QUADS], KV_PITCH);
        let keys = coopLoad<Right>(&kv_tiles[own_rows() * KV_PITCH + f * SIDE_QUADS], KV_PITCH);
        scores = coopMultiplyAdd(queries, keys, scores);
    }
    coopStoreT(scores, &score_tiles[own_rows() * SCORE_PITCH], SCORE_PITCH);
}

// Turns the scores of the slots that are `met` into shares. Returns the factor that the row's sums need.
fn soften(met: u32) -> f32 {
    let quad = thread % SIDE_QUADS;
    let row = own_rows() + softmax_row();
    let is_met = (vec4(met >> (4u * quad)) & vec4(1u, 2u, 4u, 8u)) != vec4(0u);
    // Far enough below any peak, NO_KEYS included, to give a share of zero.
    let scores = select(vec4(2.0 * NO_KEYS), score_tiles[row * SCORE_PITCH + quad], is_met);
    var top = largest(scores);
    @unroll for (var i = 0u; i < SIDE / 8; i++) {
        top = max(top, subgroupShuffleXor(top, 1u << i));
    }
    var kept = 1.0;
    if top > peak + SLACK {
        // The sums of a row that has met no key are zero as they are.
        kept = select(exp2(peak - top), 1.0, peak == NO_KEYS);
        peak = top;
    }
    let shares = exp2(scores - peak);
    if counts() {
        share_tiles[(SIDE + row) * SHARE_PITCH + quad] = vec4<f16>(shares);
    }
    weight = weight * kept + total(shares);
    return kept;
}

fn spill() {
    @unroll for (var f = 0u; f < PART_FRAGMENTS; f++) {
        coopStoreT(sums[f], &score_tiles[own_rows() * SCORE_PITCH + f * SIDE_QUADS], SCORE_PITCH);
    }
}

fn rescale(kept: f32) {
    spill();
    workgroupBarrier();
    if counts() {
        @unroll for (var f = 0u; f < PARTS * PART_FRAGMENTS; f++) {
            let row = own_rows() + f / PART_FRAGMENTS * BATCH_ROWS + softmax_row();
            score_tiles[row * SCORE_PITCH + f % PART_FRAGMENTS * SIDE_QUADS + thread % SIDE_QUADS] *= kept;
        }
    }
    workgroupBarrier();
    @unroll for (var f = 0u; f < PART_FRAGMENTS; f++) {
        sums[f] = coopLoadT<Sum>(&score_tiles[own_rows() * SCORE_PITCH + f * SIDE_QUADS], SCORE_PITCH);
    }
}

fn gather() {
    @unroll for (var part = 0u; part < PARTS; part++) {
        let shares = coopLoadT<Left>(&share_tiles[(SIDE + own_rows() - part * BATCH_ROWS) * SHARE_PITCH], SHARE_PITCH);
        @unroll for (var f = 0u; f < PART_FRAGMENTS; f++) {
            let at = own_rows() * KV_PITCH + part * PART_QUADS + f * SIDE_QUADS;
            sums[f] = coopMultiplyAdd(shares, coopLoadT<Right>(&kv_tiles[at], KV_PITCH), sums[f]);
        }
    }
}

fn merge_subgroups(row: u32, first_head: u32, heads: u32) {
    spill();
    @unroll for (var i = 0u; i < SIDE / 8; i++) {
        weight += subgroupShuffleXor(weight, 1u << i);
    }
    if counts() && thread % SIDE_QUADS == 0u {
        softmaxes[thread / LANES * BATCH_ROWS + softmax_row()] = vec4(peak, weight, 0.0, 0.0);
    }
    workgroupBarrier();
    for (var output = thread; output < heads * QUADS; output += THREADS) {
        let h = output / QUADS;
        let quad = output % QUADS;
        let at = (quad / PART_QUADS * BATCH_ROWS + h) * SCORE_PITCH + quad % PART_QUADS;
        var top = NO_KEYS;
        @unroll for (var s = 0u; s < SUBGROUPS; s++) {
            top = max(top, softmaxes[s * BATCH_ROWS + h].x);
        }
        var sum = vec4(0.0);
        var whole_weight = 0.0;
        @unroll for (var s = 0u; s < SUBGROUPS; s++) {
            let softmax = softmaxes[s * BATCH_ROWS + h];
            let factor = exp2(softmax.x - top);
            sum += factor * score_tiles[s * SIDE * SCORE_PITCH + at];
            whole_weight += factor * softmax.y;
        }
#if SPLITS == 1
        finish_out(row, first_head + h, 4u * quad, sum, top, whole_weight);
#else
        finish_splits(row, first_head + h, 4u * quad, sum, top, whole_weight);
#end
    }
}

fn run(group: u32) {
    // Neighbouring workgroups read the same pages.
    let batch = group % BATCHES;
    kv_head = group / BATCHES % KV_HEADS;
    let token = group / (BATCHES * KV_HEADS) % queries_ROWS;
    let split = group / (BATCHES * KV_HEADS * queries_ROWS);
    if token >= queries_rows() {
        return;
    }
    let first_head = kv_head * GROUP_HEADS + batch * BATCH_HEADS;
    let heads = min(GROUP_HEADS - batch * BATCH_HEADS, BATCH_HEADS);
    let sequence = sequences_data[token];
    let span = span_of(positions_data[token]);
    // Where this workgroup's next step in the pool starts.
    var start = span.x / SIDE * SIDE + split * STEP;
    var page = page_of(sequence, start + own_rows());
    let encodes = STORES == 1u && split == SPLITS - 1u;
#if STORES
    let other = thread % LANES % queries_ROWS;
    written = select(NONE, positions_data[other], page_met(other, sequence, span) != NO_PAGE);
#end
    stage_queries(token, first_head, heads);
#if MERGES
    if start >= span.y && !encodes {
        // Of a split with no keys, the merge needs only the log-sum-exp.
        if thread < heads {
            finish_splits(token * SPLITS + split, first_head + thread, 0u, vec4(0.0), NO_KEYS, 0.0);
        }
        return;
    }
#end

    var keys = Load();
    var values = Load();
    var met: u32;
    if encodes {
#if STORES
        met = encode_block(sequence, span, select(NONE, token, batch == 0u), &keys, &values);
#end
    } else {
        let block = block_at(page, start + own_rows(), span);
        keys = load(block, KEY);
        values = load(block, VALUE);
        met = block.met;
        start += STRIDE;
        page = page_of(sequence, start + own_rows());
    }
    peak = NO_KEYS;
    for (var at = thread; at < (STEP + SIDE) * SHARE_PITCH; at += THREADS) {
        share_tiles[at] = vec4<f16>();
    }
    if thread == 0u {
        atomicStore(&raised[0], NONE);
    }
    loop {
        let next = block_at(page, start + own_rows(), span);
        page = page_of(sequence, next.start + STRIDE);
        stage(keys, KEY);
        keys = load(next, KEY);
        workgroupBarrier();
        score();
        workgroupBarrier();
        stage(values, VALUE);
        values = load(next, VALUE);
        let kept = soften(met);
        if kept != 1.0 {
            atomicStore(&raised[0], start);
        }
        workgroupBarrier();
        if atomicLoad(&raised[0]) == start {
            rescale(kept);
        }
        gather();
        workgroupBarrier();
        if start >= span.y {
            break;
        }
        met = next.met;
        start += STRIDE;
    }
    merge_subgroups(token * SPLITS + split, first_head, heads);
}

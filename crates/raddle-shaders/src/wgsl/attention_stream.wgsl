// Attention of one token to a workgroup, for a batch of the query heads that share a KV head. Keys and values go
// from memory straight to registers, and are read once for the whole batch.
//
// A team spans a head, an octet to each thread. In each step it takes four positions into a softmax of its own, and
// the teams merge at the end. With SPLITS above 1, that many workgroups take the steps in turn, and each stores a
// partial result.
//
// If it STORES, there is one token. Its own key and value stay in registers, so no workgroup waits for the one that
// stores them.

const TEAMS = THREADS / TEAM;
const STEP = TEAMS * 4u;
const QUADS = (HEAD_DIM + 3u) / 4u;

var<workgroup> team_sums: array<vec4<f32>, BATCH_HEADS * THREADS * 2u>;
// The peak and the weight.
var<workgroup> team_softmax: array<vec2<f32>, BATCH_HEADS * TEAMS>;

fn merge_teams(row: u32, first_head: u32, heads: u32) {
    for (var output = thread; output < heads * QUADS; output += THREADS) {
        let h = output / QUADS;
        var peak = NO_KEYS;
        for (var team = 0u; team < TEAMS; team++) {
            peak = max(peak, team_softmax[h * TEAMS + team].x);
        }
        var sum = vec4(0.0);
        var weight = 0.0;
        for (var team = 0u; team < TEAMS; team++) {
            let softmax = team_softmax[h * TEAMS + team];
            let factor = exp2(softmax.x - peak);
            sum += factor * team_sums[(h * TEAMS + team) * TEAM * 2u + output % QUADS];
            weight += factor * softmax.y;
        }
#if SPLITS == 1
        finish_out(row, first_head + h, output % QUADS * 4u, sum, peak, weight);
#else
        finish_splits(row, first_head + h, output % QUADS * 4u, sum, peak, weight);
#end
    }
}

fn run(group: u32) {
    // Neighbouring workgroups read the same keys where they can, and so find them in the cache.
    let batch = group % BATCHES;
    let row = group / BATCHES % (queries_ROWS * SPLITS);
    let kv_head = group / (BATCHES * queries_ROWS * SPLITS);
    let token = row / SPLITS;
    if token >= queries_rows() {
        return;
    }
    let first_head = kv_head * GROUP_HEADS + batch * BATCH_HEADS;
    let heads = min(GROUP_HEADS - batch * BATCH_HEADS, BATCH_HEADS);
    let sequence = sequences_data[token];
    let position = positions_data[token];
    var span = span_of(position);
    let octet = thread % TEAM;
    let own = thread / TEAM * 4u;
    let first = span.x / 4u * 4u + row % SPLITS * STEP;
    var page = page_of(sequence, first + own);

    var query: array<Octet, BATCH_HEADS>;
    var sums: array<Octet, BATCH_HEADS>;
    var peaks: array<f32, BATCH_HEADS>;
    var weights: array<f32, BATCH_HEADS>;
    @unroll for (var h = 0u; h < BATCH_HEADS; h++) {
        let unscaled = queries_octet(token, first_head + min(h, heads - 1u));
        query[h] = Octet(unscaled[0] * (SCALE * LOG2_E), unscaled[1] * (SCALE * LOG2_E));
        peaks[h] = NO_KEYS;
    }

#if STORES
    span.y = min(span.y, position);
    // The last split has the least else to do.
    if row % SPLITS == SPLITS - 1u {
        let own_page = select(NO_PAGE, page_of(sequence, position), thread < TEAM);
        let entry = encode(token, kv_head);
        let key = decode(entry[KEY], KEY);
        @unroll for (var h = 0u; h < BATCH_HEADS; h++) {
            let score = team_sum(vec4(dot(query[h][0], key[0]) + dot(query[h][1], key[1]))).x;
            if own_page != NO_PAGE {
                peaks[h] = score;
                weights[h] = 1.0;
                sums[h] = decode(entry[VALUE], VALUE);
            }
        }
        if batch == 0u {
            store_entry(own_page, kv_head, position, entry);
        }
    }
#end

    for (var start = first; start < span.y; start += SPLITS * STEP) {
        let positions = start + own + vec4(0u, 1u, 2u, 3u);
        let met = (positions >= vec4(span.x)) & (positions < vec4(select(span.y, 0u, page == NO_PAGE)));
        var keys = array<Stored, 4>();
        var values = array<Stored, 4>();
        if any(met) {
            // Slots outside the span may hold NaN, which a weight of zero would not cancel.
            let inside = clamp(positions, vec4(span.x), vec4(span.y - 1u));
            @unroll for (var i = 0u; i < 4; i++) {
                keys[i] = pool_octet(page, kv_head, KEY, inside[i], octet);
            }
            @unroll for (var i = 0u; i < 4; i++) {
                values[i] = pool_octet(page, kv_head, VALUE, inside[i], octet);
            }
        }
        page = page_of(sequence, positions.x + SPLITS * STEP);

        var scores: array<vec4<f32>, BATCH_HEADS>;
        @unroll for (var i = 0u; i < 4; i++) {
            let key = decode(keys[i], KEY);
            @unroll for (var h = 0u; h < BATCH_HEADS; h++) {
                scores[h][i] = dot(query[h][0], key[0]) + dot(query[h][1], key[1]);
            }
        }
        var shares: array<vec4<f32>, BATCH_HEADS>;
        @unroll for (var h = 0u; h < BATCH_HEADS; h++) {
            let score = select(vec4(NO_KEYS), team_sum(scores[h]), met);
            let peak = max(peaks[h], largest(score));
            let kept = exp2(peaks[h] - peak);
            shares[h] = select(vec4(0.0), exp2(score - peak), met);
            peaks[h] = peak;
            weights[h] = weights[h] * kept + total(shares[h]);
            sums[h] = Octet(sums[h][0] * kept, sums[h][1] * kept);
        }
        @unroll for (var i = 0u; i < 4; i++) {
            let value = decode(values[i], VALUE);
            @unroll for (var h = 0u; h < BATCH_HEADS; h++) {
                sums[h][0] += shares[h][i] * value[0];
                sums[h][1] += shares[h][i] * value[1];
            }
        }
    }

    @unroll for (var h = 0u; h < BATCH_HEADS; h++) {
        team_sums[(h * THREADS + thread) * 2u] = sums[h][0];
        team_sums[(h * THREADS + thread) * 2u + 1u] = sums[h][1];
        if octet == 0u {
            team_softmax[h * TEAMS + thread / TEAM] = vec2(peaks[h], weights[h]);
        }
    }
    workgroupBarrier();
    merge_teams(row, first_head, heads);
}

// A matmul by dot products, from one token up. Weights go from memory straight to registers, and activations through
// workgroup memory, a panel at a time.
//
// A thread has THREAD_ROWS rows and TOKENS tokens. ROW_LANES neighbouring threads have neighbouring rows, so that
// their loads are contiguous and they read the same activations. The SLICES such sets share out the units of those
// rows, a run each in every step, and add up their sums at the end.

const SLICES = THREADS / ROW_LANES;
const PANEL_UNITS = PANEL_STEPS * SLICES * RUN;

// The staged units of each token. At the end, the slices' sums.
var<workgroup> panel: array<vec4<u32>, PANEL_VECTORS>;
var<workgroup> token_squares: array<f32, TOKENS * SQUARE_LANES>;

// Element `token * THREAD_ROWS + row`, so that the two sides of a gate are in one vector.
var<private> sums: array<vec4<f32>, SUM_VECTORS>;

fn fill_panel(first_token: u32, tokens: u32, first_unit: u32) {
#if PREPARED
    const ROW = PANEL_UNITS * STAGED;
    var vectors: array<vec4<u32>, COPIES>;
    @unroll for (var i = 0u; i < COPIES; i++) {
        let at = i * THREADS + thread;
        if at / ROW < tokens {
            let within = min(first_unit * STAGED + at % ROW, UNITS * STAGED - 1u);
            vectors[i] = staged_data[(first_token + at / ROW) * UNITS * STAGED + within];
        }
    }
    @unroll for (var i = 0u; i < COPIES; i++) {
        let at = i * THREADS + thread;
        if at / ROW < tokens {
            panel[at] = vectors[i];
        }
    }
#else
    for (var slot = thread / TEAM; slot < tokens * PANEL_UNITS; slot += THREADS / TEAM) {
        let share = stage(first_token + slot / PANEL_UNITS, first_unit + slot % PANEL_UNITS);
        @unroll for (var v = 0u; v < SHARE_VECTORS; v++) {
            panel[slot * STAGED + thread % TEAM * SHARE_VECTORS + v] = share.vectors[v];
        }
        if thread % TEAM == 0u {
            panel[slot * STAGED + STAGED - 1u] = share.summary;
        }
    }
#end
}

fn summary(slot: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(panel[slot * STAGED + STAGED - 1u]);
}

// This thread's part of the squares in the panel. Each token has SQUARE_LANES threads.
fn panel_squares(first_unit: u32) -> f32 {
    var squares = 0.0;
    if thread < TOKENS * SQUARE_LANES {
        for (var unit = thread % SQUARE_LANES; unit < min(PANEL_UNITS, UNITS - first_unit); unit += SQUARE_LANES) {
            squares += summary(thread / SQUARE_LANES * PANEL_UNITS + unit).z;
        }
    }
    return squares;
}

#if INTEGER
alias Decoded = Codes;

fn dot16(codes: vec4<u32>, bytes: vec4<u32>) -> i32 {
    return dot4I8Packed(codes.x, bytes.x) + dot4I8Packed(codes.y, bytes.y) + dot4I8Packed(codes.z, bytes.z)
        + dot4I8Packed(codes.w, bytes.w);
}

fn unit_dot(codes: Codes, staged: array<vec4<u32>, STAGED>) -> f32 {
    let q = codes.quads;
    let low = dot16(vec4(q[0], q[1], q[2], q[3]), staged[0]);
    let high = dot16(vec4(q[4], q[5], q[6], q[7]), staged[1]);
    let summary = bitcast<vec4<f32>>(staged[2]);
#if SPLIT_SCALES
    var sum = summary.x * (codes.scales.x * f32(low) + codes.scales.y * f32(high));
#else
    var sum = summary.x * codes.scales.x * f32(low + high);
#end
#if OFFSETS
    sum += summary.y * codes.offset;
#end
    return sum;
}
#else
alias Decoded = Values;

fn unit_dot(values: Values, staged: array<vec4<u32>, STAGED>) -> f32 {
    var sum = vec4(0.0);
    @unroll for (var q = 0u; q < 8; q++) {
        sum += values[q] * bitcast<vec4<f32>>(staged[q]);
    }
    return total(sum);
}
#end

fn decode(segment: u32, unit: Unit) -> Decoded {
#if INTEGER
#each ODD_TYPE
    if segment == $_MATRIX {
        return $_codes(unit);
    }
#end
    return matrix_0_codes(unit);
#else
#each ODD_TYPE
    if segment == $_MATRIX {
        return $_values(unit);
    }
#end
    return matrix_0_values(unit);
#end
}

// Adds the products of one unit of each row. Tokens are skipped by the batch, which leaves the compiler room to
// schedule. What a dead token adds is never stored.
fn accumulate(rows: array<Decoded, THREAD_ROWS>, slot: u32, tokens: u32) {
    @unroll for (var batch = 0u; batch < TOKENS / BATCH; batch++) {
        if batch == 0u || batch * BATCH < tokens {
            @unroll for (var t = 0u; t < BATCH; t++) {
                const TOKEN = batch * BATCH + t;
                var staged: array<vec4<u32>, STAGED>;
                @unroll for (var v = 0u; v < STAGED; v++) {
                    staged[v] = panel[(TOKEN * PANEL_UNITS + slot) * STAGED + v];
                }
                @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
                    const SUM = TOKEN * THREAD_ROWS + r;
                    sums[SUM / 4u][SUM % 4u] += unit_dot(rows[r], staged);
                }
            }
        }
    }
}

// Stores the results in one vector of a lane's sums.
fn finish_vector(tile: u32, lane: u32, first_token: u32, tokens: u32, vector: u32, sum: vec4<f32>) {
    const SIDES = 1u + GATED;
    for (var i = 0u; i < min(4u, TOKENS * THREAD_ROWS); i += SIDES) {
        let token = (vector * 4u + i) / THREAD_ROWS;
        if token < tokens {
            var squares = 0.0;
#if NORMED
            @unroll for (var part = 0u; part < SQUARE_LANES; part++) {
                squares += token_squares[token * SQUARE_LANES + part];
            }
#end
            let scaled = sum * norm_scale(squares);
            let place = locate(tile, (vector * 4u + i) % THREAD_ROWS * ROW_LANES + lane);
            finish(first_token + token, place, scaled[i], scaled[i + SIDES - 1u]);
        }
    }
}

// Adds up the slices, those in one subgroup first, and stores the results.
fn finish_tile(tile: u32, first_token: u32, tokens: u32) {
    const PARTS = SLICES >> FOLDS;
    const OUTPUTS = SUM_VECTORS * ROW_LANES;
    let lane = thread % ROW_LANES;
    let slice = thread / ROW_LANES;
    @unroll for (var v = 0u; v < SUM_VECTORS; v++) {
        @unroll for (var fold = 0u; fold < FOLDS; fold++) {
            sums[v] += subgroupShuffleXor(sums[v], ROW_LANES << fold);
        }
        if slice % (1u << FOLDS) == 0u {
            panel[(slice >> FOLDS) * OUTPUTS + v * ROW_LANES + lane] = bitcast<vec4<u32>>(sums[v]);
        }
    }
    workgroupBarrier();
    for (var output = thread; output < OUTPUTS; output += THREADS) {
        var sum = vec4(0.0);
        for (var part = 0u; part < PARTS; part++) {
            sum += bitcast<vec4<f32>>(panel[part * OUTPUTS + output]);
        }
        finish_vector(tile, lane, first_token, tokens, output / ROW_LANES, sum);
    }
}

fn run(group: u32) {
    // Neighbouring workgroups share their weights, and so find them in the cache.
    let tile = group / TOKEN_TILES;
    let first_token = group % TOKEN_TILES * TOKENS;
    if first_token >= x_rows() {
        return;
    }
    let tokens = min(x_rows() - first_token, TOKENS);
    var places: array<Place, THREAD_ROWS>;
    @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
        places[r] = locate(tile, r * ROW_LANES + thread % ROW_LANES);
    }

    var squares = 0.0;
    for (var step = 0u; step < STEPS; step++) {
        let first = (step * SLICES + thread / ROW_LANES) * RUN;
        // The weights are on their way while the panel fills.
        var units: array<array<Unit, RUN>, THREAD_ROWS>;
        @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
            units[r] = fetch(places[r], min(first, UNITS - RUN));
        }
        if step % PANEL_STEPS == 0u {
            if step > 0u {
                workgroupBarrier();
            }
            fill_panel(first_token, tokens, step * SLICES * RUN);
            workgroupBarrier();
#if NORMED
            squares += panel_squares(step * SLICES * RUN);
#end
        }
        if UNITS % (SLICES * RUN) == 0u || first < UNITS {
            @unroll for (var i = 0u; i < RUN; i++) {
                var rows: array<Decoded, THREAD_ROWS>;
                @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
                    rows[r] = decode(places[r].segment, units[r][i]);
                }
                accumulate(rows, first % PANEL_UNITS + i, tokens);
            }
        }
    }
#if NORMED
    if thread < TOKENS * SQUARE_LANES {
        token_squares[thread] = squares;
    }
#end
    workgroupBarrier();
    finish_tile(tile, first_token, tokens);
}

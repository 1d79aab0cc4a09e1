// Multiplies one fragment's worth of tokens on cooperative matrices, with both factors loaded straight into their
// lanes' registers. Each subgroup is one of SLICES, which take the loads in ROUNDS and add up their sums at the end.
//
// `load_tokens` and `token_sums` are those of `raw_tokens.wgsl` if the tokens are RAW, or else `staged_tokens.wgsl`.

const PITCH = ROW_FRAGMENTS * SIDE_QUADS + 1u;

// Each slice's sums, a column of its fragments after another.
var<workgroup> slice_sums: array<vec4<f32>, SLICES * SIDE * PITCH>;

var<private> sums: array<Sum, ROW_FRAGMENTS>;

// The halves that meet a unit, for each of this lane's columns of the right factor.
alias Tokens = array<array<vec4<u32>, 4>, LANE_ROWS>;

fn own_row() -> u32 {
    return 0u;
}

// This subgroup's load in a round. One past the end has zeros for tokens.
fn own_load(round: u32) -> u32 {
    return round * SLICES + thread / LANES;
}

fn load_weights(segment: u32, tile: u32, batch: Batch, round: u32) -> Units {
    return load_units(segment, tile, batch, min(own_load(round), LOADS - 1u));
}

// The tokens are the right factor, whose columns can come from separate loads with no registers moved.
fn accumulate(segment: u32, rows: Rows, tokens: Tokens) {
    @unroll for (var depth = 0u; depth < DEPTHS; depth++) {
        var quads: array<vec4<f16>, 2>;
        @unroll for (var i = 0u; i < 2; i++) {
            const QUAD = (2u * depth + i) / LANE_ROWS;
            let vector = tokens[i % LANE_ROWS][QUAD / 2u];
            quads[i] = bitcast<vec4<f16>>(select(vector.xy, vector.zw, QUAD % 2u == 1u));
        }
        let right = right_of(quads[0], quads[1]);
        let weights = quads_at(segment, rows, depth);
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            sums[r] = coopMultiplyAdd(left_of(weights[r][0], weights[r][1]), right, sums[r]);
        }
    }
}

// If weights are loaded AHEAD, those for the next round are on their way during this one.
fn multiply_as(segment: u32, tile: u32, batch: Batch, first: u32, last: u32) {
#if AHEAD
    var units = load_weights(segment, tile, batch, 0u);
#end
    @rolled for (var round = 0u; round < ROUNDS; round++) {
#if AHEAD == 0
        let units = load_weights(segment, tile, batch, round);
#end
        let tokens = load_tokens(batch, own_load(round));
        let rows = rows_of(segment, units);
#if AHEAD
        units = load_weights(segment, tile, batch, min(round + 1u, ROUNDS - 1u));
#end
        accumulate(segment, rows, tokens);
    }
}

// The sums of four rows and one column.
fn sum_of_slices(column: u32, tile_row: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    @unroll for (var slice = 0u; slice < SLICES; slice++) {
        sum += slice_sums[(slice * SIDE + column) * PITCH + tile_row / 4u];
    }
    return sum;
}

fn finish_tile(tile: u32, batch: Batch, split: u32) {
    const QUADS = GATE_RUN / 4u;
    // These loads are on their way during the barrier.
    var scales: array<f32, OUTPUT_ROUNDS>;
    var added: array<Results, OUTPUT_ROUNDS>;
#if RAW
    share_squares();
#end
    @unroll for (var round = 0u; round < OUTPUT_ROUNDS; round++) {
        let at = round * THREADS + thread;
#if RAW == 0
        scales[round] = token_scale(result_row(batch, at / QUADS));
#end
        added[round] = addends(result_row(batch, at / QUADS), locate(tile, at % QUADS * 4u));
    }
    @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
        coopStore(sums[r], &slice_sums[thread / LANES * SIDE * PITCH + r * SIDE_QUADS], PITCH);
    }
    workgroupBarrier();
    @unroll for (var round = 0u; round < OUTPUT_ROUNDS; round++) {
        let token = (round * THREADS + thread) / QUADS;
        let tile_row = (round * THREADS + thread) % QUADS * 4u;
        if token < batch.count {
#if RAW
            scales[round] = raw_scale(token);
#end
            let products = Results(token_sums(token, tile_row), token_sums(token, tile_row + GATED * GATE_RUN));
            finish(result_row(batch, token), locate(tile, tile_row), products, scales[round], added[round]);
        }
    }
}

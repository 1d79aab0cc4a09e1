// Multiplies one fragment's worth of tokens on cooperative matrices, with both factors loaded straight into their
// lanes' registers. Each subgroup is one of SLICES, which take the loads in turn and add up their sums at the end.

const SLICES = THREADS / LANES;
const ROUNDS = (LOADS + SLICES - 1u) / SLICES;
const PITCH = TILE_ROWS / 4u;

var<workgroup> slice_sums: array<vec4<f32>, SLICES * SIDE * PITCH>;

var<private> sums: array<Sum, ROW_FRAGMENTS>;

fn own_row() -> u32 {
    return 0u;
}

// This subgroup's load in a round. One past the end repeats the last.
fn own_load(round: u32) -> u32 {
    return min(round * SLICES + thread / LANES, LOADS - 1u);
}

// This lane's unit of each of its tokens, or zeros for a load that is repeated.
fn load_tokens(batch: Batch, round: u32) -> array<array<vec4<u32>, 4>, LANE_ROWS> {
    let counts = LOADS % SLICES == 0u || round * SLICES + thread / LANES < LOADS;
    var tokens: array<array<vec4<u32>, 4>, LANE_ROWS>;
    @unroll for (var t = 0u; t < LANE_ROWS; t++) {
        let start = token_start(batch, t * 8u + thread % LANES / ROW_LANES) + own_unit(own_load(round)) * 4u;
        @unroll for (var v = 0u; v < 4; v++) {
            tokens[t][v] = select(vec4(0u), staged_data[start + v], counts);
        }
    }
    return tokens;
}

fn multiply_as(like: u32, tile: u32, batch: Batch, first: u32, last: u32) {
    for (var round = 0u; round < ROUNDS; round++) {
        let units = load_units(tile, batch, own_load(round));
        let tokens = load_tokens(batch, round);
        let rows = rows_of(like, units);
        @unroll for (var depth = 0u; depth < DEPTHS; depth++) {
            var quads: array<vec4<f16>, 2>;
            @unroll for (var i = 0u; i < 2; i++) {
                const QUAD = (2u * depth + i) / LANE_ROWS;
                let octet = tokens[i % LANE_ROWS][QUAD / 2u];
                quads[i] = bitcast<vec4<f16>>(select(octet.xy, octet.zw, QUAD % 2u == 1u));
            }
            let left = left_of(quads[0], quads[1]);
            let rights = rights_at(like, rows, depth);
            @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
                sums[r] = coopMultiplyAdd(left, rights[r], sums[r]);
            }
        }
    }
}

fn sum_of_slices(token: u32, tile_row: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    for (var slice = 0u; slice < SLICES; slice++) {
        sum += slice_sums[(slice * SIDE + token) * PITCH + tile_row / 4u];
    }
    return sum;
}

fn finish_tile(tile: u32, batch: Batch, split: u32) {
    const QUADS = RESULT_FRAGMENTS * SIDE_QUADS;
    @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
        coopStoreT(sums[r], &slice_sums[thread / LANES * SIDE * PITCH + r * SIDE_QUADS], PITCH);
    }
    workgroupBarrier();
    for (var at = thread; at < batch.count * QUADS; at += THREADS) {
        let token = at / QUADS;
        let tile_row = at % QUADS * 4u;
        let products = Results(sum_of_slices(token, tile_row), sum_of_slices(token, tile_row + GATED * GATE_RUN));
        let row = result_row(batch, token);
        let place = locate(tile, tile_row);
        finish(row, place, products, token_scale(row), addends(row, place));
    }
}

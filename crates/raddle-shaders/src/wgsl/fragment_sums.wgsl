// The sums of a tile on cooperative matrices. Each subgroup has TOKEN_FRAGMENTS by ROW_FRAGMENTS fragments of them.
//
// A kernel supplies `token_tile`, in workgroup memory, and its PITCH.

const ROW_SUBGROUPS = TILE_ROWS / (ROW_FRAGMENTS * SIDE);

var<private> sums: array<array<Sum, ROW_FRAGMENTS>, TOKEN_FRAGMENTS>;

fn own_row() -> u32 {
    return thread / LANES % ROW_SUBGROUPS * ROW_FRAGMENTS * SIDE;
}

fn own_token() -> u32 {
    return thread / LANES / ROW_SUBGROUPS * TOKEN_FRAGMENTS * SIDE;
}

// Adds the products of one fragment's depth. The tile's first token has it at `at`, and the others PITCH apart.
fn accumulate(rights: array<Right, ROW_FRAGMENTS>, at: u32) {
    @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
        let left = coopLoadT<Left>(&token_tile[at + (own_token() + t * SIDE) * PITCH], PITCH);
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            sums[t][r] = coopMultiplyAdd(left, rights[r], sums[t][r]);
        }
    }
}

fn store_octet(at: u32, octet: vec4<u32>) {
    token_tile[at] = bitcast<vec4<f16>>(octet.xy);
    token_tile[at + 1u] = bitcast<vec4<f16>>(octet.zw);
}

#if SPLITS == 1
const LANE_QUADS = SIDE * SIDE_QUADS / LANES;

// A fragment for each subgroup, as the elements of one can only be reached through memory.
var<workgroup> spilled: array<vec4<f32>, THREADS * LANE_QUADS>;

// This lane's part of a fragment: quad `i * LANES + lane`, counted row by row.
fn quads(sum: Sum) -> array<vec4<f32>, LANE_QUADS> {
    let start = thread / LANES * SIDE * SIDE_QUADS;
    workgroupBarrier();
    coopStoreT(sum, &spilled[start], SIDE_QUADS);
    workgroupBarrier();
    var own: array<vec4<f32>, LANE_QUADS>;
    @unroll for (var i = 0u; i < SIDE * SIDE / 4 / LANES; i++) {
        own[i] = spilled[start + i * LANES + thread % LANES];
    }
    return own;
}

fn finish_tile(tile: u32, batch: Batch, split: u32) {
    let lane_row = own_row() + thread % SIDE_QUADS * 4u;
    @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
        let lane_token = own_token() + t * SIDE + thread % LANES / SIDE_QUADS;
        var scales: array<f32, LANE_QUADS>;
        var added: array<array<Results, LANE_QUADS>, RESULT_FRAGMENTS>;
        @unroll for (var i = 0u; i < SIDE * SIDE / 4 / LANES; i++) {
            let row = result_row(batch, lane_token + i * (LANES / SIDE_QUADS));
            scales[i] = token_scale(row);
            @unroll for (var r = 0u; r < RESULT_FRAGMENTS; r++) {
                added[r][i] = addends(row, locate(tile, lane_row + r * SIDE));
            }
        }
        @unroll for (var r = 0u; r < RESULT_FRAGMENTS; r++) {
            let first = quads(sums[t][r]);
#if GATED
            let second = quads(sums[t][RESULT_FRAGMENTS + r]);
#else
            let second = first;
#end
            let place = locate(tile, lane_row + r * SIDE);
            @unroll for (var i = 0u; i < SIDE * SIDE / 4 / LANES; i++) {
                let token = lane_token + i * (LANES / SIDE_QUADS);
                if token < batch.count {
                    finish(result_row(batch, token), place, Results(first[i], second[i]), scales[i], added[r][i]);
                }
            }
        }
    }
}
#else
fn finish_tile(tile: u32, batch: Batch, split: u32) {
    @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            let at = partial_at(split, batch.first + own_token() + t * SIDE, tile, own_row() + r * SIDE);
            coopStoreT(sums[t][r], &partials_data[at], PARTIAL_PITCH);
        }
    }
}
#end

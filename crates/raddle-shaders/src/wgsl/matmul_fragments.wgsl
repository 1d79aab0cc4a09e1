// Multiplies tiles on cooperative matrices: the halves that `to_halves` made, by weights that are decoded on the way.
// Each subgroup has TOKEN_FRAGMENTS by ROW_FRAGMENTS fragments of the results.
//
// If any matrix has codes, every quad is CROSSED: its elements are in the order 0, 2, 1, 3, in which one mask takes
// two neighbouring halves from a word of codes.

const PITCH = STEP_UNITS * 8u + PADDING;
const ROW_SUBGROUPS = TILE_ROWS / (ROW_FRAGMENTS * SIDE);

var<workgroup> weight_tile: array<vec4<f16>, TILE_ROWS * PITCH>;
var<workgroup> token_tile: array<vec4<f16>, TILE_TOKENS * PITCH>;

var<private> sums: array<array<Sum, ROW_FRAGMENTS>, TOKEN_FRAGMENTS>;

alias Halves = array<vec4<f16>, 8>;

#each MATRIX
fn $_halves(unit: Unit) -> Halves {
    var halves: Halves;
#if $_BLOCKS
    let codes = $_codes(unit);
    let scales = vec2<f16>(codes.scales);
    let offsets = vec2<f16>(codes.offsets);
    // A code that flips the low byte of the half 9.0 makes it 9 + code / 128. The added zero keeps this in a
    // register: NVIDIA's three-way logic instruction takes one constant, and its compiler would use two instructions.
    let nines = 0x48804880u + (x_rows() >> 31u);
    @unroll for (var q = 0u; q < 8; q++) {
        let pairs = (vec2(codes.quads[q], codes.quads[q] >> 8u) & vec2(codes.mask & 0x00ff00ffu)) ^ vec2(nines);
        halves[q] = fma(bitcast<vec4<f16>>(pairs) - 9.0h, vec4(scales[q / 4u]), vec4(offsets[q / 4u]));
    }
#else
#if $_BF16
    let values = $_values(unit);
    @unroll for (var q = 0u; q < 8; q++) {
        halves[q] = vec4<f16>(values[q]);
    }
#else
    @unroll for (var v = 0u; v < 4; v++) {
        halves[2u * v] = bitcast<vec4<f16>>(unit.body[v].xy);
        halves[2u * v + 1u] = bitcast<vec4<f16>>(unit.body[v].zw);
    }
#end
    @unroll for (var q = 0u; q < 8 * CROSSED; q++) {
        halves[q] = halves[q].xzyw;
    }
#end
    return halves;
}
#end

fn decode(segment: u32, unit: Unit) -> Halves {
#each ODD_TYPE
    if segment == $_MATRIX {
        return $_halves(unit);
    }
#end
    return matrix_0_halves(unit);
}

fn store_unit(segment: u32, tile_row: u32, place: u32, unit: Unit) {
    let halves = decode(segment, unit);
    @unroll for (var q = 0u; q < 8; q++) {
        weight_tile[tile_row * PITCH + place * 8u + q] = halves[q];
    }
}

fn store_vector(token: u32, place: u32, octet: vec4<u32>) {
    token_tile[token * PITCH + 2u * place] = bitcast<vec4<f16>>(octet.xy);
    token_tile[token * PITCH + 2u * place + 1u] = bitcast<vec4<f16>>(octet.zw);
}

fn own_row() -> u32 {
    return thread / LANES % ROW_SUBGROUPS * ROW_FRAGMENTS * SIDE;
}

fn own_token() -> u32 {
    return thread / LANES / ROW_SUBGROUPS * TOKEN_FRAGMENTS * SIDE;
}

fn multiply() {
    let weights = own_row() * PITCH;
    let tokens = own_token() * PITCH;
    @unroll for (var k = 0u; k < STEP_UNITS * UNIT / SIDE; k++) {
        var rights: array<Right, ROW_FRAGMENTS>;
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            rights[r] = coopLoad<Right>(&weight_tile[weights + r * SIDE * PITCH + k * SIDE_QUADS], PITCH);
        }
        @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
            let left = coopLoadT<Left>(&token_tile[tokens + t * SIDE * PITCH + k * SIDE_QUADS], PITCH);
            @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
                sums[t][r] = coopMultiplyAdd(left, rights[r], sums[t][r]);
            }
        }
    }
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

// A matmul on cooperative matrices, of the halves that `to_halves` made and weights that are decoded on the way.
//
// A workgroup has TILE_TOKENS by TILE_ROWS results, and each subgroup TOKEN_FRAGMENTS by ROW_FRAGMENTS fragments of
// them. A step multiplies STEP_UNITS units from workgroup memory while those of the next step are on their way.
// With SPLITS above 1, that many workgroups each take a part of the steps.

const STEPS = UNITS / STEP_UNITS;
const STEP_OCTETS = STEP_UNITS * 4u;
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
    // A code that flips the low byte of the half 9.0 makes it 9 + code / 128. The added zero keeps this in a
    // register: NVIDIA's three-way logic instruction takes one constant, and its compiler would use two instructions.
    let nines = 0x48804880u + (x_rows() >> 31u);
    @unroll for (var q = 0u; q < 8; q++) {
        let pairs = (vec2(codes.quads[q], codes.quads[q] >> 8u) & vec2(codes.mask & 0x00ff00ffu)) ^ vec2(nines);
        halves[q] = fma(bitcast<vec4<f16>>(pairs) - 9.0h, vec4(scales[q / 4u]), vec4(f16(codes.offset)));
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

// A thread's part of one step.
struct Load {
    units: array<Unit, UNIT_LOADS>,
    octets: array<vec4<u32>, OCTET_LOADS>,
}

fn load(tile: u32, first_token: u32, last_token: u32, step: u32) -> Load {
    var loaded: Load;
    @unroll for (var i = 0u; i < UNIT_LOADS; i++) {
        let at = i * THREADS + thread;
        if at < TILE_ROWS * STEP_UNITS {
            loaded.units[i] = fetch(locate(tile, at % TILE_ROWS), step * STEP_UNITS + at / TILE_ROWS)[0];
        }
    }
    @unroll for (var i = 0u; i < OCTET_LOADS; i++) {
        let at = i * THREADS + thread;
        let token = min(first_token + at / STEP_OCTETS, last_token);
        loaded.octets[i] = halves_data[token * OCTETS + step * STEP_OCTETS + at % STEP_OCTETS];
    }
    return loaded;
}

fn store(tile: u32, loaded: Load) {
    @unroll for (var i = 0u; i < UNIT_LOADS; i++) {
        let at = i * THREADS + thread;
        if at < TILE_ROWS * STEP_UNITS {
            let halves = decode(locate(tile, at % TILE_ROWS).segment, loaded.units[i]);
            @unroll for (var q = 0u; q < 8; q++) {
                weight_tile[at % TILE_ROWS * PITCH + at / TILE_ROWS * 8u + q] = halves[q];
            }
        }
    }
    @unroll for (var i = 0u; i < OCTET_LOADS; i++) {
        let at = i * THREADS + thread;
        if at < TILE_TOKENS * STEP_OCTETS {
            let quad = at / STEP_OCTETS * PITCH + at % STEP_OCTETS * 2u;
            token_tile[quad] = bitcast<vec4<f16>>(loaded.octets[i].xy);
            token_tile[quad + 1u] = bitcast<vec4<f16>>(loaded.octets[i].zw);
        }
    }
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

fn finish_tile(tile: u32, first_token: u32, last_token: u32, split: u32) {
    let lane_row = own_row() + thread % SIDE_QUADS * 4u;
    @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
        let lane_token = first_token + own_token() + t * SIDE + thread % LANES / SIDE_QUADS;
        var scales: array<f32, LANE_QUADS>;
        var added: array<array<Results, LANE_QUADS>, RESULT_FRAGMENTS>;
        @unroll for (var i = 0u; i < SIDE * SIDE / 4 / LANES; i++) {
            let token = min(lane_token + i * (LANES / SIDE_QUADS), last_token);
            scales[i] = bitcast<f32>(halves_data[x_ROWS * OCTETS + token].x);
            @unroll for (var r = 0u; r < RESULT_FRAGMENTS; r++) {
                added[r][i] = addends(token, locate(tile, lane_row + r * SIDE));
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
                if token <= last_token {
                    finish(token, place, Results(first[i], second[i]), scales[i], added[r][i]);
                }
            }
        }
    }
}
#else
// Leaves the sums for `matmul_reduce`, in whole tiles.
fn finish_tile(tile: u32, first_token: u32, last_token: u32, split: u32) {
    const COLS = TILES * TILE_ROWS;
    let start = (split * TOKEN_TILES * TILE_TOKENS + first_token + own_token()) * COLS;
    @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            let at = start + t * SIDE * COLS + tile * TILE_ROWS + own_row() + r * SIDE;
            coopStoreT(sums[t][r], &partials_data[PARTIALS + at / 4u], COLS / 4u);
        }
    }
}
#end

fn run(group: u32) {
    // Neighbouring workgroups share their weights, and so find them in the cache.
    let first_token = group % TOKEN_TILES * TILE_TOKENS;
    let tile = group / TOKEN_TILES % TILES;
    let split = group / (TOKEN_TILES * TILES);
    if first_token >= x_rows() {
        return;
    }
    let last_token = x_rows() - 1u;
    let first_step = split * STEPS / SPLITS;
    let last_step = (split + 1u) * STEPS / SPLITS - 1u;

    var loaded = load(tile, first_token, last_token, first_step);
    for (var step = first_step; step <= last_step; step++) {
        store(tile, loaded);
        workgroupBarrier();
        loaded = load(tile, first_token, last_token, min(step + 1u, last_step));
        multiply();
        workgroupBarrier();
    }
    finish_tile(tile, first_token, last_token, split);
}

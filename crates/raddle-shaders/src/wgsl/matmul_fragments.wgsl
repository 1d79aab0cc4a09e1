// A matmul on cooperative matrices, of the halves that `to_halves` made and weights that are decoded on the way.
//
// A workgroup has TILE_TOKENS by TILE_ROWS results, and each subgroup TOKEN_FRAGMENTS by ROW_FRAGMENTS fragments of
// them. A step multiplies STEP_UNITS units from workgroup memory while those of the next step are on their way.

const OCTETS = UNITS * 4u;
const STEP_OCTETS = STEP_UNITS * 4u;
const PITCH = STEP_UNITS * 8u + PADDING;
const ROW_SUBGROUPS = TILE_ROWS / (ROW_FRAGMENTS * SIDE);
const LANE_RESULTS = SIDE * SIDE / LANES;

var<workgroup> weight_tile: array<vec4<f16>, BUFFERS * TILE_ROWS * PITCH>;
var<workgroup> token_tile: array<vec4<f16>, BUFFERS * TILE_TOKENS * PITCH>;
// A fragment for each subgroup, as the elements of one can only be reached through memory.
var<workgroup> spilled: array<f32, THREADS * LANE_RESULTS>;

alias Halves = array<vec4<f16>, 8>;

#each MATRIX
fn $_halves(unit: Unit) -> Halves {
    var halves: Halves;
#if $_BLOCKS
    let codes = $_codes(unit);
    let scales = vec2<f16>(codes.scales);
    @unroll for (var q = 0u; q < 8; q++) {
        // With its sign flipped, a code in the low byte of the half 8.0 makes 9 + code / 128.
        let pairs = (vec2(codes.quads[q], codes.quads[q] >> 8u) & vec2(0x00ff00ffu)) ^ vec2(0x48804880u);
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

fn store(tile: u32, loaded: Load, buffer: u32) {
    @unroll for (var i = 0u; i < UNIT_LOADS; i++) {
        let at = i * THREADS + thread;
        if at < TILE_ROWS * STEP_UNITS {
            let halves = decode(locate(tile, at % TILE_ROWS).segment, loaded.units[i]);
            @unroll for (var q = 0u; q < 8; q++) {
                weight_tile[(buffer * TILE_ROWS + at % TILE_ROWS) * PITCH + at / TILE_ROWS * 8u + q] = halves[q];
            }
        }
    }
    @unroll for (var i = 0u; i < OCTET_LOADS; i++) {
        let at = i * THREADS + thread;
        if at < TILE_TOKENS * STEP_OCTETS {
            let quad = (buffer * TILE_TOKENS + at / STEP_OCTETS) * PITCH + at % STEP_OCTETS * 2u;
            token_tile[quad] = bitcast<vec4<f16>>(loaded.octets[i].xy);
            token_tile[quad + 1u] = bitcast<vec4<f16>>(loaded.octets[i].zw);
        }
    }
}

// This lane's elements of a fragment: element `i * LANES + lane`, counted row by row.
fn elements(sum: Sum) -> array<f32, LANE_RESULTS> {
    let start = thread / LANES * SIDE * SIDE;
    workgroupBarrier();
    coopStoreT(sum, &spilled[start], SIDE);
    workgroupBarrier();
    var values: array<f32, LANE_RESULTS>;
    @unroll for (var i = 0u; i < SIDE * SIDE / LANES; i++) {
        values[i] = spilled[start + i * LANES + thread % LANES];
    }
    return values;
}

fn multiply(tile: u32, first_token: u32) {
    let last_token = x_rows() - 1u;
    let own_row = thread / LANES % ROW_SUBGROUPS * ROW_FRAGMENTS * SIDE;
    let own_token = thread / LANES / ROW_SUBGROUPS * TOKEN_FRAGMENTS * SIDE;

    var sums: array<array<Sum, ROW_FRAGMENTS>, TOKEN_FRAGMENTS>;
    var loaded = load(tile, first_token, last_token, 0u);
    for (var step = 0u; step < STEPS; step++) {
        let buffer = step % BUFFERS;
        store(tile, loaded, buffer);
        workgroupBarrier();
        loaded = load(tile, first_token, last_token, min(step + 1u, STEPS - 1u));

        let weights = (buffer * TILE_ROWS + own_row) * PITCH;
        let tokens = (buffer * TILE_TOKENS + own_token) * PITCH;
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
#if BUFFERS == 1
        workgroupBarrier();
#end
    }

    @unroll for (var t = 0u; t < TOKEN_FRAGMENTS; t++) {
        var scales: array<f32, LANE_RESULTS>;
        let lane_token = first_token + own_token + t * SIDE + thread % LANES / SIDE;
        @unroll for (var i = 0u; i < SIDE * SIDE / LANES; i++) {
            scales[i] = bitcast<f32>(halves_data[x_ROWS * OCTETS + min(lane_token + i * (LANES / SIDE), last_token)].x);
        }
        @unroll for (var r = 0u; r < RESULT_FRAGMENTS; r++) {
            let first = elements(sums[t][r]);
#if GATED
            let second = elements(sums[t][RESULT_FRAGMENTS + r]);
#else
            let second = first;
#end
            let place = locate(tile, own_row + r * SIDE + thread % SIDE);
            @unroll for (var i = 0u; i < SIDE * SIDE / LANES; i++) {
                let token = lane_token + i * (LANES / SIDE);
                if token <= last_token {
                    finish(token, place, first[i] * scales[i], second[i] * scales[i]);
                }
            }
        }
    }
}

fn run(group: u32) {
    // Neighbouring workgroups share their weights, and so find them in the cache.
    let first_token = group % TOKEN_TILES * TILE_TOKENS;
    if first_token < x_rows() {
        multiply(group / TOKEN_TILES, first_token);
    }
}

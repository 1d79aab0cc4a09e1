// Multiplies tiles by dot products, of the units that `to_units` staged and weights that are decoded on the way.
//
// A thread has THREAD_TOKENS tokens, and a quad of rows in each half of the tile. Neighbouring threads have
// neighbouring quads.

const ROW_LANES = TILE_ROWS / 8u;
const TOKEN_LANES = THREADS / ROW_LANES;

// For each unit of the step and each of its vectors, every row's. Codes are followed by their scales and offsets.
var<workgroup> weight_tile: array<vec4<u32>, STEP_UNITS * WEIGHT_VECTORS * TILE_ROWS>;
var<workgroup> token_tile: array<vec4<u32>, TILE_TOKENS * STEP_VECTORS>;

var<private> sums: array<array<vec4<f32>, 2>, THREAD_TOKENS>;

// Shuffles the rows of each quad, so that neither neighbouring rows nor neighbouring quads share a bank.
fn weight_at(place: u32, v: u32, tile_row: u32) -> u32 {
    return (place * WEIGHT_VECTORS + v) * TILE_ROWS + (tile_row ^ (tile_row / 8u % 4u));
}

fn own_row(quad: u32) -> u32 {
    return quad * (TILE_ROWS / 2u) + thread % ROW_LANES * 4u;
}

fn own_token(t: u32) -> u32 {
    return t * TOKEN_LANES + thread / ROW_LANES;
}

fn store_unit(segment: u32, tile_row: u32, place: u32, unit: Unit) {
    let decoded = decode(segment, unit);
#if INTEGER
    weight_tile[weight_at(place, 0u, tile_row)] = half_of(decoded, 0u);
    weight_tile[weight_at(place, 1u, tile_row)] = half_of(decoded, 1u);
    weight_tile[weight_at(place, 2u, tile_row)] = bitcast<vec4<u32>>(vec4(decoded.scales, decoded.offsets).xzyw);
#else
    @unroll for (var q = 0u; q < 8; q++) {
        weight_tile[weight_at(place, q, tile_row)] = bitcast<vec4<u32>>(decoded[q]);
    }
#end
}

fn store_vector(token: u32, place: u32, vector: vec4<u32>) {
    token_tile[token * STEP_VECTORS + place] = vector;
}

#if INTEGER
fn multiply() {
    @rolled for (var place = 0u; place < STEP_UNITS; place++) {
        var tokens: array<array<vec4<u32>, STAGED>, THREAD_TOKENS>;
        @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
            @unroll for (var v = 0u; v < STAGED; v++) {
                tokens[t][v] = token_tile[own_token(t) * STEP_VECTORS + place * STAGED + v];
            }
        }
        @unroll for (var r = 0u; r < 8; r++) {
            let row = own_row(r / 4u) + r % 4u;
            let low = weight_tile[weight_at(place, 0u, row)];
            let high = weight_tile[weight_at(place, 1u, row)];
            let numbers = bitcast<vec4<f32>>(weight_tile[weight_at(place, 2u, row)]);
            let quads = array(low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w);
            let codes = Codes(quads, 0xffffffffu, numbers.xz, numbers.yw);
            @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
                sums[t][r / 4u][r % 4u] = add_unit_dot(sums[t][r / 4u][r % 4u], codes, tokens[t]);
            }
        }
    }
}
#else
// A step is one unit.
fn multiply() {
    for (var q = 0u; q < 8u; q++) {
        var columns: array<mat4x4<f32>, 2>;
        @unroll for (var r = 0u; r < 8; r++) {
            let quad = bitcast<vec4<f32>>(weight_tile[weight_at(0u, q, own_row(r / 4u) + r % 4u)]);
            @unroll for (var e = 0u; e < 4; e++) {
                columns[r / 4u][e][r % 4u] = quad[e];
            }
        }
        @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
            let x = bitcast<vec4<f32>>(token_tile[own_token(t) * STEP_VECTORS + q]);
            @unroll for (var quad = 0u; quad < 2; quad++) {
                let by = columns[quad];
                sums[t][quad] = sums[t][quad] + by[0] * x.x + by[1] * x.y + by[2] * x.z + by[3] * x.w;
            }
        }
    }
}
#end

fn finish_tile(tile: u32, batch: Batch, split: u32) {
    @unroll for (var t = 0u; t < THREAD_TOKENS; t++) {
        if own_token(t) < batch.count {
            let row = result_row(batch, own_token(t));
#if SPLITS == 1
            @unroll for (var quad = 0u; quad < RESULT_QUADS; quad++) {
                let place = locate(tile, own_row(quad));
                finish(row, place, Results(sums[t][quad], sums[t][1]), token_scale(row), addends(row, place));
            }
#else
            @unroll for (var quad = 0u; quad < 2; quad++) {
                partials_data[partial_at(split, row, tile, own_row(quad))] = sums[t][quad];
            }
#end
        }
    }
}

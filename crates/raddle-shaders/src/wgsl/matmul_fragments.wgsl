// Multiplies tiles on cooperative matrices: the halves that `to_halves` made, by weights that are decoded into
// workgroup memory.

const PITCH = STEP_UNITS * 8u + PADDING;

var<workgroup> weight_tile: array<vec4<f16>, TILE_ROWS * PITCH>;
var<workgroup> token_tile: array<vec4<f16>, TILE_TOKENS * PITCH>;

fn decode(segment: u32, unit: Unit) -> array<vec4<f16>, 8> {
    var quads: array<vec4<f16>, 8>;
    switch segment {
#each ODD_TYPE
        case $_MATRIX: {
            let packed = $_packed(unit);
            @unroll for (var q = 0u; q < 8; q++) {
                quads[q] = $_halves(packed.quads[q], packed.factors[q / 4u]);
            }
        }
#end
        default: {
            let packed = matrix_0_packed(unit);
            @unroll for (var q = 0u; q < 8; q++) {
                quads[q] = matrix_0_halves(packed.quads[q], packed.factors[q / 4u]);
            }
        }
    }
    return quads;
}

fn store_unit(segment: u32, tile_row: u32, place: u32, unit: Unit) {
    let halves = decode(segment, unit);
    @unroll for (var q = 0u; q < 8; q++) {
        weight_tile[tile_row * PITCH + place * 8u + q] = halves[q];
    }
}

fn store_vector(token: u32, place: u32, octet: vec4<u32>) {
    store_octet(token * PITCH + 2u * place, octet);
}

fn multiply() {
    @unroll for (var k = 0u; k < DEPTHS; k++) {
        var rights: array<Right, ROW_FRAGMENTS>;
        @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
            rights[r] = coopLoad<Right>(&weight_tile[(own_row() + r * SIDE) * PITCH + k * SIDE_QUADS], PITCH);
        }
        accumulate(rights, k * SIDE_QUADS);
    }
}

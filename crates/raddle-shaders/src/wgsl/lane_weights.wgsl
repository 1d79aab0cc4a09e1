// Weights that each lane loads and decodes straight into its own elements of a subgroup's ROW_FRAGMENTS fragments.
//
// Each of the lanes that share a row takes one unit of a load. So a fragment's depth is a few pairs from each of those
// units, and the activations must be taken in the same order.
//
// A kernel supplies `own_row`, the subgroup's first, and `multiply_as`.

const OWN_ROWS = ROW_FRAGMENTS * LANE_ROWS;

alias Units = array<Unit, OWN_ROWS>;
alias Rows = array<Packed, OWN_ROWS>;

// The segment whose type this lane's row `r` has, in a tile whose (first) matrix has that of segment `like`.
fn type_of(like: u32, r: u32) -> u32 {
    return like + r / (RESULT_FRAGMENTS * LANE_ROWS);
}

fn own_unit(index: u32) -> u32 {
    return index * ROW_LANES + thread % ROW_LANES;
}

fn load_units(tile: u32, batch: Batch, index: u32) -> Units {
    var units: Units;
    @unroll for (var r = 0u; r < ROW_FRAGMENTS * LANE_ROWS; r++) {
        var place = locate(tile, own_row() + r * 8u + thread % LANES / ROW_LANES);
#if GATED
        // It is that already, but the compiler cannot tell.
        place.segment = type_of(0u, r);
#end
        units[r] = fetch(place, batch.expert, own_unit(index))[0];
    }
    return units;
}

fn packed_as(segment: u32, unit: Unit) -> Packed {
#each ODD_TYPE
    if segment == $_MATRIX {
        return $_packed(unit);
    }
#end
    return matrix_0_packed(unit);
}

fn halves_as(segment: u32, packed: Packed, q: u32) -> vec4<f16> {
    // Indexing by a variable could take the quads out of their registers.
    var quad: vec2<u32>;
    var factors: Factors;
    @unroll for (var i = 0u; i < 8; i++) {
        if i == q {
            quad = packed.quads[i];
            factors = packed.factors[i / 4u];
        }
    }
#each ODD_TYPE
    if segment == $_MATRIX {
        return $_halves(quad, factors);
    }
#end
    return matrix_0_halves(quad, factors);
}

fn rows_of(like: u32, units: Units) -> Rows {
    var rows: Rows;
    @unroll for (var r = 0u; r < ROW_FRAGMENTS * LANE_ROWS; r++) {
        rows[r] = packed_as(type_of(like, r), units[r]);
    }
    return rows;
}

// The fragments at one depth of a load. That is a constant in each call, so the choice of quads costs nothing.
fn rights_at(like: u32, rows: Rows, depth: u32) -> array<Right, ROW_FRAGMENTS> {
    var rights: array<Right, ROW_FRAGMENTS>;
    @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
        var quads: array<vec4<f16>, 2>;
        @unroll for (var i = 0u; i < 2; i++) {
            const ROW = r * LANE_ROWS + i % LANE_ROWS;
            quads[i] = halves_as(type_of(like, ROW), rows[ROW], (2u * depth + i) / LANE_ROWS);
        }
        rights[r] = right_of(quads[0], quads[1]);
    }
    return rights;
}

// `like` is a constant in each call, so each type gets its own copy of the loop.
fn multiply_tile(tile: u32, batch: Batch, first: u32, last: u32) {
    switch locate(tile, 0u).segment {
#if GATED == 0
#each ODD_TYPE
        case $_MATRIX: {
            multiply_as($_MATRIX, tile, batch, first, last);
        }
#end
#end
        default: {
            multiply_as(0u, tile, batch, first, last);
        }
    }
}

// Weights that each lane loads and decodes straight into its own elements of a subgroup's ROW_FRAGMENTS fragments.
// It has OWN_ROWS rows, eight apart.
//
// Each of the lanes that share a row takes one unit of a load. So a fragment's depth is a few pairs from each of those
// units, and the activations must be taken in the same order.
//
// A kernel supplies `own_row`, the subgroup's first, and `multiply_as`.

alias Units = array<Unit, OWN_ROWS>;
alias Rows = array<Packed, OWN_ROWS>;

// The segment of this lane's row `r`, in a tile that begins in `segment`.
fn segment_of(segment: u32, r: u32) -> u32 {
    return segment + GATED * (2u * r / OWN_ROWS);
}

fn load_units(segment: u32, tile: u32, batch: Batch, index: u32) -> Units {
    var units: Units;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        let row = locate(tile, own_row() + r * 8u + thread % LANES / ROW_LANES).row;
        let place = Place(segment_of(segment, r), row);
#if RAW
        units[r] = fetch_in_turns(place, index);
#else
        units[r] = fetch(place, batch.expert, index * ROW_LANES + thread % ROW_LANES)[0];
#end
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

fn rows_of(segment: u32, units: Units) -> Rows {
    var rows: Rows;
    @unroll for (var r = 0u; r < OWN_ROWS; r++) {
        rows[r] = packed_as(segment_of(segment, r), units[r]);
    }
    return rows;
}

// This lane's elements of each fragment at one depth of a unit. That is a constant in each call, so the choice of quads
// costs nothing. Rows that the last fragment has to spare are zero.
fn quads_at(segment: u32, rows: Rows, depth: u32) -> array<array<vec4<f16>, 2>, ROW_FRAGMENTS> {
    var quads: array<array<vec4<f16>, 2>, ROW_FRAGMENTS>;
    @unroll for (var i = 0u; i < 2 * OWN_ROWS / LANE_ROWS; i++) {
        const ROW = i / 2u * LANE_ROWS + i % LANE_ROWS;
        quads[i / 2u][i % 2u] = halves_as(segment_of(segment, ROW), rows[ROW], (2u * depth + i % 2u) / LANE_ROWS);
    }
    return quads;
}

// Each segment gets its own copy of the loop, whose loads then need no branch.
fn multiply_tile(tile: u32, batch: Batch, first: u32, last: u32) {
    switch locate(tile, 0u).segment {
#if GATED == 0
#each MATRIX
#if $_MATRIX
        case $_MATRIX: {
            multiply_as($_MATRIX, tile, batch, first, last);
        }
#end
#end
#end
        default: {
            multiply_as(0u, tile, batch, first, last);
        }
    }
}

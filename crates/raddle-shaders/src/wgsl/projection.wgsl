// What every matmul shares: how tiles of TILE_ROWS matrix rows cover its segments, and its prologue and epilogue.
//
// Without a gate, a tile lies within one segment. With one, it takes GATE_RUN rows from each segment in turn.

// A row of a segment's matrix. It may lie past the end.
struct Place {
    segment: u32,
    row: u32,
}

fn locate(tile: u32, tile_row: u32) -> Place {
#if GATED
    let run = tile_row / GATE_RUN;
    return Place(run % 2u, tile * (TILE_ROWS / 2u) + run / 2u * GATE_RUN + tile_row % GATE_RUN);
#else
    var place: Place;
#each MATRIX
    if tile >= $_FIRST_TILE {
        place = Place($_MATRIX, (tile - $_FIRST_TILE) * TILE_ROWS + tile_row);
    }
#end
    return place;
#end
}

// The RUN units from `first`. A place past the end repeats the last row.
fn fetch(place: Place, first: u32) -> array<Unit, RUN> {
    var units: array<Unit, RUN>;
    switch place.segment {
#each MATRIX
#if $_MATRIX
        case $_MATRIX: {
#else
        default: {
#end
            @unroll for (var i = 0u; i < RUN; i++) {
                units[i] = $_fetch(min(place.row, $_ROWS - 1u), first, i);
            }
        }
#end
    }
    return units;
}

fn biased(place: Place, product: f32) -> f32 {
#each BIAS
    if place.segment == $_BIAS {
        return product + $(0u, place.row);
    }
#end
    return product;
}

// Stores a result. `second` is the product with the same row of the second segment, which only a gate uses.
fn finish(token: u32, place: Place, first: f32, second: f32) {
    var rows: u32;
    var first_col: u32;
#each MATRIX
    if place.segment == $_MATRIX {
        rows = $_ROWS;
        first_col = $_FIRST_COL;
    }
#end
    if place.row < rows {
        var value = biased(place, first);
#if GATED
        value = activation(value) * biased(Place(1u, place.row), second);
#end
#if RESIDUAL
        value += residual(token, place.row);
#end
        set_out(token, first_col + place.row, value);
    }
}

// What every matmul shares: how tiles of TILE_ROWS matrix rows cover its segments, and its epilogue.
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
#each SEGMENT
    if tile >= $_FIRST_TILE {
        place = Place($_SEGMENT, (tile - $_FIRST_TILE) * TILE_ROWS + tile_row);
    }
#end
    return place;
#end
}

// Values for RESULTS neighbouring rows, one or four. Only a gate has those of a second segment, and a factor takes
// their place.
struct Results {
    first: vec4<f32>,
    second: vec4<f32>,
}

#each ADDEND
fn $_results(token: u32, row: u32) -> vec4<f32> {
#if RESULTS == 4
    return $_quad(token, row);
#else
    return vec4($(token, min(row, $_COLS - 1u)));
#end
}
#end

fn bias(place: Place) -> vec4<f32> {
#each BIAS
    if place.segment == $_BIAS {
        return $_results(0u, place.row);
    }
#end
    return vec4(0.0);
}

// The biases, and the residual or factor. They are apart from `finish` so that their loads can start early.
fn addends(token: u32, place: Place) -> Results {
    var added = Results(bias(place), vec4(0.0));
#if GATED
    added.second = bias(Place(1u, place.row));
#end
#if MODULATED
    added.second = factor_results(token, place.row);
#end
#if RESIDUAL
    added.first += residual_results(token, place.row);
#end
    return added;
}

fn finish(token: u32, place: Place, products: Results, scale: f32, added: Results) {
    var rows: u32;
    var first_col: u32;
#each SEGMENT
    if place.segment == $_SEGMENT {
        rows = $_HEIGHT;
        first_col = $_FIRST_COL;
    }
#end
    var values = products.first * scale + added.first;
#if GATED
    values = activation(values) * (products.second * scale + added.second);
#end
#if ACTIVATED
    values = activation(values);
#end
#if MODULATED
    values *= added.second;
#end
    if place.row < rows {
        set_out_quad(token, first_col + place.row, values, select(min(rows - place.row, 4u), 1u, RESULTS == 1u));
    }
}

// Adds up the SPLITS partial sums that the tiles left, and applies the epilogue, four columns to a thread.

fn partial_sum(token: u32, tile: u32, tile_row: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    @unroll for (var split = 0u; split < SPLITS; split++) {
        sum += partials_data[partial_at(split, token, tile, tile_row)];
    }
    return sum;
}

fn element(token: u32, quad: u32) {
    const TILE_COLS = TILE_ROWS / (1u + GATED);
    let tile = quad * 4u / TILE_COLS;
    let col = quad * 4u % TILE_COLS;
    let tile_row = col + GATED * (col / GATE_RUN * GATE_RUN);
    let place = locate(tile, tile_row);
    let sums = Results(partial_sum(token, tile, tile_row), partial_sum(token, tile, tile_row + GATED * GATE_RUN));
    finish(token, place, sums, partials_data[SCALES_AT + token].x, addends(token, place));
}

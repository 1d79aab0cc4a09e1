// Finds the best key of each cell.

fn element(row: u32, cell: u32) {
    if top_k_of(row) > 0u {
        var best = vec4(RULED_OUT);
        @unroll for (var quad = 0u; quad < CELL_QUADS; quad++) {
            best = max(best, keys_at(row, first_token(cell, quad)));
        }
        cells_data[row * CELLS + cell] = max(max(best.x, best.y), max(best.z, best.w));
    }
}

// Finds the best entry of each cell.

fn element(row: u32, cell: u32) {
    read_penalty(row);
    if top_k_of(row) > 0u {
        var best = Entry(RULED_OUT, 0u);
        @unroll for (var quad = 0u; quad < CELL_QUADS; quad++) {
            let keys = keys_at(row, first_token(cell, quad));
            @unroll for (var i = 0u; i < 4; i++) {
                best.token = select(best.token, first_token(cell, quad) + i, keys[i] > best.key);
                best.key = max(best.key, keys[i]);
            }
        }
        cells_data[place_of(row, cell)] = best.key;
        cells_data[place_of(row, cell) + CELLS] = best.token;
    }
}

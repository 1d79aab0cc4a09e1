// Where the splits of a matmul leave their sums, in whole tiles.

const PARTIAL_PITCH = TILES * TILE_ROWS / 4u;

fn partial_at(split: u32, token: u32, tile: u32, tile_row: u32) -> u32 {
    let row = split * TOKEN_TILES * TILE_TOKENS + token;
    return PARTIALS_AT + row * PARTIAL_PITCH + (tile * TILE_ROWS + tile_row) / 4u;
}

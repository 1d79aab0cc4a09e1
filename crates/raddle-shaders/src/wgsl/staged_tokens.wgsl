// The tokens of `matmul_slices`, from the halves that `to_halves` has made. Each is a column, and if there are only
// enough for half the columns, the others repeat them.

fn load_tokens(batch: Batch, load: u32) -> Tokens {
    let counts = LOADS % SLICES == 0u || load < LOADS;
    var tokens: Tokens;
    @unroll for (var t = 0u; t < LANE_ROWS; t++) {
        let token = t * 8u % TILE_TOKENS + thread % LANES / ROW_LANES % TILE_TOKENS;
        @unroll for (var v = 0u; v < 4; v++) {
            let turn = select(LOADS - 1u, load, counts) * 4u + v;
#if BLOCK_VECTORS
            let start = TOKENS_AT + batch.first * TOKEN_VECTORS + (turn * TILE_TOKENS + token) * ROW_LANES;
#else
            let start = token_start(batch, token) + turn * ROW_LANES;
#end
            tokens[t][v] = select(vec4(0u), staged_data[start + thread % ROW_LANES], counts);
        }
    }
    return tokens;
}

fn token_sums(token: u32, tile_row: u32) -> vec4<f32> {
    return sum_of_slices(token, tile_row);
}

// Stages `x` for tiles of dot products, a token to each workgroup. The token's scale applies the norm.

fn set_staged(at: u32, vector: vec4<u32>) {
    staged_data[at] = vector;
}

fn run(token: u32) {
    if token >= x_rows() {
        return;
    }
    var squares = 0.0;
    for (var unit = thread; unit < UNITS; unit += THREADS) {
        let share = stage(token, unit);
        store_share(TOKENS_AT + token * TOKEN_VECTORS + unit * STAGED, share);
        squares += bitcast<f32>(share.summary.z);
    }
#if NORMED
    squares = team_sum(vec4(squares)).x;
#end
    if thread == 0u {
        staged_data[SCALES_AT + token] = vec4(bitcast<u32>(norm_scale(squares)));
    }
}

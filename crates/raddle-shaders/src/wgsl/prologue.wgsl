// A matmul's norm in two factors: the weights apply before the product, and the row's scale after it.

fn weighted(quad: vec4<f32>, col: u32) -> vec4<f32> {
#if NORMED
    return quad * norm_quad(0u, col);
#else
    return quad;
#end
}

fn norm_scale(squares: f32) -> f32 {
#if NORMED
    return inverseSqrt(squares / f32(x_COLS) + EPS);
#else
    return 1.0;
#end
}

// A matmul's norm in two factors: the weights apply before the product, and the row's scale after it.

fn norm_weights(col: u32) -> vec4<f32> {
#if NORMED
    return norm_quad(0u, col);
#else
    return vec4(1.0);
#end
}

fn norm_scale(squares: f32) -> f32 {
#if NORMED
    return inverseSqrt(squares / f32(x_COLS) + EPS);
#else
    return 1.0;
#end
}

// The function of one element that a unary op or a gate applies.

fn activation(value: f32) -> f32 {
#if SILU
    // Shaders may not rely on infinities.
    return value / (1.0 + exp(min(-value, 80.0)));
#else
    return max(value, 0.0);
#end
}

// The function that a unary op or a gate applies to each element.

fn activation(value: vec4<f32>) -> vec4<f32> {
#if SILU
    // Shaders may not rely on infinities.
    return value / (1.0 + exp(min(-value, vec4(80.0))));
#else
    return max(value, vec4(0.0));
#end
}

// The function that a unary op or a gate applies to each element. ACTIVATION counts the variants of `Activation`.

fn logistic_divisor(x: vec4<f32>) -> vec4<f32> {
    // Shaders may not rely on infinities.
    return 1.0 + exp(min(-x, vec4(80.0)));
}

fn activation(x: vec4<f32>) -> vec4<f32> {
#if ACTIVATION == 0
    return x / logistic_divisor(x);
#end
#if ACTIVATION == 1
    return max(x, vec4(0.0));
#end
#if ACTIVATION == 2
    // Abramowitz and Stegun's 7.1.26 for erfc(|x| / sqrt(2)), which is within 1.5e-7.
    let t = 1.0 / (1.0 + 0.23164189 * abs(x));
    let tail = t * (0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.453152 + t * 1.0614054))));
    return max(x, vec4(0.0)) - 0.5 * abs(x) * tail * exp(-0.5 * x * x);
#end
#if ACTIVATION == 3
    return x / logistic_divisor(1.5957691 * x * (1.0 + 0.044715 * x * x));
#end
#if ACTIVATION == 4
    return 1.0 / logistic_divisor(x);
#end
#if ACTIVATION == 5
    return 2.0 * CAP / logistic_divisor(2.0 / CAP * x) - CAP;
#end
}

// Rounds `x` to halves for the matrix units, a token to each workgroup. Each row is scaled to fit their range, and
// the factor that undoes this and applies the norm is the token's scale.

const PEAK = 16384.0;

fn pack_quad(quad: vec4<f32>) -> vec2<u32> {
    return bitcast<vec2<u32>>(vec4<f16>(select(quad, quad.xzyw, CROSSED == 1u)));
}

fn run(token: u32) {
    if token >= x_rows() {
        return;
    }
    var quads: array<vec4<f32>, 2u * ROUNDS>;
    var squares = vec4(0.0);
    var magnitudes = vec4(1e-30);
    @unroll for (var i = 0u; i < 2 * ROUNDS; i++) {
        let col = (i / 2u * THREADS + thread) * 8u + i % 2u * 4u;
        let quad = x_quad(token, col);
        quads[i] = quad * norm_weights(col);
        squares += quad * quad;
        magnitudes = max(magnitudes, abs(quads[i]));
    }
    let magnitude = team_max(largest(magnitudes));
    let scale = PEAK / magnitude;
    @unroll for (var i = 0u; i < ROUNDS; i++) {
        let octet = i * THREADS + thread;
        if octet < TOKEN_VECTORS {
            let halves = vec4(pack_quad(quads[2u * i] * scale), pack_quad(quads[2u * i + 1u] * scale));
            staged_data[TOKENS_AT + token * TOKEN_VECTORS + octet] = halves;
        }
    }
#if NORMED
    squares = team_sum(vec4(total(squares)));
#end
    if thread == 0u {
        staged_data[SCALES_AT + token] = vec4(bitcast<u32>(magnitude / PEAK * norm_scale(squares.x)));
    }
}

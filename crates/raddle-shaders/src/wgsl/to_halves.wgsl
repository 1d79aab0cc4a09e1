// Rounds `x` to halves for the matrix units, a token to each workgroup. Each row is scaled to fit their range, and
// the factor that undoes this and applies the norm is the token's scale.
//
// In each of ROUNDS rounds a thread makes two vectors of four quads. If they are INTERLEAVED, every four units are
// stored as their first pairs of halves, then their second pairs, and so on. Otherwise every TAKERS units are
// stored as their first vectors, then their second, and so on.

const PEAK = 16384.0;

fn pack_quad(quad: vec4<f32>) -> vec2<u32> {
    return bitcast<vec2<u32>>(vec4<f16>(select(quad, quad.xzyw, CROSSED == 1u)));
}

#if INTERLEAVED
fn vector_at(round: u32, v: u32) -> u32 {
    return 2u * (round * THREADS + thread) + v;
}

fn column(round: u32, i: u32) -> u32 {
    return (round * THREADS + thread) / 8u * 128u + i * 32u + thread % 8u * 4u;
}

fn vector_of(pairs: array<vec2<u32>, 4>, v: u32) -> vec4<u32> {
    return vec4(pairs[0][v], pairs[1][v], pairs[2][v], pairs[3][v]);
}
#else
fn vector_at(round: u32, v: u32) -> u32 {
    let octet = (2u * round + v) * THREADS + thread;
    let within = octet % (4u * TAKERS);
    return octet - within + within % 4u * TAKERS + within / 4u;
}

fn column(round: u32, i: u32) -> u32 {
    return ((2u * round + i / 2u) * THREADS + thread) * 8u + i % 2u * 4u;
}

fn vector_of(pairs: array<vec2<u32>, 4>, v: u32) -> vec4<u32> {
    return vec4(pairs[2u * v], pairs[2u * v + 1u]);
}
#end

// With BLOCK_VECTORS, a tile's tokens take turns after so many vectors, so that it loads one stretch at a time.
fn staged_at(token: u32, vector: u32) -> u32 {
#if BLOCK_VECTORS
    let block = vector / BLOCK_VECTORS * TILE_TOKENS + token % TILE_TOKENS;
    return token / TILE_TOKENS * TILE_TOKENS * TOKEN_VECTORS + block * BLOCK_VECTORS + vector % BLOCK_VECTORS;
#else
    return token * TOKEN_VECTORS + vector;
#end
}

fn run(token: u32) {
    if token >= x_rows() {
        return;
    }
    var quads: array<vec4<f32>, 4u * ROUNDS>;
    var squares = vec4(0.0);
    var magnitudes = vec4(1e-30);
    @unroll for (var i = 0u; i < 4 * ROUNDS; i++) {
        let col = column(i / 4u, i % 4u);
        let quad = x_quad(token, col);
        quads[i] = quad * norm_weights(col);
        squares += quad * quad;
        magnitudes = max(magnitudes, abs(quads[i]));
    }
    let magnitude = team_max(largest(magnitudes));
    let scale = PEAK / magnitude;
    @unroll for (var round = 0u; round < ROUNDS; round++) {
        var pairs: array<vec2<u32>, 4>;
        @unroll for (var i = 0u; i < 4; i++) {
            pairs[i] = pack_quad(quads[4u * round + i] * scale);
        }
        @unroll for (var v = 0u; v < 2; v++) {
            if vector_at(round, v) < TOKEN_VECTORS {
                staged_data[TOKENS_AT + staged_at(token, vector_at(round, v))] = vector_of(pairs, v);
            }
        }
    }
#if NORMED
    squares = team_sum(vec4(total(squares)));
#end
    if thread == 0u {
        staged_data[SCALES_AT + token] = vec4(bitcast<u32>(magnitude / PEAK * norm_scale(squares.x)));
    }
}

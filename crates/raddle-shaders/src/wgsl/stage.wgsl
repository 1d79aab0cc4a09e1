// Turns a unit of `x` into the STAGED vectors that dot products read: its elements, as floats or as signed bytes in
// the order of a matrix's codes, and then a summary. A team shares the work.

const SHARE_QUADS = 8u / TEAM;

// One thread's part of a staged unit.
struct Share {
    vectors: array<vec4<u32>, SHARE_VECTORS>,
    // The bytes' step over 128, the sum of what they stand for, and the sum of the squares of `x`.
    summary: vec4<u32>,
}

// Adding 2^23 rounds to a whole number and leaves it in the low bits, which is quicker than converting it.
fn nearest_bytes(quad: vec4<f32>, scale: f32) -> u32 {
    let bits = bitcast<vec4<u32>>(quad * scale + (0x1p23 + 128.0));
    return (bits.x + (bits.y << 8u) + (bits.z << 16u) + (bits.w << 24u) - 0x4b000000u) ^ 0x80808080u;
}

fn stage(token: u32, unit: u32) -> Share {
    var quads: array<vec4<f32>, SHARE_QUADS>;
    var squares = vec4(0.0);
    var magnitudes = vec4(1e-30);
    @unroll for (var q = 0u; q < 8 / TEAM; q++) {
        let col = unit * UNIT + (thread % TEAM * SHARE_QUADS + q) * 4u;
        let quad = x_quad(token, col);
        quads[q] = weighted(quad, col);
        squares += quad * quad;
        magnitudes = max(magnitudes, abs(quads[q]));
    }

    var share: Share;
    var sum = 0;
    var step = 0.0;
#if INTEGER
    let magnitude = team_max(largest(magnitudes));
    step = magnitude / 127.0;
    @unroll for (var q = 0u; q < 8 / TEAM; q++) {
        let bytes = nearest_bytes(quads[q].xzyw, 127.0 / magnitude);
        share.vectors[q / 4u][q % 4u] = bytes;
        sum += dot4I8Packed(bytes, 0x01010101u);
    }
#else
    @unroll for (var q = 0u; q < 8 / TEAM; q++) {
        share.vectors[q] = bitcast<vec4<u32>>(quads[q]);
    }
#end
    let sums = team_sum(vec4(f32(sum), total(squares), 0.0, 0.0));
    share.summary = bitcast<vec4<u32>>(vec4(step / 128.0, step * sums.x, sums.y, 0.0));
    return share;
}

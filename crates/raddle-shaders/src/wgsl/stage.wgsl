// Turns a unit of `x` into the STAGED vectors that dot products read: its elements, as floats or as signed bytes, and
// then a summary. One thread does the work, or two SHARERS that are neighbours in a subgroup.

const SHARE_QUADS = 8u / SHARERS;

// One thread's part of a staged unit.
struct Share {
    vectors: array<vec4<u32>, SHARE_VECTORS>,
    // The bytes' step over 128, the sum of what they stand for, the sum of the squares of `x`, and the part of the
    // first sum that is from the second half.
    summary: vec4<u32>,
}

// Adding 2^23 rounds to a whole number and leaves it in the low bits, which is quicker than converting it.
fn nearest_bytes(quad: vec4<f32>, scale: f32) -> u32 {
    let bits = bitcast<vec4<u32>>(quad * scale + (0x1p23 + 128.0));
    return (bits.x + (bits.y << 8u) + (bits.z << 16u) + (bits.w << 24u) - 0x4b000000u) ^ 0x80808080u;
}

fn neighbours(value: f32) -> f32 {
#if SHARERS == 2
    return subgroupShuffleXor(value, 1u);
#else
    return 0.0;
#end
}

// The summary is right for the first of the sharers.
fn stage(token: u32, unit: u32) -> Share {
    let origin = source(token, unit);
    var quads: array<vec4<f32>, SHARE_QUADS>;
    var squares = vec4(0.0);
    var magnitudes = vec4(1e-30);
    @unroll for (var q = 0u; q < 8 / SHARERS; q++) {
        let col = origin.unit * UNIT + (thread % SHARERS * SHARE_QUADS + q) * 4u;
        let quad = x_quad(origin.row, col);
        quads[q] = weighted(quad, col);
        squares += quad * quad;
        magnitudes = max(magnitudes, abs(quads[q]));
    }

    var share: Share;
    var halves = vec2(0);
    var step = 0.0;
#if INTEGER
    let magnitude = max(largest(magnitudes), neighbours(largest(magnitudes)));
    step = magnitude / 127.0 * origin.weight;
    @unroll for (var q = 0u; q < 8 / SHARERS; q++) {
        let bytes = nearest_bytes(quads[q], 127.0 / magnitude);
        share.vectors[q / 4u][q % 4u] = bytes;
        halves[q / 4u] += dot4I8Packed(bytes, 0x01010101u);
    }
#else
    @unroll for (var q = 0u; q < 8 / SHARERS; q++) {
        share.vectors[q] = bitcast<vec4<u32>>(quads[q] * origin.weight);
    }
#end
    let second = f32(halves.y) + neighbours(f32(halves.x));
    let all_squares = total(squares) + neighbours(total(squares));
    share.summary = bitcast<vec4<u32>>(vec4(step / 128.0, step * (f32(halves.x) + second), all_squares, step * second));
    return share;
}

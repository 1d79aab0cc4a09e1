// Turns a unit of `x` into the STAGED vectors that dot products read: its elements, as floats or as signed bytes, and
// then a summary. One, two or four SHARERS, neighbours in a subgroup, do the work.

const SHARE_QUADS = 8u / SHARERS;

// So many sharers fill one vector, which the first of them gets.
const FILLERS = SHARERS * SHARE_VECTORS / (STAGED - 1u);

// One thread's part of a staged unit.
struct Share {
    vectors: array<vec4<u32>, SHARE_VECTORS>,
    // For the first sharer: the bytes' step over 128, the sum of what they stand for, the sum of the squares of `x`,
    // and the part of the first sum that is from the second half.
    summary: vec4<u32>,
}

// Adding 2^23 rounds to a whole number and leaves it in the low bits, which is quicker than converting it.
fn nearest_bytes(quad: vec4<f32>, scale: f32) -> u32 {
    let bits = bitcast<vec4<u32>>(quad * scale + (0x1p23 + 128.0));
    return (bits.x + (bits.y << 8u) + (bits.z << 16u) + (bits.w << 24u) - 0x4b000000u) ^ 0x80808080u;
}

fn stage(token: u32, unit: u32) -> Share {
    let origin = source(token, unit);
    var quads: array<vec4<f32>, SHARE_QUADS>;
    var squares = vec4(0.0);
    var magnitudes = vec4(1e-30);
    @unroll for (var q = 0u; q < 8 / SHARERS; q++) {
        let col = origin.unit * UNIT + (thread % SHARERS * SHARE_QUADS + q) * 4u;
        let quad = x_quad(origin.row, col);
        quads[q] = quad * norm_weights(col);
        squares += quad * quad;
        magnitudes = max(magnitudes, abs(quads[q]));
    }
    var magnitude = largest(magnitudes);
    var all_squares = total(squares);
    @unroll for (var i = 0u; i < SHARERS / 2; i++) {
        magnitude = max(magnitude, subgroupShuffleXor(magnitude, 1u << i));
        all_squares += subgroupShuffleXor(all_squares, 1u << i);
    }

    var share: Share;
    var halves = vec2(0);
#if INTEGER
    @unroll for (var q = 0u; q < 8 / SHARERS; q++) {
        share.vectors[q / 4u][q % 4u] = nearest_bytes(quads[q], 127.0 / magnitude);
    }
#if SHARERS == 4
    share.vectors[0] = vec4(share.vectors[0].xy, subgroupShuffleXor(share.vectors[0].xy, 1u));
#end
    @unroll for (var q = 0u; q < 4 * SHARE_VECTORS; q++) {
        halves[q / 4u] += dot4I8Packed(share.vectors[q / 4u][q % 4u], 0x01010101u);
    }
#if SHARERS / 2
    halves.y = subgroupShuffleXor(halves.x, SHARERS / 2u);
#end
#else
    @unroll for (var q = 0u; q < 8 / SHARERS; q++) {
        share.vectors[q] = bitcast<vec4<u32>>(quads[q] * origin.weight);
    }
#end
    let step = magnitude / 127.0 * origin.weight;
    let sums = step * vec2(f32(halves.x + halves.y), f32(halves.y));
    share.summary = bitcast<vec4<u32>>(vec4(step / 128.0, sums.x, all_squares, sums.y));
    return share;
}

// Stores a thread's share of the unit that begins at the vector `at`, through the kernel's `set_staged`.
fn store_share(at: u32, share: Share) {
    if thread % FILLERS == 0u {
        @unroll for (var v = 0u; v < SHARE_VECTORS; v++) {
            set_staged(at + thread % SHARERS / FILLERS * SHARE_VECTORS + v, share.vectors[v]);
        }
    }
    if thread % SHARERS == 0u {
        set_staged(at + STAGED - 1u, share.summary);
    }
}

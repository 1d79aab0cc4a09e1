// Decodes weights to halves in two steps, of which the second can wait until a quad is needed.
//
// If any matrix has codes, every quad is CROSSED: its elements are in the order 0, 2, 1, 3, in which one mask takes
// two neighbouring halves from a word of codes.

struct Factors {
    scale: f16,
    offset: f16,
}

struct Packed {
    // Four floats of 16 bits, or a word of codes and their mask.
    quads: array<vec2<u32>, 8>,
    // For each half of a unit of codes.
    factors: array<Factors, 2>,
}

#each MATRIX
#if $_BLOCKS
fn $_packed(unit: Unit) -> Packed {
    let codes = $_codes(unit);
    var packed: Packed;
    @unroll for (var q = 0u; q < 8; q++) {
        packed.quads[q] = vec2(codes.quads[q], codes.mask);
    }
    @unroll for (var half = 0u; half < 2; half++) {
        packed.factors[half] = Factors(f16(codes.scales[half]), f16(codes.offsets[half]));
    }
    return packed;
}

fn $_halves(quad: vec2<u32>, factors: Factors) -> vec4<f16> {
    // A code that flips the low byte of the half 9.0 makes it 9 + code / 128. The added zero keeps this in a
    // register: NVIDIA's three-way logic instruction takes one constant, and its compiler would use two instructions.
    let nines = 0x48804880u + (x_rows() >> 31u);
    let pairs = (vec2(quad.x, quad.x >> 8u) & vec2(quad.y & 0x00ff00ffu)) ^ vec2(nines);
    return fma(bitcast<vec4<f16>>(pairs) - 9.0h, vec4(factors.scale), vec4(factors.offset));
}
#else
fn $_packed(unit: Unit) -> Packed {
    var packed: Packed;
    @unroll for (var v = 0u; v < 4; v++) {
        packed.quads[2u * v] = unit.body[v].xy;
        packed.quads[2u * v + 1u] = unit.body[v].zw;
    }
    return packed;
}

fn $_halves(quad: vec2<u32>, factors: Factors) -> vec4<f16> {
#if $_BF16
    let halves = vec4<f16>(vec4(widen_bf16(quad.x), widen_bf16(quad.y)));
#else
    let halves = bitcast<vec4<f16>>(quad);
#end
    return select(halves, halves.xzyw, CROSSED == 1u);
}
#end
#end

// Reads matrices of every weight type, a unit of 32 elements at a time.
//
// The part for a matrix's layout supplies `fetch(row, first, i)` for unit `first + i`, where `first` is a multiple of
// a power of two that is above `i` and at most 8. Given apart, they let the compiler see which loads the units of such
// a run share. For a block format it also supplies `fields(unit)`. A kernel can put other work between fetching and
// decoding, to hide the loads.

// A unit as it was fetched.
struct Unit {
    index: u32,
    body: array<vec4<u32>, BODY_VECTORS>,
    tails: vec4<u32>,
    factors: u32,
    head: u32,
    rest: u32,
}

// A unit of a block format, taken apart as `layout.rs` says. Each number may have other bits beside it.
struct Fields {
    quads: array<u32, 8>,
    factors: u32,
    record: u32,
}

// The same, evaluated. Element `i` is `scales[i / 16] * code / 128 + offsets[i / 16]`, for a signed byte `code`.
struct Codes {
    quads: array<u32, 8>,
    // The bits of each word that make the codes. A reader clears the others, along with any masking of its own.
    mask: u32,
    scales: vec2<f32>,
    offsets: vec2<f32>,
}

alias Values = array<vec4<f32>, 8>;

const BYTES = 0x01010101u;

fn low_bits(word: u32, count: u32) -> u32 {
    return word & ((1u << count) - 1u);
}

// The top `count` bits of each byte.
fn top_mask(count: u32) -> u32 {
    return (256u - (256u >> count)) * BYTES;
}

// Indexing a vector by a variable would take it out of its registers.
fn pick(words: vec4<u32>, index: u32) -> u32 {
    let pair = select(words.xy, words.zw, (index & 2u) != 0u);
    return select(pair.x, pair.y, (index & 1u) != 0u);
}

fn signed_bytes(word: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn widen_bf16(pair: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(pair << 16u, pair & 0xffff0000u));
}

#each LEVELS
// The byte that each stored code stands for. Lookups in so small a table meet no bank conflict.
var<workgroup> $_levels: array<u32, 16>;

fn $_load_levels() {
    for (var code = thread; code < 16u; code += THREADS) {
        $_levels[code ^ 8u] = (pick($_LEVELS, code / 4u) >> (code % 4u * 8u)) & 255u;
    }
    workgroupBarrier();
}

fn $_look_up(quad: u32) -> u32 {
    let codes = (vec4(quad) >> vec4(4u, 12u, 20u, 28u)) & vec4(15u);
    return $_levels[codes.x] + ($_levels[codes.y] << 8u) + ($_levels[codes.z] << 16u) + ($_levels[codes.w] << 24u);
}
#end

#each MATRIX
#if $_BLOCKS
fn $_codes(unit: Unit) -> Codes {
    let fields = $_fields(unit);
    var codes: Codes;
#if $_TABLE
    const BITS = 8u;
    @unroll for (var q = 0u; q < 8; q++) {
        codes.quads[q] = $_look_up(fields.quads[q]);
    }
#else
    const BITS = $_BITS;
    codes.quads = fields.quads;
#end
    codes.mask = top_mask(BITS);

    let factors = unpack2x16float(fields.factors);
#if $_EXPONENT
    // The two smallest powers are subnormal, which shaders may take for zero anyway.
    let d = bitcast<f32>((max(fields.factors & 255u, 1u) - 1u) << 23u);
#else
    let d = factors.x;
#end
    @unroll for (var half = 0u; half < 2; half++) {
        let numbers = fields.record >> (half * ($_UNIT_GROUPS - 1u) * ($_SCALE_BITS + $_MIN_BITS));
        codes.scales[half] = d * f32(1u << (BITS - 1u));
#if $_SCALE_BITS
        codes.scales[half] *= f32(low_bits(numbers, $_SCALE_BITS)) - $_SCALE_ZERO;
#end
#if $_OFFSETS
        codes.offsets[half] = codes.scales[half] * $_IMBALANCE;
#end
#if $_BLOCK_OFFSET
        codes.offsets[half] += factors.y;
#end
#if $_MIN_BITS
        codes.offsets[half] -= factors.y * f32(low_bits(numbers >> $_SCALE_BITS, $_MIN_BITS));
#end
    }
    return codes;
}
#end

fn $_values(unit: Unit) -> Values {
    var values: Values;
#if $_BLOCKS
    let codes = $_codes(unit);
    @unroll for (var q = 0u; q < 8; q++) {
        values[q] = signed_bytes(codes.quads[q] & codes.mask) * (codes.scales[q / 4u] / 128.0) + codes.offsets[q / 4u];
    }
#else
    @unroll for (var q = 0u; q < 8; q++) {
#if $_BITS == 32
        values[q] = bitcast<vec4<f32>>(unit.body[q]);
#else
        let pairs = vec2(unit.body[q / 2u][q % 2u * 2u], unit.body[q / 2u][q % 2u * 2u + 1u]);
#if $_BF16
        values[q] = vec4(widen_bf16(pairs.x), widen_bf16(pairs.y));
#else
        values[q] = vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
#end
#end
    }
#end
    return values;
}
#end

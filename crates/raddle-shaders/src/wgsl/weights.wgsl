// Reads matrices of every weight type, a unit of 32 elements at a time. `layout.rs` describes their memory.
//
// Fetching only loads and decoding only computes, so a kernel can put other work between the two.

// A unit as it lies in memory.
struct Unit {
    index: u32,
    body: array<vec4<u32>, BODY_VECTORS>,
    tails: vec4<u32>,
    scales: vec4<u32>,
}

// A unit of a block format. Element `i` is `scales[i / 16] * code / 128 + offset`, for a signed byte `code`.
struct Codes {
    // The bytes of each word are elements 0, 2, 1 and 3 of a quad, so that one mask gives two neighbouring halves.
    quads: array<u32, 8>,
    // The bits of each word that make the codes. A reader clears the others, along with any masking of its own.
    mask: u32,
    scales: vec2<f32>,
    offset: f32,
}

alias Values = array<vec4<f32>, 8>;

// Moves the bit at `source` to `destination`.
fn shifted(word: u32, source: u32, destination: u32) -> u32 {
    return (word >> (max(source, destination) - destination)) << (max(source, destination) - source);
}

fn join_nibbles(high: u32, low: u32) -> u32 {
    return (high & 0xf0f0f0f0u) | (low & 0x0f0f0f0fu);
}

fn signed_byte(word: u32, byte: u32) -> f32 {
    return f32(bitcast<i32>(word << (24u - 8u * byte)) >> 24u);
}

fn widen_bf16(pair: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(pair << 16u, pair & 0xffff0000u));
}

#each MATRIX
#if $_PACKED
// Unit `first + i`, where `first` is a multiple of a power of two that is above `i` and at most 8. Given apart, they
// let the compiler see that the units of such a run share their scales.
fn $_fetch(row: u32, first: u32, i: u32) -> Unit {
    let group = row / GROUP_ROWS * $_GROUP_VECTORS;
    let lane = row % GROUP_ROWS;
    let pair = (first / 2u + i / 2u) * GROUP_ROWS + lane;
    var unit: Unit;
    unit.index = first + i;
    @unroll for (var v = 0u; v < $_VECTORS; v++) {
        unit.body[v] = $_data[group + (unit.index * $_VECTORS + v) * GROUP_ROWS + lane];
    }
#if $_TAIL_BITS == 1
    let word = unit.index * GROUP_ROWS + lane;
    unit.tails.x = $_data[group + $_TAILS + word / 4u][word % 4u];
#end
#if $_TAIL_BITS == 2
    unit.tails = $_data[group + $_TAILS + pair];
#end
#if $_PAIR_SCALES
    unit.scales.x = $_data[group + $_PAIR_SCALES + pair / 4u][pair % 4u];
#end
#if $_GROUP_SCALES
    unit.scales.y = $_data[group + $_BLOCK_SCALES + first / $_BLOCK_UNITS][lane / 2u];
    unit.scales.z = lane % 2u;
#end
#if $_MINS
    unit.scales = $_data[group + $_BLOCK_SCALES + first / $_BLOCK_UNITS * GROUP_ROWS + lane];
#end
    return unit;
}
#else
fn $_bits(row: u32, col: u32) -> u32 {
    const PER_WORD = 32u / $_BITS;
    let at = row * $_STRIDE + $_FIRST + min(col, $_COLS - 1u);
    let word = $_data[at / PER_WORD / 4u][at / PER_WORD % 4u];
    return select(0u, extractBits(word, at % PER_WORD * $_BITS, $_BITS), col < $_COLS);
}

// Gathers unit `first + i` from plain rows of floats, which need no alignment.
fn $_fetch(row: u32, first: u32, i: u32) -> Unit {
    var unit: Unit;
    @unroll for (var e = 0u; e < UNIT; e++) {
        const BIT = e * $_BITS;
        unit.body[BIT / 128u][BIT / 32u % 4u] |= $_bits(row, (first + i) * UNIT + e) << (BIT % 32u);
    }
    return unit;
}
#end

#if $_BLOCKS
fn $_codes(unit: Unit) -> Codes {
    let odd = unit.index % 2u == 1u;
    var codes: Codes;
    codes.mask = (256u - (256u >> $_BITS)) * 0x01010101u;
    @unroll for (var q = 0u; q < 8; q++) {
#if $_BITS == 8
        codes.quads[q] = unit.body[q / 4u][q % 4u];
#else
        codes.quads[q] = unit.body[0][q / 2u] << (q % 2u * 4u);
#end
#if $_TAIL_BITS == 1
        codes.quads[q] = join_nibbles(codes.quads[q], shifted(unit.tails.x, q, 3u));
#end
#if $_TAIL_BITS == 2
        let tails = select(unit.tails.xy, unit.tails.zw, odd)[q / 4u];
        codes.quads[q] = join_nibbles(codes.quads[q], shifted(tails, q % 4u * 2u, 2u));
#end
    }

    const HALF_RANGE = f32(1u << ($_BITS - 1u));
    let halves = unpack2x16float(unit.scales.x);
#if $_MINS
    let group = unit.index % 8u;
    let byte = select(unit.scales.y, unit.scales.z, group >= 4u) >> (group % 4u * 8u);
    let minimum = ((unit.scales.w >> (group * 4u)) & 15u) | ((byte >> 2u) & 48u);
    codes.scales = vec2(halves.x * HALF_RANGE * f32(byte & 63u));
    codes.offset = codes.scales.x - halves.y * f32(minimum);
#else
#if $_GROUP_SCALES
    let block = unpack2x16float(unit.scales.y >> (unit.scales.z * 16u)).x;
    let bytes = select(unit.scales.x, unit.scales.x >> 16u, odd);
    codes.scales = block * HALF_RANGE * vec2(signed_byte(bytes, 0u), signed_byte(bytes, 1u));
#else
    codes.scales = vec2(select(halves.x, halves.y, odd) * HALF_RANGE);
#end
#end
    return codes;
}
#end

fn $_values(unit: Unit) -> Values {
    var values: Values;
#if $_BLOCKS
    let codes = $_codes(unit);
    @unroll for (var q = 0u; q < 8; q++) {
        let word = codes.quads[q] & codes.mask;
        let quad = vec4(signed_byte(word, 0u), signed_byte(word, 2u), signed_byte(word, 1u), signed_byte(word, 3u));
        values[q] = quad * (codes.scales[q / 4u] / 128.0) + codes.offset;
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

// The cosines and sines of `position * frequency`.
//
// Vulkan promises `sin` and `cos` only on [-pi, pi], and there only to 11 bits. Compilers may also reorder float
// arithmetic, which undoes a compensated subtraction. So the angle is reduced in integers, and then put in a series.

// The binary fraction of 1 / (2 pi), after 64 zeros.
const TURNS_PER_RADIAN = array(0u, 0u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);

fn turn_bits(first: u32) -> u32 {
    var words = TURNS_PER_RADIAN;
    let shift = first % 32u;
    return (words[first / 32u] << shift) | ((words[first / 32u + 1u] >> 1u) >> (31u - shift));
}

// The part of a turn that `angle` leaves over, in units of 2^-32.
fn turn_fraction(angle: f32) -> u32 {
    let bits = bitcast<u32>(angle);
    let exponent = extractBits(bits, 23u, 8u);
    // The angle is mantissa * 2^(exponent - 150), so the bits before `first` make whole turns.
    if exponent + 64u < 150u {
        return 0u;
    }
    let mantissa = extractBits(bits, 0u, 23u) | 0x800000u;
    let first = exponent + 64u - 150u;
    let carry = u32(f32(mantissa) * f32(turn_bits(first + 32u)) * 0x1p-32f);
    let fraction = mantissa * turn_bits(first) + carry;
    return select(fraction, 0u - fraction, angle < 0.0);
}

fn element(row: u32, pair: u32) {
    let fraction = turn_fraction(f32(positions_data[row]) * frequencies(0u, pair));
    let quarter = (fraction + (1u << 29u)) >> 30u;
    let x = f32(bitcast<i32>(fraction - (quarter << 30u))) * (6.283185307179586 * 0x1p-32);
    let s = x * x;
    let sine = x * (1.0 - s / 6.0 * (1.0 - s / 20.0 * (1.0 - s / 42.0 * (1.0 - s / 72.0))));
    let cosine = 1.0 - s / 2.0 * (1.0 - s / 12.0 * (1.0 - s / 30.0 * (1.0 - s / 56.0)));
    let odd = select(vec2(cosine, sine), vec2(-sine, cosine), quarter % 2u == 1u);
    let rotated = select(odd, -odd, quarter >= 2u);
    set_out(row, pair, rotated.x);
    set_out(row, WIDTH + pair, rotated.y);
}

// Decodes units for dot products, which are INTEGER ones where every matrix has codes and the device has them.

#if INTEGER
alias Decoded = Codes;

fn dot16(codes: vec4<u32>, bytes: vec4<u32>) -> i32 {
    return dot4I8Packed(codes.x, bytes.x) + dot4I8Packed(codes.y, bytes.y) + dot4I8Packed(codes.z, bytes.z)
        + dot4I8Packed(codes.w, bytes.w);
}

fn half_of(codes: Codes, half: u32) -> vec4<u32> {
    let q = codes.quads;
    return select(vec4(q[0], q[1], q[2], q[3]), vec4(q[4], q[5], q[6], q[7]), half == 1u) & vec4(codes.mask);
}

fn add_unit_dot(earlier: f32, codes: Codes, staged: array<vec4<u32>, STAGED>) -> f32 {
    let low = dot16(half_of(codes, 0u), staged[0]);
    let high = dot16(half_of(codes, 1u), staged[1]);
    let summary = bitcast<vec4<f32>>(staged[2]);
#if SPLIT_SCALES
    var sum = earlier + summary.x * (codes.scales.x * f32(low) + codes.scales.y * f32(high));
#else
    var sum = earlier + summary.x * codes.scales.x * f32(low + high);
#end
#if OFFSETS
    sum += summary.y * codes.offsets.x;
#end
#if SPLIT_OFFSETS
    sum += summary.w * (codes.offsets.y - codes.offsets.x);
#end
    return sum;
}
#else
alias Decoded = Values;
#end

fn decode(segment: u32, unit: Unit) -> Decoded {
#if INTEGER
#each ODD_TYPE
    if segment == $_MATRIX {
        return $_codes(unit);
    }
#end
    return matrix_0_codes(unit);
#else
#each ODD_TYPE
    if segment == $_MATRIX {
        return $_values(unit);
    }
#end
    return matrix_0_values(unit);
#end
}

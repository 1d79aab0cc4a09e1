// Multiplies the fragments that `left_of` and `right_of` make, and those that they make as written. Each lane then
// writes 1 if its part of the two results is the same, and 0 if not. Each is multiplied by a loaded partner: between
// the two of them, a wrong order along the sum would cancel.

const QUADS = SIDE * SIDE_QUADS;

var<workgroup> products: array<vec4<f32>, 2u * QUADS>;

// Small whole numbers in no pattern, whose products and sums are exact.
fn numbers(index: u32) -> vec4<f16> {
    let seeds = vec4(1u, 2u, 3u, 4u) + 4u * (4u * thread + index);
    return vec4<f16>((seeds * seeds * 0x9e3779b1u) >> vec4(26u));
}

fn run(group: u32) {
    let left = loaded_left(numbers(0u), numbers(1u));
    let right = loaded_right(numbers(2u), numbers(3u));
    let by_left = coopMultiplyAdd(left_of(numbers(0u), numbers(1u)), right, Sum());
    let made = coopMultiplyAdd(left, right_of(numbers(2u), numbers(3u)), by_left);
    let loaded = coopMultiplyAdd(left, right, coopMultiplyAdd(left, right, Sum()));
    coopStoreT(made, &products[0], SIDE_QUADS);
    coopStoreT(loaded, &products[QUADS], SIDE_QUADS);
    workgroupBarrier();
    var agree = true;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        agree = agree && all(products[quad] == products[QUADS + quad]);
    }
    verdicts_data[thread] = u32(agree);
}

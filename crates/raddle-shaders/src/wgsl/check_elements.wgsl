// Multiplies the fragments that `left_of` and `right_of` make, and those that they make as written. Each lane then
// writes 1 if its part of the two products is the same, and 0 if not.

const QUADS = SIDE * SIDE_QUADS;

var<workgroup> products: array<vec4<f32>, 2u * QUADS>;

// Small whole numbers in no pattern, whose products and sums are exact.
fn numbers(index: u32) -> vec4<f16> {
    let seeds = vec4(1u, 2u, 3u, 4u) + 4u * (4u * thread + index);
    return vec4<f16>((seeds * seeds * 0x9e3779b1u) >> vec4(26u));
}

fn run(group: u32) {
    let made = coopMultiplyAdd(left_of(numbers(0u), numbers(1u)), right_of(numbers(2u), numbers(3u)), Sum());
    let loaded = coopMultiplyAdd(loaded_left(numbers(0u), numbers(1u)), loaded_right(numbers(2u), numbers(3u)), Sum());
    coopStoreT(made, &products[0], SIDE_QUADS);
    coopStoreT(loaded, &products[QUADS], SIDE_QUADS);
    workgroupBarrier();
    var agree = true;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        agree = agree && all(products[quad] == products[QUADS + quad]);
    }
    verdicts_data[thread] = u32(agree);
}

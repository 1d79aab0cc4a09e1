// Chooses one row's experts in each workgroup. An expert's place is the number of those that beat it, so that no
// choice waits for the one before.

const QUADS = (logits_COLS + 3u) / 4u;

var<workgroup> ranks: array<vec4<u32>, QUADS>;

// Integers in the order of the numbers, with NaN at zero. Shaders may not rely on comparisons with NaN.
fn rank(values: vec4<f32>) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    let size = bits & vec4(0x7fffffffu);
    let ordered = select(0x80000000u - size, 0x80000000u + size, bits == size);
    return select(ordered, vec4(0u), size > vec4(0x7f800000u));
}

fn run(row: u32) {
    if row >= logits_rows() {
        return;
    }
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        let exists = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(logits_COLS);
        ranks[quad] = select(vec4(0u), rank(logits_quad(row, 4u * quad)), exists);
    }
    workgroupBarrier();
    for (var expert = thread; expert < logits_COLS; expert += THREADS) {
        let own = vec4(ranks[expert / 4u][expert % 4u]);
        var beaten = vec4(0u);
        for (var quad = 0u; quad < QUADS; quad++) {
            let is_earlier = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(expert);
            beaten += vec4<u32>(ranks[quad] + vec4<u32>(is_earlier) > own);
        }
        let place = beaten.x + beaten.y + beaten.z + beaten.w;
        if place < COUNT {
            choices_data[row * COUNT + place] = expert;
        }
    }
}

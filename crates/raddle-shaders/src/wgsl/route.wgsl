// Chooses each row's experts. An expert's place is the number of those that beat it, so that no choice waits for the
// one before. A team counts them, and a row's experts are shared out among PANELS workgroups.

const QUADS = (logits_COLS + 3u) / 4u;

var<workgroup> ranks: array<vec4<u32>, QUADS>;

// Integers in the order of the numbers, with NaN at zero. Shaders may not rely on comparisons with NaN.
fn rank(values: vec4<f32>) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(values);
    let size = bits & vec4(0x7fffffffu);
    let ordered = select(0x80000000u - size, 0x80000000u + size, bits == size);
    return select(ordered, vec4(0u), size > vec4(0x7f800000u));
}

fn run(group: u32) {
    let row = group / PANELS;
    if row >= logits_rows() {
        return;
    }
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        let exists = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(logits_COLS);
        ranks[quad] = select(vec4(0u), rank(logits_quad(row, 4u * quad)), exists);
    }
    workgroupBarrier();
    let expert = (group % PANELS * THREADS + thread) / TEAM;
    let own = vec4(ranks[min(expert / 4u, QUADS - 1u)][expert % 4u]);
    var beaten = vec4(0u);
    @rolled for (var bunch = 0u; bunch < BUNCHES; bunch++) {
        @unroll for (var i = 0u; i < BUNCH; i++) {
            let quad = (bunch * BUNCH + i) * TEAM + thread % TEAM;
            let is_earlier = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(expert);
            let beats = ranks[min(quad, QUADS - 1u)] + vec4<u32>(is_earlier) > own;
            beaten += vec4<u32>(beats & vec4(quad < QUADS));
        }
    }
    let place = u32(team_sum(vec4(total(vec4<f32>(beaten)))).x);
    if place < COUNT && expert < logits_COLS && thread % TEAM == 0u {
        choices_data[row * COUNT + place] = expert;
    }
}

// Makes fragments of the halves that each lane holds, four pairs of them in the order of its rows.
//
// ROW_LANES neighbouring lanes share LANE_ROWS rows, eight apart, and take turns along each, a pair at a time. That is
// how NVIDIA's matrix units hold them, so there a backend can replace `left_of` and `right_of` by no work at all. As
// written, they go through workgroup memory, and the whole workgroup must call together.

const ROW_LANES = LANES / 8u;
const LANE_PAIRS = 4u / LANE_ROWS;

var<workgroup> elements: array<vec2<f16>, 4u * THREADS>;

// Stores the subgroup's fragment row by row, and gives its start.
fn store_pairs(first: vec4<f16>, second: vec4<f16>) -> u32 {
    let pairs = array(first.xy, first.zw, second.xy, second.zw);
    let start = thread / LANES * LANES * 4u;
    workgroupBarrier();
    @unroll for (var i = 0u; i < 4; i++) {
        let row = i / LANE_PAIRS * 8u + thread % LANES / ROW_LANES;
        elements[start + row * (SIDE / 2u) + i % LANE_PAIRS * ROW_LANES + thread % ROW_LANES] = pairs[i];
    }
    workgroupBarrier();
    return start;
}

fn loaded_left(first: vec4<f16>, second: vec4<f16>) -> Left {
    let start = store_pairs(first, second);
    return coopLoadT<Left>(&elements[start], SIDE / 2u);
}

fn loaded_right(first: vec4<f16>, second: vec4<f16>) -> Right {
    let start = store_pairs(first, second);
    return coopLoad<Right>(&elements[start], SIDE / 2u);
}

fn left_of(first: vec4<f16>, second: vec4<f16>) -> Left {
    return loaded_left(first, second);
}

fn right_of(first: vec4<f16>, second: vec4<f16>) -> Right {
    return loaded_right(first, second);
}

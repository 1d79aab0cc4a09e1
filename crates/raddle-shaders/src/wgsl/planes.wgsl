// Addresses in the home layout, which `layout.rs` describes.

struct Plane {
    start: u32,
    bits: u32,
    span: u32,
    cover: u32,
}

// Where a unit's item begins in a word.
fn item_shift(plane: Plane, unit: u32) -> u32 {
    return unit / plane.span * plane.bits % 32u;
}

#each GROUP_VECTORS
// The index of vector `v` of the item of unit `first + i`.
fn $_vector_at(plane: Plane, row: u32, first: u32, i: u32, v: u32) -> u32 {
    let cell = (first / plane.cover + i / plane.cover) * max(plane.bits / 128u, 1u) + v;
    return $_START + row / $_GROUP_ROWS * $_GROUP_VECTORS + plane.start + cell * $_GROUP_ROWS + row % $_GROUP_ROWS;
}

// The index of the vector that has the item's word, as its element `row % 4`.
fn $_word_at(plane: Plane, row: u32, first: u32, i: u32) -> u32 {
    let cell = first / plane.cover + i / plane.cover;
    let within = cell * ($_GROUP_ROWS / 4u) + row % $_GROUP_ROWS / 4u;
    return $_START + row / $_GROUP_ROWS * $_GROUP_VECTORS + plane.start + within;
}
#end

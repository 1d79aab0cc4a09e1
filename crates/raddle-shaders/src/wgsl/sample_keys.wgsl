// Logits as keys: integers in the same order. Shaders may not rely on comparisons with NaN or infinity.
//
// A row's quads are dealt out in turn to CELLS cells of CELL_QUADS each. So neighbouring threads read neighbouring
// quads, and the likely tokens, which crowd together in a vocabulary, fall into different cells.

// The key of minus infinity, and of the columns past the end.
const RULED_OUT = 0u;
// The key of NaN and of plus infinity.
const SPOILED = 0xffffffffu;

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;

struct Entry {
    key: u32,
    token: u32,
}

fn precedes(a: Entry, b: Entry) -> bool {
    return (a.key > b.key) | ((a.key == b.key) & (a.token < b.token));
}

// Where `cells` has the key of a cell's best entry. Its token is CELLS further on.
fn place_of(row: u32, cell: u32) -> u32 {
    return 2u * row * CELLS + cell;
}

fn top_k_of(row: u32) -> u32 {
    return u32(clamp(draws(row, 0u), 0.0, f32(MAX_TOP_K)));
}

fn first_token(cell: u32, quad: u32) -> u32 {
    return 4u * (quad * CELLS + cell);
}

// The keys of the four tokens from `first`.
fn keys_at(row: u32, first: u32) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(logits_quad(row, first));
    let size = bits & vec4(~SIGN);
    var keys = select(SIGN + size, SIGN - size, bits != size);
    keys = select(keys, vec4(SPOILED), size >= vec4(INFINITY));
    keys = select(keys, vec4(RULED_OUT), bits == vec4(SIGN | INFINITY));
    return select(vec4(RULED_OUT), keys, first + vec4(0u, 1u, 2u, 3u) < vec4(logits_COLS));
}

fn logit_of(key: u32) -> f32 {
    return bitcast<f32>(select((SIGN - key) | SIGN, key - SIGN, key >= SIGN));
}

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

#if PENALIZES
// The row's: the bits of its repetition and presence penalties, its row of marks and its row of the table.
var<private> penalty: vec4<u32>;

// The bits of four logits after the penalty.
fn penalized(logits: vec4<f32>, first: u32) -> vec4<u32> {
    let bits = bitcast<vec4<u32>>(logits);
    if penalty.z >= history_rows() {
        return bits;
    }
    let word = history_data[penalty.z * history_COLS + min(first / MARKS_PER_WORD, history_COLS - 1u)];
    let marks = (vec4(word >> (first % MARKS_PER_WORD * 2u)) >> vec4(0u, 2u, 4u, 6u)) & vec4(3u);
    let recent = select(-1.0, table(min(penalty.w, table_rows() - 1u), 0u), penalty.w < table_rows());
    let is_replied = (marks >= vec4(2u)) | (vec4<f32>(first + vec4(0u, 1u, 2u, 3u)) == vec4(floor(recent)));
    let repetition = bitcast<f32>(penalty.x);
    let scaled = select(logits * repetition, logits / repetition, logits > vec4(0.0));
    let lowered = select(scaled, scaled - bitcast<f32>(penalty.y), is_replied);
    let changes = (is_replied | (marks != vec4(0u))) & ((bits & vec4(~SIGN)) < vec4(INFINITY));
    return select(bits, bitcast<vec4<u32>>(lowered), changes);
}
#end

// Comes before `keys_at` for the row. It is beside the first read of `draws`, since both may cross the bus.
fn read_penalty(row: u32) {
#if PENALIZES
    penalty = penalties_data[row];
#end
}

// The keys of the four tokens from `first`.
fn keys_at(row: u32, first: u32) -> vec4<u32> {
#if PENALIZES
    let bits = penalized(logits_quad(row, first), first);
#else
    let bits = bitcast<vec4<u32>>(logits_quad(row, first));
#end
    let size = bits & vec4(~SIGN);
    var keys = select(SIGN + size, SIGN - size, bits != size);
    keys = select(keys, vec4(SPOILED), size >= vec4(INFINITY));
    keys = select(keys, vec4(RULED_OUT), bits == vec4(SIGN | INFINITY));
    return select(vec4(RULED_OUT), keys, first + vec4(0u, 1u, 2u, 3u) < vec4(logits_COLS));
}

fn logit_of(key: u32) -> f32 {
    return bitcast<f32>(select((SIGN - key) | SIGN, key - SIGN, key >= SIGN));
}

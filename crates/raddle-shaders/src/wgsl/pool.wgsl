// The layout of a KV pool, and reading it. A page has a part for each head: the keys of its slots and then their
// values, HEAD_DIM elements in a row.
//
// Elements are halves, unless the pool has CODES. Then they are bytes in excess of 128, and the part ends with a word
// for each block of each slot: the scale of the keys, and that of the values.

const NO_PAGE = 0xffffffffu;
const KEY = 0u;
const VALUE = 1u;
const OCTETS = (HEAD_DIM + 7u) / 8u;
#if CODES
const HEAD_WORDS = HEAD_DIM / 4u;
const PART_WORDS = PAGE_TOKENS * (2u * HEAD_WORDS + OCTETS / 4u);
#else
const HEAD_WORDS = HEAD_DIM / 2u;
const PART_WORDS = PAGE_TOKENS * 2u * HEAD_WORDS;
#end

// Eight neighbouring elements of a head.
alias Octet = array<vec4<f32>, 2>;
// The same as they are stored: four words of halves, or two of codes and the one with their scale.
alias Stored = vec4<u32>;

// The row of the pool that holds a position, or NO_PAGE.
fn page_of(sequence: u32, position: u32) -> u32 {
    let column = position / PAGE_TOKENS;
    // Clamping, rather than a branch, lets the load start before the live rows are known.
    let page = pages_data[min(sequence, pages_ROWS - 1u) * pages_COLS + min(column, pages_COLS - 1u)];
    let listed = sequence < pages_rows() && column < pages_COLS;
    return select(NO_PAGE, page - FIRST_PAGE, listed && page >= FIRST_PAGE && page - FIRST_PAGE < pool_rows());
}

// The first word of a position's KEY or VALUE.
fn word_of(page: u32, head: u32, kind: u32, position: u32) -> u32 {
    return (page * KV_HEADS + head) * PART_WORDS + (kind * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_WORDS;
}

#if CODES
fn scales_of(page: u32, head: u32, position: u32, octet: u32) -> u32 {
    return word_of(page, head, 2u, 0u) + position % PAGE_TOKENS * (OCTETS / 4u) + octet / 4u;
}
#end

#if VECTORS
fn vector_of(page: u32, head: u32, kind: u32, position: u32) -> u32 {
    return (((page * KV_HEADS + head) * 2u + kind) * PAGE_TOKENS + position % PAGE_TOKENS) * OCTETS;
}
#end

// Elements past the end of the head repeat earlier ones.
fn pool_octet(page: u32, head: u32, kind: u32, position: u32, wanted: u32) -> Stored {
    let octet = min(wanted, OCTETS - 1u);
#if VECTORS
    return pool_data[vector_of(page, head, kind, position) + octet];
#else
    let first = word_of(page, head, kind, position);
#if CODES
    let at = first + 2u * octet;
    return vec4(pool_data[at], pool_data[at + 1u], pool_data[scales_of(page, head, position, octet)], 0u);
#else
    let at = first + min(4u * octet + vec4(0u, 1u, 2u, 3u), vec4(HEAD_WORDS - 1u));
    return vec4(pool_data[at.x], pool_data[at.y], pool_data[at.z], pool_data[at.w]);
#end
#end
}

fn widen(halves: vec4<u32>) -> Octet {
    return Octet(
        vec4(unpack2x16float(halves.x), unpack2x16float(halves.y)),
        vec4(unpack2x16float(halves.z), unpack2x16float(halves.w)),
    );
}

// The codes as halves in excess of 1152. A byte under these bits is a half of 1024 more, which is quicker than
// converting an integer. So a word's first two elements are its even bytes.
fn raised_codes(stored: Stored) -> vec4<u32> {
    return ((stored.xxyy >> vec4(0u, 8u, 0u, 8u)) & vec4(0x00ff00ffu)) | vec4(0x64006400u);
}

fn decode(stored: Stored, kind: u32) -> Octet {
#if CODES
    let raised = widen(raised_codes(stored));
    let scale = unpack2x16float(stored.z)[kind];
    return Octet(raised[0] * scale - 1152.0 * scale, raised[1] * scale - 1152.0 * scale);
#else
    return widen(stored);
#end
}

// `pack2x16float` may round either way, so the nearest half is found first.
fn nearest_halves(pair: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(clamp(pair, vec2(-65504.0), vec2(65504.0)));
    let rounded = (bits + 0xfffu + ((bits >> vec2(13u)) & vec2(1u))) & vec2(~0x1fffu);
    return pack2x16float(bitcast<vec2<f32>>(rounded));
}

fn narrow(octet: Octet) -> vec4<u32> {
    return vec4(
        nearest_halves(octet[0].xy),
        nearest_halves(octet[0].zw),
        nearest_halves(octet[1].xy),
        nearest_halves(octet[1].zw),
    );
}

fn halves_of(stored: Stored, kind: u32) -> vec4<u32> {
#if CODES == 0
    return stored;
#else
#if DECODES_HALVES
    let raised = raised_codes(stored);
    let scale = bitcast<vec2<f16>>(stored.z)[kind];
    let low = (bitcast<vec4<f16>>(raised.xy) - 1152.0) * scale;
    let high = (bitcast<vec4<f16>>(raised.zw) - 1152.0) * scale;
    return vec4(bitcast<vec2<u32>>(low), bitcast<vec2<u32>>(high));
#else
    let x = decode(stored, kind);
    return vec4(pack2x16float(x[0].xy), pack2x16float(x[0].zw), pack2x16float(x[1].xy), pack2x16float(x[1].zw));
#end
#end
}

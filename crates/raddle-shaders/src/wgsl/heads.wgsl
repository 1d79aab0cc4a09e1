// Reads the heads of queries, keys and values, normalised and rotated where they are NORMED and ROTATED.
//
// Each function gives the four elements from `col`, a multiple of 4, with zeros past the end of the head.

// The two elements of a quad that an even column begins.
fn half_of(quad: vec4<f32>, col: u32) -> vec2<f32> {
    return select(quad.xy, quad.zw, col % 4u == 2u);
}

#each NORMED
fn $_raw(token: u32, head: u32, col: u32) -> vec4<f32> {
    let start = head * HEAD_DIM;
    let cols = col + vec4(0u, 1u, 2u, 3u);
#if WHOLE_OCTETS
    let quad = $_quad(token, start + col);
#else
    let at = start + min(cols, vec4(HEAD_DIM - 1u));
    let quad = vec4($(token, at.x), $(token, at.y), $(token, at.z), $(token, at.w));
#end
    return select(vec4(0.0), quad, cols < vec4(HEAD_DIM));
}

fn $_weighted(token: u32, head: u32, col: u32) -> vec4<f32> {
#if $_NORMED
    return $_raw(token, head, col) * $_norm_quad(0u, col);
#else
    return $_raw(token, head, col);
#end
}

// All but the norm's factor, which is the same for both elements of a pair and so can come last.
fn $_turned(token: u32, head: u32, col: u32) -> vec4<f32> {
    let own = $_weighted(token, head, col);
#if $_ROTATED
    const PAIRS = table_COLS / 2u;
#if HALVES
    let pair = col % PAIRS;
    let other = $_weighted(token, head, select(pair, pair + PAIRS, col < PAIRS)) * select(1.0, -1.0, col < PAIRS);
    let turned = own * table_quad(token, pair) + other * table_quad(token, PAIRS + pair);
#else
    let pair = col / 2u % PAIRS;
    let cosines = half_of(table_quad(token, pair / 4u * 4u), pair);
    let sines = half_of(table_quad(token, PAIRS + pair / 4u * 4u), pair);
    let turned = own * cosines.xxyy + vec4(-own.y, own.x, -own.w, own.z) * sines.xxyy;
#end
    return select(own, turned, col < table_COLS);
#else
    return own;
#end
}

#if $_NORMED
// The norm's factor, from the sum of the head's squares.
fn $_factor(squares: f32) -> f32 {
    return inverseSqrt(squares / f32(HEAD_DIM) + $_EPS);
}
#end
#end

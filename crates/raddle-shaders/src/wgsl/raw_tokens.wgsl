// The tokens of `matmul_slices`, straight from `x`, for matrices of floats. That spares a launch, but no row can then
// be scaled by its largest element. So a token takes two columns, one for its small elements and one for its large,
// with fixed factors that give all from 2^-31 to 2^28 the full precision of halves.
//
// The lanes that share a row take its vectors in turn, and not a unit each, so that they read `x` side by side.

const LEAST_LARGE = 0.25;
const SMALL_FACTOR = 0x1p17;
const LARGE_FACTOR = 0x1p-12;

// Of the elements that this lane has loaded, and then of each slice's.
var<private> squares: f32;
var<workgroup> slice_squares: array<f32, SLICES * TILE_TOKENS>;

// Which of a row's vectors of a load this lane takes in a turn.
fn own_vector(turn: u32) -> u32 {
    return turn * ROW_LANES + thread % ROW_LANES;
}

fn fetch_in_turns(place: Place, load: u32) -> Unit {
    var unit: Unit;
#each MATRIX
    if place.segment == $_MATRIX {
        let row = select(min(place.row, $_ROWS - 1u), place.row, WHOLE_TILES == 1u);
        @unroll for (var v = 0u; v < 4; v++) {
            unit.body[v] = $_data[$_vector_at($_BODY, row, load * ROW_LANES, 0u, own_vector(v))];
        }
    }
#end
    return unit;
}

fn load_tokens(batch: Batch, load: u32) -> Tokens {
    let column = thread % LANES / ROW_LANES;
    var tokens: Tokens;
    @unroll for (var q = 0u; q < 8; q++) {
        let col = load * LOAD_UNITS * UNIT + own_vector(q / 2u) * 8u + q % 2u * 4u;
        let given = x_quad(result_row(batch, column % TILE_TOKENS), col);
        let quad = given * norm_weights(col);
        squares += dot(given, given);
        @unroll for (var t = 0u; t < LANE_ROWS; t++) {
            let is_for_small = t * 8u + column < TILE_TOKENS;
            let belongs = (abs(quad) < vec4(LEAST_LARGE)) == vec4(is_for_small);
            let scaled = select(vec4(0.0), quad * select(LARGE_FACTOR, SMALL_FACTOR, is_for_small), belongs);
            let pairs = bitcast<vec2<u32>>(vec4<f16>(scaled));
            tokens[t][q / 2u][q % 2u * 2u] = pairs.x;
            tokens[t][q / 2u][q % 2u * 2u + 1u] = pairs.y;
        }
    }
    return tokens;
}

fn token_sums(token: u32, tile_row: u32) -> vec4<f32> {
    return sum_of_slices(token, tile_row) / SMALL_FACTOR + sum_of_slices(TILE_TOKENS + token, tile_row) / LARGE_FACTOR;
}

fn share_squares() {
    @unroll for (var i = 0u; i < NORMED * LANES / 16; i++) {
        squares += subgroupShuffleXor(squares, 1u << i);
    }
    let token = thread % LANES / ROW_LANES;
    if NORMED == 1u && thread % ROW_LANES == 0u && token < TILE_TOKENS {
        slice_squares[thread / LANES * TILE_TOKENS + token] = squares;
    }
}

// A barrier must have followed `share_squares`.
fn raw_scale(token: u32) -> f32 {
    var all_squares = 0.0;
    @unroll for (var slice = 0u; slice < NORMED * SLICES; slice++) {
        all_squares += slice_squares[slice * TILE_TOKENS + token];
    }
    return norm_scale(all_squares);
}

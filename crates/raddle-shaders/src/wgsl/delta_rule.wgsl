// The gated delta rule. A workgroup has one of a head's PANELS, a team four of its columns, and a thread OWN_ROWS of
// those. A slot holds each column's KEY_DIM elements together.

const VALUE_HEADS = a_COLS;
const KEY_COLS = KEY_HEADS * KEY_DIM;

var<private> head: u32;
// This team's columns in the head. Those past its end repeat the last one, and are never stored.
var<private> cols: vec4<u32>;
var<private> col_exists: vec4<bool>;
var<private> memory: array<vec4<f32>, OWN_ROWS>;

// What this thread needs of a token.
struct Token {
    slot: u32,
    position: u32,
    a: f32,
    b: f32,
    value: vec4<f32>,
    query: array<f32, OWN_ROWS>,
    key: array<f32, OWN_ROWS>,
}

fn own_row(i: u32) -> u32 {
    return i * TEAM + thread % TEAM;
}

fn state_at(slot: u32, i: u32) -> vec4<u32> {
    return slot * state_COLS + (head * VALUE_DIM + cols) * KEY_DIM + min(own_row(i), KEY_DIM - 1u);
}

fn load_state(slot: u32) {
    @unroll for (var i = 0u; i < OWN_ROWS; i++) {
        let at = state_at(slot, i);
        @unroll for (var c = 0u; c < 4; c++) {
            memory[i][c] = 0.0;
            if own_row(i) < KEY_DIM && col_exists[c] {
                memory[i][c] = state_data[at[c]];
            }
        }
    }
}

fn store_state(slot: u32) {
    @unroll for (var i = 0u; i < OWN_ROWS; i++) {
        let at = state_at(slot, i);
        @unroll for (var c = 0u; c < 4; c++) {
            if own_row(i) < KEY_DIM && col_exists[c] {
                state_data[at[c]] = memory[i][c];
            }
        }
    }
}

fn clear_state() {
    memory = array<vec4<f32>, OWN_ROWS>();
}

fn load_token(row: u32) -> Token {
#if CYCLIC
    let key_head = head % KEY_HEADS;
#else
    let key_head = head / (VALUE_HEADS / KEY_HEADS);
#end
    var token: Token;
    token.slot = slots_data[row];
    token.position = positions_data[row];
    token.a = a(row, head);
    token.b = b(row, head);
    @unroll for (var c = 0u; c < 4; c++) {
        token.value[c] = x(row, 2u * KEY_COLS + head * VALUE_DIM + cols[c]);
    }
    @unroll for (var i = 0u; i < OWN_ROWS; i++) {
        let col = key_head * KEY_DIM + min(own_row(i), KEY_DIM - 1u);
        token.query[i] = select(0.0, x(row, col), own_row(i) < KEY_DIM);
        token.key[i] = select(0.0, x(row, KEY_COLS + col), own_row(i) < KEY_DIM);
    }
    return token;
}

fn softplus(value: f32) -> f32 {
    // Near 1, Vulkan promises `log` only an absolute error, which a long memory would add up.
    let e = exp(-abs(value));
    return max(value, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e / 4.0))), e < 0.03);
}

// The result follows from sums over the old matrix, so no sum waits for the update.
fn advance(token: Token) -> vec4<f32> {
    var by_key = vec4(0.0);
    var by_query = vec4(0.0);
    var products = vec3(0.0);
    @unroll for (var i = 0u; i < OWN_ROWS; i++) {
        by_key += token.key[i] * memory[i];
        by_query += token.query[i] * memory[i];
        products += vec3(token.key[i], token.query[i], token.query[i]) * vec3(token.key[i], token.query[i], token.key[i]);
    }
    products = team_sum(vec4(products, 0.0)).xyz;
    let factors = inverseSqrt(products.xy + EPS);
    let decay = exp(rates(0u, head) * softplus(token.a + rates(1u, head)));
    let gain = factors.x / (1.0 + exp(min(-token.b, 80.0)));
    let change = (token.value - team_sum(by_key) * (decay * factors.x)) * gain;
    @unroll for (var i = 0u; i < OWN_ROWS; i++) {
        memory[i] = memory[i] * decay + token.key[i] * change;
    }
    return (team_sum(by_query) * decay + products.z * change) * (factors.y * inverseSqrt(f32(KEY_DIM)));
}

fn run(group: u32) {
    let turn = group / (PANELS * VALUE_HEADS);
    let first_col = (group % PANELS * (THREADS / TEAM) + thread / TEAM) * 4u;
    head = group / PANELS % VALUE_HEADS;
    cols = min(first_col + vec4(0u, 1u, 2u, 3u), vec4(VALUE_DIM - 1u));
    col_exists = first_col + vec4(0u, 1u, 2u, 3u) < vec4(VALUE_DIM);

    var next = load_token(0u);
    for (var row = 0u; row < x_rows(); row++) {
        let token = next;
        let next_row = min(row + 1u, x_rows() - 1u);
        next.slot = slots_data[next_row];
        if next.slot % TURNS == turn {
            next = load_token(next_row);
        }
        if token.slot % TURNS == turn {
            var result = vec4(0.0);
            if enter_slot(token.slot, token.position) {
                result = advance(token);
            }
            if thread % TEAM == 0u && col_exists.x {
                set_out_quad(row, head * VALUE_DIM + first_col, result, VALUE_DIM - first_col);
            }
        }
    }
    leave_slot();
}

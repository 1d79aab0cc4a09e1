// The gated delta rule. A workgroup has one of a head's PANELS of columns, a team two columns, and a thread PAIRS
// pairs of rows of those. A slot holds each column's KEY_DIM elements together.
//
// Tokens come in batches. Each team first prepares one of them in workgroup memory, so that the chain from token to
// token is only one reduction long.

const VALUE_HEADS = a_COLS;
const KEY_COLS = KEY_HEADS * KEY_DIM;

struct Token {
    // For two rows each, the normalised key in `xy` and query in `zw`.
    vectors: array<vec4<f32>, PAIRS * TEAM>,
    values: array<f32, TEAM>,
    decay: f32,
    gain: f32,
    key_by_query: f32,
    slot: u32,
    position: u32,
}

var<workgroup> batch: array<Token, BATCH>;

var<private> head: u32;
var<private> panel_col: u32;
var<private> turn: u32;
// For each pair of rows, the first column in `xy` and the second in `zw`.
var<private> memory: array<vec4<f32>, PAIRS>;

// What a thread loads of the token that its team prepares.
struct Loaded {
    vectors: array<vec4<f32>, PAIRS>,
    value: f32,
    a: f32,
    b: f32,
    slot: u32,
    position: u32,
}

fn own_rows(pair: u32) -> vec2<u32> {
    return (2u * pair + vec2(0u, 1u)) * TEAM + thread % TEAM;
}

fn own_col() -> u32 {
    return panel_col + thread / TEAM * 2u;
}

// Where the elements of `memory[pair]` are in the state, or NO_SLOT for those past the edge of the matrix.
fn state_at(slot: u32, pair: u32) -> vec4<u32> {
    let rows = own_rows(pair).xyxy;
    let cols = own_col() + vec4(0u, 0u, 1u, 1u);
    let at = slot * state_COLS + (head * VALUE_DIM + cols) * KEY_DIM + rows;
    return select(vec4(NO_SLOT), at, (rows < vec4(KEY_DIM)) & (cols < vec4(VALUE_DIM)));
}

fn load_state(slot: u32) {
    clear_state();
    @unroll for (var i = 0u; i < PAIRS * 4; i++) {
        let at = state_at(slot, i / 4u)[i % 4u];
        if at != NO_SLOT {
            memory[i / 4u][i % 4u] = state_data[at];
        }
    }
}

fn store_state(slot: u32) {
    @unroll for (var i = 0u; i < PAIRS * 4; i++) {
        let at = state_at(slot, i / 4u)[i % 4u];
        if at != NO_SLOT {
            state_data[at] = memory[i / 4u][i % 4u];
        }
    }
}

fn clear_state() {
    memory = array<vec4<f32>, PAIRS>();
}

fn load(first: u32) -> Loaded {
#if CYCLIC
    let key_head = head % KEY_HEADS;
#else
    let key_head = head / (VALUE_HEADS / KEY_HEADS);
#end
    let token = min(first + thread / TEAM, x_rows() - 1u);
    var loaded = Loaded();
    loaded.slot = slots_data[token];
    if TURNS == 1u || loaded.slot % TURNS == turn {
        loaded.position = positions_data[token];
        loaded.a = a(token, head);
        loaded.b = b(token, head);
        loaded.value = x(token, 2u * KEY_COLS + head * VALUE_DIM + min(panel_col + thread % TEAM, VALUE_DIM - 1u));
        @unroll for (var pair = 0u; pair < PAIRS; pair++) {
            let at = key_head * KEY_DIM + min(own_rows(pair), vec2(KEY_DIM - 1u));
            let both = vec4(x(token, KEY_COLS + at.x), x(token, KEY_COLS + at.y), x(token, at.x), x(token, at.y));
            loaded.vectors[pair] = select(vec4(0.0), both, own_rows(pair).xyxy < vec4(KEY_DIM));
        }
    }
    return loaded;
}

fn softplus(value: f32) -> f32 {
    // Near 1, Vulkan promises `log` only an absolute error, which a long memory would add up.
    let e = exp(-abs(value));
    return max(value, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e / 4.0))), e < 0.03);
}

fn prepare(loaded: Loaded) {
    var products = vec4(0.0);
    @unroll for (var pair = 0u; pair < PAIRS; pair++) {
        let both = loaded.vectors[pair];
        products += vec4(dot(both.xy, both.xy), dot(both.zw, both.zw), dot(both.xy, both.zw), 0.0);
    }
    products = team_sum(products);
    let factors = inverseSqrt((products.xy + EPS) * vec2(1.0, f32(KEY_DIM)));
    let own = thread / TEAM;
    @unroll for (var pair = 0u; pair < PAIRS; pair++) {
        batch[own].vectors[pair * TEAM + thread % TEAM] = loaded.vectors[pair] * factors.xxyy;
    }
    batch[own].values[thread % TEAM] = loaded.value;
    if thread % TEAM == 0u {
        batch[own].decay = exp(rates(0u, head) * softplus(loaded.a + rates(1u, head)));
        batch[own].gain = 1.0 / (1.0 + exp(min(-loaded.b, 80.0)));
        batch[own].key_by_query = products.z * factors.x * factors.y;
        batch[own].slot = loaded.slot;
        batch[own].position = loaded.position;
    }
}

// The result follows from sums over the old matrix, so no sum waits for the update.
fn advance(index: u32) -> vec2<f32> {
    var vectors: array<vec4<f32>, PAIRS>;
    // The key times each column, and then the query.
    var sums = vec4(0.0);
    @unroll for (var pair = 0u; pair < PAIRS; pair++) {
        vectors[pair] = batch[index].vectors[pair * TEAM + thread % TEAM];
        sums += vectors[pair].xxzz * memory[pair].xzxz;
        sums += vectors[pair].yyww * memory[pair].ywyw;
    }
    let decay = batch[index].decay;
    let value = vec2(batch[index].values[thread / TEAM * 2u], batch[index].values[thread / TEAM * 2u + 1u]);
    sums = team_sum(sums) * decay;
    let change = (value - sums.xy) * batch[index].gain;
    @unroll for (var pair = 0u; pair < PAIRS; pair++) {
        memory[pair] = memory[pair] * decay + vectors[pair].xyxy * change.xxyy;
    }
    return sums.zw + batch[index].key_by_query * change;
}

// Takes the batch's tokens one by one, whichever slots they have.
fn advance_each(first: u32) {
    for (var index = 0u; index < min(BATCH, x_rows() - first); index++) {
        let slot = batch[index].slot;
        if slot % TURNS == turn {
            var result = vec2(0.0);
            if enter_slot(slot, batch[index].position) {
                result = advance(index);
            }
            let col = own_col() + thread % TEAM;
            if thread % TEAM < 2u && col < VALUE_DIM {
                set_out(first + index, head * VALUE_DIM + col, select(result.x, result.y, thread % TEAM == 1u));
            }
        }
    }
}

// Whether all the batch's tokens go on with the sequence whose state is in the registers.
fn continues(first: u32) -> bool {
    var breaks = u32(held_slot == NO_SLOT || first + BATCH > x_rows());
    @unroll for (var index = 0u; index < BATCH; index++) {
        breaks |= (batch[index].slot ^ held_slot) | u32(batch[index].position == 0u);
    }
    return breaks == 0u;
}

// With no branch between them, a token's loads and results overlap the next one's chain. Each thread keeps one result.
fn advance_all(first: u32) {
    var kept = vec2(0.0);
    @unroll for (var index = 0u; index < BATCH; index++) {
        kept = select(kept, advance(index), thread % TEAM / 2u == index);
    }
    let col = own_col() + thread % 2u;
    if col < VALUE_DIM {
        set_out(first + thread % TEAM / 2u, head * VALUE_DIM + col, select(kept.x, kept.y, thread % 2u == 1u));
    }
}

fn run(group: u32) {
    turn = group / (PANELS * VALUE_HEADS);
    head = group / PANELS % VALUE_HEADS;
    panel_col = group % PANELS * TEAM;
    var loaded = load(0u);
    for (var first = 0u; first < x_rows(); first += BATCH) {
        prepare(loaded);
        workgroupBarrier();
        if first + BATCH < x_rows() {
            loaded = load(first + BATCH);
        }
        if x_ROWS > BATCH && continues(first) {
            advance_all(first);
        } else {
            advance_each(first);
        }
        workgroupBarrier();
    }
    leave_slot();
}

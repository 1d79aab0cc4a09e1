// A causal convolution, a column to each thread. A slot holds its last HELD rows of `x`, the oldest first.
//
// Where there are many tokens and they are all one sequence's, the TURNS workgroups share out the tokens instead.

#if BATCH
var<workgroup> breaks_found: atomic<u32>;
#end

var<private> col: u32;
var<private> weights: array<f32, HELD + 1u>;
var<private> recent: array<f32, HELD>;

fn load_state(slot: u32) {
    @unroll for (var i = 0u; i < HELD; i++) {
        recent[i] = state_data[slot * state_COLS + i * x_COLS + col];
    }
}

fn store_state(slot: u32) {
    @unroll for (var i = 0u; i < HELD; i++) {
        state_data[slot * state_COLS + i * x_COLS + col] = recent[i];
    }
}

fn clear_state() {
    recent = array<f32, HELD>();
}

fn advance(value: f32) -> f32 {
    var sum = value * weights[HELD];
    @unroll for (var i = 0u; i < HELD; i++) {
        sum += recent[i] * weights[i];
        recent[i] = select(value, recent[min(i + 1u, HELD - 1u)], i + 1u < HELD);
    }
#if ACTIVATED
    sum = activation(vec4(sum)).x;
#end
    return sum;
}

#if BATCH
// Whether the BATCH tokens from `first` on all go on with the sequence in `slot`.
fn continues(slot: u32, first: u32) -> bool {
    var breaks = 0u;
    @unroll for (var i = 0u; i < BATCH; i++) {
        breaks |= (slots_data[first + i] ^ slot) | u32(positions_data[first + i] == 0u);
    }
    return breaks == 0u;
}

fn advance_batch(first: u32) {
    var values: array<f32, BATCH>;
    @unroll for (var i = 0u; i < BATCH; i++) {
        values[i] = x(first + i, col);
    }
    @unroll for (var i = 0u; i < BATCH; i++) {
        set_out(first + i, col, advance(values[i]));
    }
}

// Whether every token after the first goes on with that one's sequence. The whole workgroup calls it.
fn is_one_sequence() -> bool {
    if thread == 0u {
        atomicStore(&breaks_found, 0u);
    }
    workgroupBarrier();
    var breaks = 0u;
    for (var token = 1u + thread; token < x_rows(); token += THREADS) {
        breaks |= (slots_data[token] ^ slots_data[0]) | u32(positions_data[token] == 0u);
    }
    atomicOr(&breaks_found, breaks);
    workgroupBarrier();
    return atomicLoad(&breaks_found) == 0u;
}

fn recall_before(token: u32) {
    @unroll for (var i = 0u; i < HELD; i++) {
        recent[i] = x(token - HELD + i, col);
    }
}

// A stretch is at least HELD tokens, so only the first needs the state. The same workgroup stores it, having read it.
fn advance_stretch(turn: u32) {
    let length = (max(x_rows() - 1u, HELD * TURNS) / (TURNS * BATCH) + 1u) * BATCH;
    let end = min((turn + 1u) * length, x_rows());
    var token = turn * length;
    if turn == 0u {
        enter_slot(slots_data[0], positions_data[0]);
    } else if token < end {
        recall_before(token);
    }
    for (; token + BATCH <= end; token += BATCH) {
        advance_batch(token);
    }
    for (; token < end; token++) {
        set_out(token, col, advance(x(token, col)));
    }
    if turn == 0u && end < x_rows() {
        recall_before(x_rows());
    }
    leave_slot();
}
#end

fn run(group: u32) {
    let turn = group / (GROUPS / TURNS);
    col = group % (GROUPS / TURNS) * THREADS + thread;
#if BATCH
    let is_one = is_one_sequence() && slots_data[0] < state_rows();
#end
    if col >= x_COLS {
        return;
    }
    @unroll for (var i = 0u; i < HELD + 1; i++) {
        weights[i] = taps(i, col);
    }
#if BATCH
    if is_one {
        advance_stretch(turn);
        return;
    }
#end
    var token = 0u;
    while token < x_rows() {
        let slot = slots_data[token];
        if slot % TURNS == turn {
            var sum = 0.0;
            if enter_slot(slot, positions_data[token]) {
                sum = advance(x(token, col));
            }
            set_out(token, col, sum);
        }
        token++;
#if BATCH
        // Within a sequence nothing branches, so the loads of a batch are under way together.
        while token + BATCH <= x_rows() && slot < state_rows() && continues(slot, token) {
            if slot % TURNS == turn {
                advance_batch(token);
            }
            token += BATCH;
        }
#end
    }
    leave_slot();
}

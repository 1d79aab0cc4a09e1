// A causal convolution, a column to each thread. A slot holds its last HELD rows of `x`, the oldest first.

var<private> col: u32;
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
    var sum = value * taps(HELD, col);
    @unroll for (var i = 0u; i < HELD; i++) {
        sum += recent[i] * taps(i, col);
        recent[i] = select(value, recent[min(i + 1u, HELD - 1u)], i + 1u < HELD);
    }
#if ACTIVATED
    sum = activation(vec4(sum)).x;
#end
    return sum;
}

fn run(group: u32) {
    let turn = group / (GROUPS / TURNS);
    col = group % (GROUPS / TURNS) * THREADS + thread;
    if col >= x_COLS {
        return;
    }
    for (var first = 0u; first < x_rows(); first += BATCH) {
        var places: array<vec2<u32>, BATCH>;
        var values: array<f32, BATCH>;
        @unroll for (var i = 0u; i < BATCH; i++) {
            let token = min(first + i, x_rows() - 1u);
            places[i] = vec2(slots_data[token], positions_data[token]);
            if places[i].x % TURNS == turn {
                values[i] = x(token, col);
            }
        }
        @unroll for (var i = 0u; i < BATCH; i++) {
            if first + i < x_rows() && places[i].x % TURNS == turn {
                var sum = 0.0;
                if enter_slot(places[i].x, places[i].y) {
                    sum = advance(values[i]);
                }
                set_out(first + i, col, sum);
            }
        }
    }
    leave_slot();
}

// Merges PARTS partial attentions: the splits of one kernel in `splits`, or the two operands `a` and `b`.

fn part(index: u32, row: u32, col: u32) -> f32 {
#if OF_SPLITS
    return splits_data[(row * PARTS + index) * HEADS * (HEAD_DIM + 1u) + col];
#else
    return select(a(row, col), b(row, col), index == 1u);
#end
}

// A thread has RUN columns of one head, spread out so that neighbouring threads read neighbouring columns.
fn element(row: u32, item: u32) {
#if UNSPLIT
    if positions_data[row] < UNSPLIT {
        return;
    }
#end
    const APART = HEAD_DIM / RUN;
    let col = item / APART * HEAD_DIM + item % APART;
    let log_col = HEADS * HEAD_DIM + item / APART;
    var logs: array<f32, PARTS>;
    var peak = NO_KEYS;
    @unroll for (var i = 0u; i < PARTS; i++) {
        logs[i] = part(i, row, log_col);
        peak = max(peak, logs[i]);
    }
    var sums: array<f32, RUN>;
    var weight = 0.0;
    @unroll for (var i = 0u; i < PARTS; i++) {
        let factor = exp(logs[i] - peak);
        weight += factor;
        @unroll for (var k = 0u; k < RUN; k++) {
            // A split that met no key may have stored nothing else.
            sums[k] += select(factor * part(i, row, col + k * APART), 0.0, logs[i] == NO_KEYS);
        }
    }
    @unroll for (var k = 0u; k < RUN; k++) {
        set_out(row, col + k * APART, sums[k] / weight);
    }
#if PARTIAL
    if item % APART == 0u {
        set_out(row, log_col, peak + log(weight));
    }
#end
}

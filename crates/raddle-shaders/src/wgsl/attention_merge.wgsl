// Merges PARTS partial attentions: the splits of one kernel in `splits`, or the two operands `a` and `b`.

fn part(index: u32, row: u32, col: u32) -> f32 {
#if OF_SPLITS
    return splits_data[(row * PARTS + index) * HEADS * (HEAD_DIM + 1u) + col];
#else
    return select(a(row, col), b(row, col), index == 1u);
#end
}

fn element(row: u32, col: u32) {
    let log_col = HEADS * HEAD_DIM + col / HEAD_DIM;
    var logs: array<f32, PARTS>;
    var values: array<f32, PARTS>;
    var peak = NO_KEYS;
    @unroll for (var i = 0u; i < PARTS; i++) {
        logs[i] = part(i, row, log_col);
        values[i] = part(i, row, col);
        peak = max(peak, logs[i]);
    }
    var sum = 0.0;
    var weight = 0.0;
    @unroll for (var i = 0u; i < PARTS; i++) {
        let factor = exp(logs[i] - peak);
        // A split that met no key may have stored nothing else.
        sum += select(factor * values[i], 0.0, logs[i] == NO_KEYS);
        weight += factor;
    }
    set_out(row, col, sum / weight);
#if PARTIAL
    if col % HEAD_DIM == 0u {
        set_out(row, log_col, peak + log(weight));
    }
#end
}

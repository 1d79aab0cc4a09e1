// Merges PARTS partial attentions: the splits of one kernel in `splits`, or the two operands `a` and `b`.

fn part(index: u32, row: u32, col: u32) -> f32 {
#if OF_SPLITS
    return splits_data[(row * PARTS + index) * HEADS * (HEAD_DIM + 1u) + col];
#else
    return select(a(row, col), b(row, col), index == 1u);
#end
}

// A thread has RUN columns of one head, spread out so that neighbouring threads read neighbouring columns. It loads
// BUNCH parts before it uses any.
fn element(row: u32, item: u32) {
#if UNSPLIT
    if positions_data[row] < UNSPLIT {
        return;
    }
#end
    const APART = HEAD_DIM / RUN;
    let col = item / APART * HEAD_DIM + item % APART;
    let log_col = HEADS * HEAD_DIM + item / APART;
    var sums = array<f32, RUN>();
    var peak = NO_KEYS;
    var weight = 0.0;
    @rolled for (var bunch = 0u; bunch < BUNCHES; bunch++) {
        let first = bunch * BUNCH;
        var logs: array<f32, BUNCH>;
        var bits: array<array<u32, RUN>, BUNCH>;
        var top = peak;
        @unroll for (var i = 0u; i < BUNCH; i++) {
            let index = min(first + i, PARTS - 1u);
            logs[i] = part(index, row, log_col);
            top = max(top, logs[i]);
            @unroll for (var k = 0u; k < RUN; k++) {
                bits[i][k] = bitcast<u32>(part(index, row, col + k * APART));
            }
        }
        let kept = exp(peak - top);
        peak = top;
        weight *= kept;
        @unroll for (var k = 0u; k < RUN; k++) {
            sums[k] *= kept;
        }
        @unroll for (var i = 0u; i < BUNCH; i++) {
            let factor = exp(logs[i] - peak) * f32(first + i < PARTS);
            weight += factor;
            // A split that met no key may have stored nothing else. A choice here would delay the loads.
            let mask = 0u - u32(logs[i] != NO_KEYS);
            @unroll for (var k = 0u; k < RUN; k++) {
                sums[k] += factor * bitcast<f32>(bits[i][k] & mask);
            }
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

// Normalises each run of columns as wide as `weight`, a run to each team. If CENTRED, it is a layer norm.

const RUNS = x_COLS / weight_COLS;

fn run(group: u32) {
    let first = group * (THREADS / TEAM);
    let live = x_rows() * RUNS;
    if first >= live {
        return;
    }
    // A team with no run repeats the last one, because the reduction needs every thread.
    let wanted = first + thread / TEAM;
    let row = min(wanted, live - 1u) / RUNS;
    let start = min(wanted, live - 1u) % RUNS * weight_COLS;

    var mean = 0.0;
#if CENTRED
    for (var col = thread % TEAM; col < weight_COLS; col += TEAM) {
        mean += x(row, start + col);
    }
    mean = team_sum(vec4(mean)).x / f32(weight_COLS);
#end
    var squares = 0.0;
    for (var col = thread % TEAM; col < weight_COLS; col += TEAM) {
        let value = x(row, start + col) - mean;
        squares += value * value;
    }
    let scale = inverseSqrt(team_sum(vec4(squares)).x / f32(weight_COLS) + EPS);
    if wanted < live {
        for (var col = thread % TEAM; col < weight_COLS; col += TEAM) {
            let value = (x(row, start + col) - mean) * scale * weight(0u, col);
#if CENTRED
            set_out(row, start + col, value + bias(0u, col));
#else
            set_out(row, start + col, value);
#end
        }
    }
}

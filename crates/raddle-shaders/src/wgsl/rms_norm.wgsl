// Normalises each run of columns as wide as `weight`, a run to each team.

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

    var squares = 0.0;
    for (var col = thread % TEAM; col < weight_COLS; col += TEAM) {
        let value = x(row, start + col);
        squares += value * value;
    }
    let scale = inverseSqrt(team_sum(vec4(squares)).x / f32(weight_COLS) + EPS);
    if wanted < live {
        for (var col = thread % TEAM; col < weight_COLS; col += TEAM) {
            set_out(row, start + col, x(row, start + col) * scale * weight(0u, col));
        }
    }
}

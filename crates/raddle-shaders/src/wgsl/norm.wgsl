// Normalises each run of columns as wide as `weight`, a run to each team. If CENTRED, it is a layer norm.
//
// A thread takes the quads of a run in BUNCHES of BUNCH, whose loads are under way together.

const RUNS = x_COLS / weight_COLS;

alias Bunch = array<vec4<f32>, BUNCH>;

fn own_col(bunch: u32, i: u32) -> u32 {
    return 4u * ((bunch * BUNCH + i) * TEAM + thread % TEAM);
}

// The elements less `mean`, with zeros past the end of the run.
fn load(row: u32, start: u32, bunch: u32, mean: f32) -> Bunch {
    var quads: Bunch;
    @unroll for (var i = 0u; i < BUNCH; i++) {
        let cols = own_col(bunch, i) + vec4(0u, 1u, 2u, 3u);
#if WHOLE_QUADS
        let quad = x_quad(row, start + cols.x);
#else
        let at = start + min(cols, vec4(weight_COLS - 1u));
        let quad = vec4(x(row, at.x), x(row, at.y), x(row, at.z), x(row, at.w));
#end
        quads[i] = select(vec4(0.0), quad - mean, cols < vec4(weight_COLS));
    }
    return quads;
}

fn load_weights(bunch: u32, factors: ptr<function, Bunch>, terms: ptr<function, Bunch>) {
    @unroll for (var i = 0u; i < BUNCH; i++) {
        (*factors)[i] = weight_quad(0u, own_col(bunch, i));
#if CENTRED
        (*terms)[i] = bias_quad(0u, own_col(bunch, i));
#end
    }
}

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

    // The first bunch's factors and terms come from far away, and arrive during the reductions.
    var factors: Bunch;
    var terms = Bunch();
    load_weights(0u, &factors, &terms);

    var mean = 0.0;
#if CENTRED
    var sum = vec4(0.0);
    @rolled for (var bunch = 0u; bunch < BUNCHES; bunch++) {
        let quads = load(row, start, bunch, 0.0);
        @unroll for (var i = 0u; i < BUNCH; i++) {
            sum += quads[i];
        }
    }
    mean = team_sum(vec4(total(sum))).x / f32(weight_COLS);
#end
    var squares = vec4(0.0);
    @rolled for (var bunch = 0u; bunch < BUNCHES; bunch++) {
        let quads = load(row, start, bunch, mean);
        @unroll for (var i = 0u; i < BUNCH; i++) {
            squares += quads[i] * quads[i];
        }
    }
    let scale = inverseSqrt(team_sum(vec4(total(squares))).x / f32(weight_COLS) + EPS);
    @rolled for (var bunch = 0u; bunch < BUNCHES; bunch++) {
        let quads = load(row, start, bunch, mean);
        if bunch > 0u {
            load_weights(bunch, &factors, &terms);
        }
        @unroll for (var i = 0u; i < BUNCH; i++) {
            let col = own_col(bunch, i);
            if wanted < live && col < weight_COLS {
                set_out_quad(row, start + col, quads[i] * scale * factors[i] + terms[i], weight_COLS - col);
            }
        }
    }
}

// Normalises each run of columns as wide as `weight`, a run to each team. If CENTRED, it is a layer norm. Any
// further operands are then added in turn, unless they are what MULTIPLIES.
//
// A thread takes the quads of a run in BUNCHES of BUNCH, whose loads are under way together.

const RUNS = x_COLS / weight_COLS;

alias Bunch = array<vec4<f32>, BUNCH>;

fn own_col(bunch: u32, i: u32) -> u32 {
    return 4u * ((bunch * BUNCH + i) * TEAM + thread % TEAM);
}

#each RUNS_ALONG
// Four elements of a run. Those past its end are anything.
fn $_of_run(row: u32, start: u32, col: u32) -> vec4<f32> {
    let own_row = min(row, $_ROWS - 1u);
#if WHOLE_QUADS
    return $_quad(own_row, start + col);
#else
    let at = start + min(col + vec4(0u, 1u, 2u, 3u), vec4(weight_COLS - 1u));
    return vec4($(own_row, at.x), $(own_row, at.y), $(own_row, at.z), $(own_row, at.w));
#end
}
#end

// The elements less `mean`, with zeros past the end of the run.
fn load(row: u32, start: u32, bunch: u32, mean: f32) -> Bunch {
    var quads: Bunch;
    @unroll for (var i = 0u; i < BUNCH; i++) {
        let cols = own_col(bunch, i) + vec4(0u, 1u, 2u, 3u);
        quads[i] = select(vec4(0.0), x_of_run(row, start, cols.x) - mean, cols < vec4(weight_COLS));
    }
    return quads;
}

// All that follows the scaling comes down to one factor and one term.
fn load_weights(row: u32, start: u32, bunch: u32, factors: ptr<function, Bunch>, terms: ptr<function, Bunch>) {
    @unroll for (var i = 0u; i < BUNCH; i++) {
        let col = own_col(bunch, i);
        var factor = weight_quad(0u, col);
#if CENTRED
        var term = bias_quad(0u, col);
#else
        var term = vec4(0.0);
#end
#each MULTIPLIES
#if $_MULTIPLIES
        factor *= $_of_run(row, start, col);
        term *= $_of_run(row, start, col);
#else
        term += $_of_run(row, start, col);
#end
#end
        (*factors)[i] = factor;
        (*terms)[i] = term;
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
    var terms: Bunch;
    load_weights(row, start, 0u, &factors, &terms);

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
            load_weights(row, start, bunch, &factors, &terms);
        }
        @unroll for (var i = 0u; i < BUNCH; i++) {
            let col = own_col(bunch, i);
            if wanted < live && col < weight_COLS {
                set_out_quad(row, start + col, quads[i] * scale * factors[i] + terms[i], weight_COLS - col);
            }
        }
    }
}

// Merges PARTS partial attentions: the splits of one kernel in `splits`, or the two operands `a` and `b`.
//
// A team has four columns of one head, and its threads take the parts in turn. Each loads BUNCH before it uses any.

const QUADS = (HEAD_DIM + 3u) / 4u;

struct Part {
    bits: vec4<u32>,
    log: f32,
}

#if OF_SPLITS
fn part(index: u32, row: u32, head: u32, quad: u32) -> Part {
    let first = ((row * PARTS + index) * HEADS + head) * SPLIT_QUADS;
    return Part(bitcast<vec4<u32>>(splits_data[first + quad]), splits_data[first + QUADS].x);
}
#else
fn either(index: u32, row: u32, col: u32) -> f32 {
    return select(a(row, col), b(row, col), index == 1u);
}

fn part(index: u32, row: u32, head: u32, quad: u32) -> Part {
    var values: vec4<f32>;
    @unroll for (var i = 0u; i < 4; i++) {
        values[i] = either(index, row, head * HEAD_DIM + min(4u * quad + i, HEAD_DIM - 1u));
    }
    return Part(bitcast<vec4<u32>>(values), either(index, row, HEADS * HEAD_DIM + head));
}
#end

fn element(row: u32, item: u32) {
#if UNSPLIT
    if positions_data[row] < UNSPLIT {
        return;
    }
#end
    let head = item / TEAM / QUADS;
    let quad = item / TEAM % QUADS;
    var sum = vec4(0.0);
    var peak = NO_KEYS;
    var weight = 0.0;
    @rolled for (var bunch = 0u; bunch < BUNCHES; bunch++) {
        let first = bunch * BUNCH * TEAM + item % TEAM;
        var parts: array<Part, BUNCH>;
        var top = peak;
        @unroll for (var i = 0u; i < BUNCH; i++) {
            parts[i] = part(min(first + i * TEAM, PARTS - 1u), row, head, quad);
            top = max(top, parts[i].log);
        }
        top = team_max(top);
        let kept = exp(peak - top);
        peak = top;
        weight *= kept;
        sum *= kept;
        @unroll for (var i = 0u; i < BUNCH; i++) {
            let factor = exp(parts[i].log - peak) * f32(first + i * TEAM < PARTS);
            weight += factor;
            // A split that met no key may have stored nothing else. A choice here would delay the loads.
            sum += factor * bitcast<vec4<f32>>(parts[i].bits & vec4(0u - u32(parts[i].log != NO_KEYS)));
        }
    }
    sum = team_sum(sum);
    weight = team_sum(vec4(weight)).x;
    if item % TEAM == 0u {
        set_out_quad(row, head * HEAD_DIM + 4u * quad, sum / weight, HEAD_DIM - 4u * quad);
#if PARTIAL
        if quad == 0u {
            set_out(row, HEADS * HEAD_DIM + head, peak + log(weight));
        }
#end
    }
}

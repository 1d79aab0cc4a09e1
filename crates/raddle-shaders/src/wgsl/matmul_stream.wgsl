// A matmul by dot products, for few tokens. Weights go from memory straight to registers, and activations through
// workgroup memory, a panel at a time.
//
// A thread has THREAD_ROWS rows and TILE_TOKENS tokens. ROW_LANES neighbouring threads have neighbouring rows, so
// their loads are contiguous and they read the same activations. The SLICES such sets share out the units of those
// rows, a run of RUN units each in every step, and add up their sums at the end. A panel lasts PANEL_STEPS steps.

const SLICES = THREADS / ROW_LANES;
const PANEL_UNITS = PANEL_STEPS * SLICES * RUN;

// The staged units of each token. At the end, the slices' sums.
var<workgroup> panel: array<vec4<u32>, PANEL_VECTORS>;
var<workgroup> token_squares: array<f32, TILE_TOKENS * SQUARE_LANES>;

// Element `token * THREAD_ROWS + row`, so that the two sides of a gate are in one vector.
var<private> sums: array<vec4<f32>, SUM_VECTORS>;

fn set_staged(at: u32, vector: vec4<u32>) {
    panel[at] = vector;
}

fn fill_panel(first_token: u32, tokens: u32, first_unit: u32) {
#if PREPARED
    const ROW = PANEL_UNITS * STAGED;
    var vectors: array<vec4<u32>, FILLS>;
    @unroll for (var i = 0u; i < FILLS; i++) {
        let at = i * THREADS + thread;
        if at / ROW < tokens {
            let within = min(first_unit * STAGED + at % ROW, UNITS * STAGED - 1u);
            vectors[i] = staged_data[(first_token + at / ROW) * UNITS * STAGED + within];
        }
    }
    @unroll for (var i = 0u; i < FILLS; i++) {
        let at = i * THREADS + thread;
        if at / ROW < tokens {
            set_staged(at, vectors[i]);
        }
    }
#else
    @unroll for (var i = 0u; i < FILLS; i++) {
        let slot = (i * THREADS + thread) / SHARERS;
        if slot < tokens * PANEL_UNITS {
            store_share(slot * STAGED, stage(first_token + slot / PANEL_UNITS, first_unit + slot % PANEL_UNITS));
        }
    }
#end
}

fn summary(slot: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(panel[slot * STAGED + STAGED - 1u]);
}

// This thread's part of the squares in the panel. Each token has SQUARE_LANES threads.
fn panel_squares(first_unit: u32) -> f32 {
    var squares = 0.0;
    if thread < TILE_TOKENS * SQUARE_LANES {
        @unroll for (var i = 0u; i < SQUARE_UNITS; i++) {
            let unit = i * SQUARE_LANES + thread % SQUARE_LANES;
            if unit < min(PANEL_UNITS, UNITS - first_unit) {
                squares += summary(thread / SQUARE_LANES * PANEL_UNITS + unit).z;
            }
        }
    }
    return squares;
}

#if INTEGER == 0
fn add_unit_dot(sum: f32, values: Values, staged: array<vec4<u32>, STAGED>) -> f32 {
    var products = vec4(0.0);
    @unroll for (var q = 0u; q < 8; q++) {
        products += values[q] * bitcast<vec4<f32>>(staged[q]);
    }
    return sum + total(products);
}
#end

// Adds the products of one unit of each row. Tokens are skipped by the batch, which leaves the compiler room to
// schedule. What a dead token adds is never stored.
fn accumulate(rows: array<Decoded, THREAD_ROWS>, slot: u32, tokens: u32) {
    @unroll for (var batch = 0u; batch < TILE_TOKENS / BATCH; batch++) {
        if batch == 0u || batch * BATCH < tokens {
            @unroll for (var t = 0u; t < BATCH; t++) {
                const TOKEN = batch * BATCH + t;
                var staged: array<vec4<u32>, STAGED>;
                @unroll for (var v = 0u; v < STAGED; v++) {
                    staged[v] = panel[(TOKEN * PANEL_UNITS + slot) * STAGED + v];
                }
                @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
                    const SUM = TOKEN * THREAD_ROWS + r;
                    sums[SUM / 4u][SUM % 4u] = add_unit_dot(sums[SUM / 4u][SUM % 4u], rows[r], staged);
                }
            }
        }
    }
}

// A result of the tile: the first of its sums, and the lane that has them.
struct Output {
    sum: u32,
    lane: u32,
    token: u32,
    place: Place,
}

// This thread's result in a round.
fn output_of(tile: u32, round: u32) -> Output {
    let index = round * THREADS + thread;
    let sum = index / ROW_LANES * (1u + GATED);
    let lane = index % ROW_LANES;
    return Output(sum, lane, sum / THREAD_ROWS, locate(tile, sum % THREAD_ROWS * ROW_LANES + lane));
}

fn addends_of(output: Output, first_token: u32, tokens: u32) -> Results {
    if output.token < tokens {
        return addends(first_token + output.token, output.place);
    }
    return Results();
}

// Adds up the slices, those in one subgroup first, and stores the results.
fn finish_tile(tile: u32, first_token: u32, tokens: u32, first_added: Results) {
    const PARTS = SLICES >> FOLDS;
    const PART_VECTORS = SUM_VECTORS * ROW_LANES;
    let slice = thread / ROW_LANES;
    @unroll for (var v = 0u; v < SUM_VECTORS; v++) {
        @unroll for (var fold = 0u; fold < FOLDS; fold++) {
            sums[v] += subgroupShuffleXor(sums[v], ROW_LANES << fold);
        }
        if slice % (1u << FOLDS) == 0u {
            panel[(slice >> FOLDS) * PART_VECTORS + v * ROW_LANES + thread % ROW_LANES] = bitcast<vec4<u32>>(sums[v]);
        }
    }
    workgroupBarrier();
    var added = first_added;
    @rolled for (var round = 0u; round < OUTPUT_ROUNDS; round++) {
        let output = output_of(tile, round);
        if output.token < tokens {
            var products: Results;
            for (var part = 0u; part < PARTS; part++) {
                let at = part * PART_VECTORS + output.sum / 4u * ROW_LANES + output.lane;
                products.first += bitcast<f32>(panel[at][output.sum % 4u]);
                products.second += bitcast<f32>(panel[at][output.sum % 4u + GATED]);
            }
            var squares = 0.0;
            @unroll for (var part = 0u; part < SQUARE_LANES * NORMED; part++) {
                squares += token_squares[output.token * SQUARE_LANES + part];
            }
            finish(first_token + output.token, output.place, products, norm_scale(squares), added);
        }
        if round + 1u < OUTPUT_ROUNDS {
            added = addends_of(output_of(tile, round + 1u), first_token, tokens);
        }
    }
}

// The first unit of this thread's run in a step.
fn run_start(step: u32) -> u32 {
    return (step * SLICES + thread / ROW_LANES) * RUN;
}

alias Runs = array<array<Unit, RUN>, THREAD_ROWS>;

// A thread's weights for one step. It has none past the end of the rows, or of an expert that is missing.
struct Load {
    runs: Runs,
    counts: bool,
}

fn fetch_step(tile: u32, first_token: u32, step: u32) -> Load {
    let origin = source(first_token, min(run_start(step), UNITS - RUN));
    var loaded: Load;
    loaded.counts = origin.expert < EXPERTS && (UNITS % PANEL_UNITS == 0u || run_start(step) < UNITS);
    if origin.expert < EXPERTS {
        @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
            loaded.runs[r] = fetch(locate(tile, r * ROW_LANES + thread % ROW_LANES), origin.expert, origin.unit);
        }
    }
    return loaded;
}

fn multiply(like: u32, step: u32, loaded: Load, tokens: u32) {
    if loaded.counts {
        @unroll for (var i = 0u; i < RUN; i++) {
            var rows: array<Decoded, THREAD_ROWS>;
            @unroll for (var r = 0u; r < THREAD_ROWS; r++) {
                rows[r] = decode(like + GATED * (r % 2u), loaded.runs[r][i]);
            }
            accumulate(rows, run_start(step) % PANEL_UNITS + i, tokens);
        }
    }
}

// Sums a tile whose (first) matrix has the type of segment `like`. That is a constant in each call, so each type
// gets its own copy of the loop, with no branch and no registers for the others.
fn multiply_tile(like: u32, tile: u32, first_token: u32, tokens: u32) {
    var squares = 0.0;
    @rolled for (var index = 0u; index < PANELS; index++) {
        // Loads return in order, so the activations go first. The weights are on their way during the barrier, which
        // is inside the loop because NVIDIA's compiler would otherwise move their loads past it.
        fill_panel(first_token, tokens, index * PANEL_UNITS);
        var loaded = fetch_step(tile, first_token, index * PANEL_STEPS);
        for (var step = 0u; step < PANEL_STEPS; step++) {
            if step == 0u {
                workgroupBarrier();
#if NORMED
                squares += panel_squares(index * PANEL_UNITS);
#end
            }
            multiply(like, index * PANEL_STEPS + step, loaded, tokens);
            if step + 1u < PANEL_STEPS {
                loaded = fetch_step(tile, first_token, index * PANEL_STEPS + step + 1u);
            }
        }
        workgroupBarrier();
    }
#if NORMED
    if thread < TILE_TOKENS * SQUARE_LANES {
        token_squares[thread] = squares;
    }
#end
}

fn run(group: u32) {
    // Neighbouring workgroups share their weights, and so find them in the cache.
    let tile = group / TOKEN_TILES;
    let first_token = group % TOKEN_TILES * TILE_TOKENS;
    if first_token >= out_rows() {
        return;
    }
    let tokens = min(out_rows() - first_token, TILE_TOKENS);
    // Loaded at the end, these would keep the whole launch waiting.
    let added = addends_of(output_of(tile, 0u), first_token, tokens);
    switch locate(tile, 0u).segment {
#if GATED == 0
#each ODD_TYPE
        case $_MATRIX: {
            multiply_tile($_MATRIX, tile, first_token, tokens);
        }
#end
#end
        default: {
            multiply_tile(0u, tile, first_token, tokens);
        }
    }
    finish_tile(tile, first_token, tokens, added);
}

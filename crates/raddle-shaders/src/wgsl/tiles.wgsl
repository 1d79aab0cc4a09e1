// The loop of a matmul for many tokens. A workgroup has TILE_TOKENS by TILE_ROWS results. A step multiplies STEP_UNITS
// units from workgroup memory. Each load is for LOAD_STEPS steps, and is on its way during the step before them. With
// SPLITS above 1, that many workgroups each take a part of the loads.
//
// A kernel supplies `store_unit`, `store_vector`, `multiply` and `finish_tile`.

const LOAD_UNITS = LOAD_STEPS * STEP_UNITS;
const LOADS = UNITS / LOAD_UNITS;
const STEP_VECTORS = TOKEN_VECTORS / UNITS * STEP_UNITS;

// The tokens of a tile. Where they are GROUPED by expert, they are slots, and `first` counts in the sorted order.
struct Batch {
    first: u32,
    count: u32,
    expert: u32,
}

#if GROUPED
var<workgroup> slots: array<u32, TILE_TOKENS>;

fn batch_at(index: u32) -> Batch {
    let entry = staged_data[BATCHES_AT + index];
    if entry.y > 0u {
        for (var token = thread; token < TILE_TOKENS; token += THREADS) {
            let place = entry.x + min(token, entry.y - 1u);
            slots[token] = staged_data[ORDER_AT + place / 4u][place % 4u];
        }
    }
    workgroupBarrier();
    return Batch(entry.x, entry.y, entry.z);
}

fn result_row(batch: Batch, token: u32) -> u32 {
    return slots[token % TILE_TOKENS];
}
#else
fn batch_at(index: u32) -> Batch {
    let first = index * TILE_TOKENS;
    return Batch(first, min(max(x_rows(), first) - first, TILE_TOKENS), 0u);
}

// A token past the end repeats the last.
fn result_row(batch: Batch, token: u32) -> u32 {
    return min(batch.first + token, x_rows() - 1u);
}
#end

// So many rows of the result share one of `x`.
const REPEATS = out_ROWS / x_ROWS;

fn token_scale(row: u32) -> f32 {
    return bitcast<f32>(staged_data[SCALES_AT + row / REPEATS].x);
}

// A thread's part of one load. ROW_THREADS threads share a row, and each has a run of its units.
struct Load {
    runs: array<array<Unit, RUN>, RUN_LOADS>,
    vectors: array<array<vec4<u32>, VECTOR_LOADS>, LOAD_STEPS>,
}

const ROW_THREADS = LOAD_UNITS / RUN;

fn load(tile: u32, batch: Batch, index: u32) -> Load {
    var loaded: Load;
    @unroll for (var i = 0u; i < RUN_LOADS; i++) {
        let at = i * THREADS + thread;
        if at < TILE_ROWS * ROW_THREADS {
            let first = index * LOAD_UNITS + at / TILE_ROWS * RUN;
            loaded.runs[i] = fetch(locate(tile, at % TILE_ROWS), batch.expert, first);
        }
    }
    @unroll for (var i = 0u; i < VECTOR_LOADS; i++) {
        let at = i * THREADS + thread;
        let start = TOKENS_AT + result_row(batch, at / STEP_VECTORS) / REPEATS * TOKEN_VECTORS + at % STEP_VECTORS;
        @unroll for (var step = 0u; step < LOAD_STEPS; step++) {
            loaded.vectors[step][i] = staged_data[start + (index * LOAD_STEPS + step) * STEP_VECTORS];
        }
    }
    return loaded;
}

fn run(group: u32) {
    // Neighbouring workgroups share their weights, and so find them in the cache.
    let batch = batch_at(group % TOKEN_TILES);
    let tile = group / TOKEN_TILES % TILES;
    let split = group / (TOKEN_TILES * TILES);
    if batch.count == 0u {
        return;
    }
    let first = split * LOADS / SPLITS;
    let last = (split + 1u) * LOADS / SPLITS - 1u;

    var loaded = load(tile, batch, first);
    for (var index = first; index <= last; index++) {
        @unroll for (var step = 0u; step < LOAD_STEPS; step++) {
            @unroll for (var i = 0u; i < RUN_LOADS; i++) {
                let at = i * THREADS + thread;
                let row = at % TILE_ROWS;
                if at < TILE_ROWS * ROW_THREADS {
                    // Where a load has several steps, a thread has the whole row.
                    @unroll for (var u = 0u; u < RUN / LOAD_STEPS; u++) {
                        let unit = loaded.runs[i][step * STEP_UNITS + u];
                        store_unit(locate(tile, row).segment, row, at / TILE_ROWS * RUN + u, unit);
                    }
                }
            }
            @unroll for (var i = 0u; i < VECTOR_LOADS; i++) {
                let at = i * THREADS + thread;
                if at < TILE_TOKENS * STEP_VECTORS {
                    store_vector(at / STEP_VECTORS, at % STEP_VECTORS, loaded.vectors[step][i]);
                }
            }
            workgroupBarrier();
            if step + 1u == LOAD_STEPS {
                loaded = load(tile, batch, min(index + 1u, last));
            }
            multiply();
            workgroupBarrier();
        }
    }
    finish_tile(tile, batch, split);
}

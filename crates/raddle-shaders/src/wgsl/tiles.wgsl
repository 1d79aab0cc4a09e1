// The loop of a matmul whose weights and tokens both go through workgroup memory. A step multiplies STEP_UNITS units.
// Each load is for LOAD_STEPS steps, and is on its way during the step before them.
//
// A kernel supplies `store_unit`, `store_vector` and `multiply`.

const STEP_VECTORS = TOKEN_VECTORS / UNITS * STEP_UNITS;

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
        let start = token_start(batch, at / STEP_VECTORS) + at % STEP_VECTORS;
        @unroll for (var step = 0u; step < LOAD_STEPS; step++) {
            loaded.vectors[step][i] = staged_data[start + (index * LOAD_STEPS + step) * STEP_VECTORS];
        }
    }
    return loaded;
}

fn multiply_tile(tile: u32, batch: Batch, first: u32, last: u32) {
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
}

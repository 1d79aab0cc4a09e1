// The work of each workgroup of a matmul for many tokens: TILE_TOKENS by TILE_ROWS results, summed over LOADS loads of
// LOAD_UNITS units. With SPLITS above 1, that many workgroups each take a part of the loads.
//
// A kernel supplies `multiply_tile` and `finish_tile`.

const LOADS = UNITS / LOAD_UNITS;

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

#if RAW == 0
// So many rows of the result share one of `x`.
const REPEATS = out_ROWS / x_ROWS;

fn token_scale(row: u32) -> f32 {
    return bitcast<f32>(staged_data[SCALES_AT + row / REPEATS].x);
}

// The first vector of a token's staged activations.
fn token_start(batch: Batch, token: u32) -> u32 {
    return TOKENS_AT + result_row(batch, token) / REPEATS * TOKEN_VECTORS;
}
#end

fn run(group: u32) {
    // Neighbouring workgroups share their weights, and so find them in the cache.
    let batch = batch_at(group % TOKEN_TILES);
    let tile = group / TOKEN_TILES % TILES;
    let split = group / (TOKEN_TILES * TILES);
    if batch.count > 0u {
        multiply_tile(tile, batch, split * LOADS / SPLITS, (split + 1u) * LOADS / SPLITS - 1u);
        finish_tile(tile, batch, split);
    }
}

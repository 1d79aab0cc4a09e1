// Sorts a mixture's slots by expert, and cuts each expert's into batches of up to TILE_TOKENS, in one workgroup.
//
// It writes the order of the slots, and for each of BATCHES its first place in that order, its length and its expert.
// The order of an expert's slots may vary between runs, but a slot's result does not depend on its neighbours.

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> cursors: array<atomic<u32>, EXPERTS>;
var<workgroup> live_batches: u32;

fn set_batch(index: u32, first: u32, count: u32, expert: u32) {
    let at = (BATCHES_AT + index) * 4u;
    table_data[at] = first;
    table_data[at + 1u] = count;
    table_data[at + 2u] = expert;
}

fn batches_of(count: u32) -> u32 {
    return (count + TILE_TOKENS - 1u) / TILE_TOKENS;
}

fn run(group: u32) {
    let slots = choices_rows() * choices_COLS;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var slot = thread; slot < slots; slot += THREADS) {
        if held_expert(slot) < EXPERTS {
            atomicAdd(&counts[held_expert(slot)], 1u);
        }
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        var first = 0u;
        var batch = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            let count = atomicLoad(&counts[earlier]);
            first += count;
            batch += batches_of(count);
        }
        atomicStore(&cursors[expert], first);
        let count = atomicLoad(&counts[expert]);
        for (var done = 0u; done < count; done += TILE_TOKENS) {
            set_batch(batch + done / TILE_TOKENS, first + done, min(count - done, TILE_TOKENS), expert);
        }
        if expert == EXPERTS - 1u {
            live_batches = batch + batches_of(count);
        }
    }
    workgroupBarrier();
    for (var batch = live_batches + thread; batch < BATCHES; batch += THREADS) {
        set_batch(batch, 0u, 0u, 0u);
    }
    for (var slot = thread; slot < slots; slot += THREADS) {
        if held_expert(slot) < EXPERTS {
            table_data[ORDER_AT * 4u + atomicAdd(&cursors[held_expert(slot)], 1u)] = slot;
        }
    }
}

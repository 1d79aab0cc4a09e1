// Draws a token from each row, a row to each workgroup, given the best entry of each cell.
//
// Each thread has THREAD_CELLS cells. If k threads have an entry that reaches some bar, then so do the best k tokens,
// and usually only a few others. Those are listed and ranked. If the list overflows, its k-th entry is a higher bar
// for another round. The order in which threads reach the list can change the number of rounds, but not the outcome.

var<workgroup> list: array<Entry, THREADS>;
var<workgroup> ranking: array<Entry, MAX_TOP_K>;
// By rank: the probability at a temperature of 1 and at the draw's own, as a share of the best token's.
var<workgroup> weights: array<vec2<f32>, MAX_TOP_K>;
var<workgroup> listed: atomic<u32>;
var<workgroup> notice: u32;

// Thread 0's `value`, which the compiler knows to be the same for all.
fn announced(value: u32) -> u32 {
    if thread == 0u {
        notice = value;
    }
    return workgroupUniformLoad(&notice);
}

// The skew keeps tokens that are a power of two apart from falling to one thread.
fn own_cell(i: u32) -> u32 {
    return i * THREADS + (thread + i) % THREADS;
}

// Fills `ranking` from the first `count` entries of the list, and empties the list.
fn rank(count: u32) {
    if thread < count {
        let own = list[thread];
        var place = 0u;
        for (var first = 0u; first < count; first += 16u) {
            @unroll for (var i = 0u; i < 16; i++) {
                place += u32((first + i < count) & precedes(list[first + i], own));
            }
        }
        if place < MAX_TOP_K {
            ranking[place] = own;
        }
    }
    if thread == 0u {
        atomicStore(&listed, 0u);
    }
    workgroupBarrier();
}

// Lists the tokens of a cell that are not behind `bar`. False if the list has overflowed.
fn list_cell(row: u32, cell: u32, bar: Entry) -> bool {
    var keys: array<vec4<u32>, CELL_QUADS>;
    @unroll for (var quad = 0u; quad < CELL_QUADS; quad++) {
        keys[quad] = keys_at(row, first_token(cell, quad));
    }
    var place = 0u;
    @unroll for (var quad = 0u; quad < CELL_QUADS; quad++) {
        let reaching = select(vec4(0u), vec4(1u, 2u, 4u, 8u), keys[quad] >= vec4(bar.key));
        for (var marks = dot(reaching, vec4(1u)); marks != 0u; marks &= marks - 1u) {
            let i = firstTrailingBit(marks);
            let pair = select(keys[quad].xy, keys[quad].zw, i >= 2u);
            let entry = Entry(select(pair.x, pair.y, i % 2u == 1u), first_token(cell, quad) + i);
            if !precedes(bar, entry) {
                place = atomicAdd(&listed, 1u);
                if place < THREADS {
                    list[place] = entry;
                }
            }
        }
    }
    return place < THREADS;
}

// Ranks the best `top_k` tokens, and gives how many there are.
fn shortlist(row: u32, top_k: u32) -> u32 {
    var cell_keys: array<u32, THREAD_CELLS>;
    var best = RULED_OUT;
    var best_cell = 0u;
    @unroll for (var i = 0u; i < THREAD_CELLS; i++) {
        cell_keys[i] = cells_data[place_of(row, own_cell(i))];
        best_cell = select(best_cell, i, cell_keys[i] > best);
        best = max(best, cell_keys[i]);
    }
    // No two entries may be equal, or a rank would stay empty.
    let best_token = cells_data[place_of(row, own_cell(best_cell)) + CELLS];
    list[thread] = Entry(best, select(best_token, thread, best == RULED_OUT));
    workgroupBarrier();
    rank(THREADS);

    var bar = ranking[top_k - 1u];
    if bar.key == RULED_OUT {
        bar = Entry(RULED_OUT + 1u, logits_COLS);
    }
    var count = THREADS + 1u;
    while count > THREADS {
        // Marking the cells first lets all threads load theirs at the same time.
        var marks = 0u;
        @unroll for (var i = 0u; i < THREAD_CELLS; i++) {
            marks |= u32(cell_keys[i] >= bar.key) << i;
        }
        while marks != 0u {
            let has_room = list_cell(row, own_cell(firstTrailingBit(marks)), bar);
            marks = select(0u, marks & (marks - 1u), has_room);
        }
        workgroupBarrier();
        count = announced(atomicLoad(&listed));
        rank(min(count, THREADS));
        bar = ranking[top_k - 1u];
    }
    return min(count, top_k);
}

// The rank of the token that is drawn.
fn choose(row: u32, count: u32) -> u32 {
    let top_p = draws(row, 1u);
    let min_p = draws(row, 2u);
    let chance = draws(row, 4u);
    var all_kept = 0.0;
    for (var i = 0u; i < count; i++) {
        all_kept += weights[i].x;
    }
    var sums = weights[0];
    var kept = 1u;
    for (; kept < count; kept++) {
        if (top_p < 1.0 && sums.x >= top_p * all_kept) || weights[kept].x < min_p {
            break;
        }
        sums += weights[kept];
    }
    var sum = 0.0;
    for (var i = 0u; i < kept; i++) {
        sum += weights[i].y;
        if sum > chance * sums.y {
            return i;
        }
    }
    return 0u;
}

fn run(row: u32) {
    if row >= logits_rows() {
        return;
    }
    read_penalty(row);
    let top_k = announced(top_k_of(row));
    let temperature = max(draws(row, 3u), 0x1p-126f);
    var count = 0u;
    if top_k > 0u {
        count = shortlist(row, top_k);
    }
    if thread < count {
        let gap = logit_of(ranking[0].key) - logit_of(ranking[thread].key);
        // The limit keeps the quotient finite, and its weight is still 0.
        let shares = exp(-vec2(gap, min(gap, 128.0 * temperature) / temperature));
        weights[thread] = select(shares, vec2(1.0), gap == 0.0);
    }
    workgroupBarrier();
    if thread == 0u {
        var token = NO_TOKEN;
        if count > 0u && ranking[0].key != SPOILED {
            token = f32(ranking[choose(row, count)].token);
        }
        set_out(row, 0u, token);
    }
}

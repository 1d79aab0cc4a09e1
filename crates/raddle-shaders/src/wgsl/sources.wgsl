// Where the factors of a unit of a token's products come from.
//
// A *slot* is one choice of one token. The first matmul of a mixture may SPREAD each token over its slots, which are
// then its tokens. The second may GATHER them: the rows of a token's experts, side by side, make one long row.

struct Source {
    // Of `x`.
    row: u32,
    // Within that row and the expert's.
    unit: u32,
    // EXPERTS or more if the matrices lack it.
    expert: u32,
    weight: f32,
}

fn source(token: u32, unit: u32) -> Source {
#if SPREAD
    return Source(token / choices_COLS, unit, held_expert(token), 1.0);
#else
#if GATHER
    const ROW_UNITS = UNITS / choices_COLS;
    let slot = token * choices_COLS + min(unit / ROW_UNITS, choices_COLS - 1u);
    return Source(slot, unit % ROW_UNITS, held_expert(slot), slot_weight(token, slot));
#else
    return Source(token, unit, 0u, 1.0);
#end
#end
}

// Stages all of `x` once, for a matmul whose workgroups would otherwise each repeat the work.

fn element(token: u32, item: u32) {
    let share = stage(token, item / SHARERS);
    let at = (token * UNITS + item / SHARERS) * STAGED;
    @unroll for (var v = 0u; v < SHARE_VECTORS; v++) {
        staged_data[at + item % SHARERS * SHARE_VECTORS + v] = share.vectors[v];
    }
    if item % SHARERS == 0u {
        staged_data[at + STAGED - 1u] = share.summary;
    }
}

// Stages all of `x` once, for a matmul whose workgroups would otherwise each repeat the work.

fn set_staged(at: u32, vector: vec4<u32>) {
    staged_data[at] = vector;
}

fn element(token: u32, item: u32) {
    store_share((token * UNITS + item / SHARERS) * STAGED, stage(token, item / SHARERS));
}

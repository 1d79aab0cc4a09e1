// Adds up the weighted results of each token's slots in the order of its choices, a token to each workgroup.

var<workgroup> weights: array<f32, choices_COLS>;

fn run(token: u32) {
    if token >= out_rows() {
        return;
    }
    for (var i = thread; i < choices_COLS; i += THREADS) {
        weights[i] = slot_weight(token, token * choices_COLS + i);
    }
    workgroupBarrier();
    for (var col = 4u * thread; col < out_COLS; col += 4u * THREADS) {
        var sum = vec4(0.0);
        @unroll for (var i = 0u; i < choices_COLS; i++) {
            // Nothing has written the result of a missing expert.
            let slot = token * choices_COLS + i;
            sum += select(vec4(0.0), weights[i] * slots_quad(slot, col), held_expert(slot) < EXPERTS);
        }
#if RESIDUAL
        sum += residual_quad(token, col);
#end
        set_out_quad(token, col, sum, out_COLS - col);
    }
}

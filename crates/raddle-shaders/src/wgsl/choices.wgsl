// The experts that a mixture's tokens have chosen. Slot `token * choices_COLS + i` is a token's choice `i`.

fn choice_of(token: u32, i: u32) -> u32 {
    let at = token * choices_STRIDE + choices_FIRST + i;
    return choices_data[at / 4u][at % 4u];
}

fn chosen(slot: u32) -> u32 {
    return choice_of(slot / choices_COLS, slot % choices_COLS);
}

// Its number within the matrices: EXPERTS or more if they lack it.
fn held_expert(slot: u32) -> u32 {
    return chosen(slot) - FIRST_EXPERT;
}

#if WEIGHS
// Less than any logit that counts. Shaders may not rely on infinities.
const NO_LOGIT = -1e30;

fn logit(token: u32, expert: u32) -> f32 {
    return select(NO_LOGIT, logits(token, min(expert, logits_COLS - 1u)), expert < logits_COLS);
}

// The largest of the logits that share a token's softmax, and the sum of their powers relative to it.
fn softmax(token: u32) -> vec2<f32> {
    var most = NO_LOGIT;
    var sum = 0.0;
#if AMONG_CHOSEN
    var rivals: array<f32, choices_COLS>;
    @unroll for (var i = 0u; i < choices_COLS; i++) {
        rivals[i] = logit(token, choice_of(token, i));
        most = max(most, rivals[i]);
    }
    @unroll for (var i = 0u; i < choices_COLS; i++) {
        sum += exp(rivals[i] - most);
    }
#else
    for (var col = 0u; col < logits_COLS; col += 4u) {
        let rivals = select(vec4(NO_LOGIT), logits_quad(token, col), col + vec4(0u, 1u, 2u, 3u) < vec4(logits_COLS));
        let next = max(most, largest(rivals));
        sum = sum * exp(most - next) + total(exp(rivals - next));
        most = next;
    }
#end
    return vec2(most, sum);
}

// The share of a slot's result in its token's, if the matrices hold its expert.
fn slot_weight(token: u32, slot: u32) -> f32 {
    let shared_by = softmax(token);
    let weight = exp(logit(token, chosen(slot)) - shared_by.x) / shared_by.y;
#if SCALED
    return weight * expert_scales(0u, min(chosen(slot), logits_COLS - 1u));
#else
    return weight;
#end
}
#end

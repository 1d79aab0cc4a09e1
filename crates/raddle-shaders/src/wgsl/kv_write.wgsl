// Stores keys and values in their pages, a pair of each to a thread.

// `pack2x16float` may round either way, so the nearest half is found first.
fn nearest_halves(pair: vec2<f32>) -> u32 {
    let bits = bitcast<vec2<u32>>(clamp(pair, vec2(-65504.0), vec2(65504.0)));
    let rounded = (bits + 0xfffu + ((bits >> vec2(13u)) & vec2(1u))) & vec2(~0x1fffu);
    return pack2x16float(bitcast<vec2<f32>>(rounded));
}

fn element(token: u32, pair: u32) {
    let key = nearest_halves(vec2(keys(token, 2u * pair), keys(token, 2u * pair + 1u)));
    let value = nearest_halves(vec2(values(token, 2u * pair), values(token, 2u * pair + 1u)));
    let position = positions_data[token];
    let page = page_of(sequences_data[token], position);
    if page != NO_PAGE {
        pool_data[slot_of(page, pair / HEAD_WORDS, KEY, position) * HEAD_WORDS + pair % HEAD_WORDS] = key;
        pool_data[slot_of(page, pair / HEAD_WORDS, VALUE, position) * HEAD_WORDS + pair % HEAD_WORDS] = value;
    }
}

// Fetches units from the home layout. Fetching only loads.

// The word of a unit's item in a plane with `bits` of each code that has quad `q`.
fn quad_word(item: vec4<u32>, bits: u32, unit: u32, q: u32) -> u32 {
    return pick(item, select(q % bits, q % 2u + unit % 2u * 2u, bits == 2u));
}

// Moves each bit `down` places and `up` places.
fn shifted(word: u32, down: u32, up: u32) -> u32 {
    return (word >> (max(down, up) - up)) << (max(down, up) - down);
}

#each AT_HOME
fn $_word(plane: Plane, row: u32, first: u32, i: u32) -> u32 {
    return $_data[$_word_at(plane, row, first, i)][row % 4u];
}

fn $_fetch(row: u32, first: u32, i: u32) -> Unit {
    var unit: Unit;
    unit.index = first + i;
    @unroll for (var v = 0u; v < $_VECTORS; v++) {
        unit.body[v] = $_data[$_vector_at($_BODY, row, first, i, v)];
    }
#if $_TAIL_BITS == 1
    unit.tails.x = $_word($_TAILS, row, first, i);
#end
#if $_TAIL_BITS == 2
    unit.tails = $_data[$_vector_at($_TAILS, row, first, i, 0u)];
#end
#if $_BLOCKS
    unit.factors = $_word($_FACTORS, row, first, i);
#end
#if $_HEAD_BITS
    unit.head = $_word($_HEADS, row, first, i);
#end
#if $_REST_BITS
    unit.rest = $_word($_RESTS, row, first, i);
#end
    return unit;
}

#if $_BLOCKS
fn $_fields(unit: Unit) -> Fields {
    var fields: Fields;
    @unroll for (var q = 0u; q < 8; q++) {
        let body = quad_word(unit.body[q % $_BODY_BITS / 4u], $_BODY_BITS, unit.index, q) << (q - q % $_BODY_BITS);
#if $_TAIL_BITS
        let tail = shifted(quad_word(unit.tails, $_TAIL_BITS, unit.index, q), $_BODY_BITS, q - q % $_TAIL_BITS);
        fields.quads[q] = (body & top_mask($_BODY_BITS)) | (tail & ~top_mask($_BODY_BITS));
#else
        fields.quads[q] = body;
#end
    }
    fields.factors = unit.factors >> item_shift($_FACTORS, unit.index);
    fields.record = unit.head >> item_shift($_HEADS, unit.index);
#if $_REST_BITS
    let rest = unit.rest >> item_shift($_RESTS, unit.index);
    fields.record = low_bits(fields.record, $_HEAD_BITS) | (rest << $_HEAD_BITS);
#end
    return fields;
}
#end
#end

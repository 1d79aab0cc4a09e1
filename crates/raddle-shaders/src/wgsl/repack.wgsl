// Copies a matrix from the file's layout into the home layout. A thread has STRETCH units of a row, which share their
// cells with no others.

#if matrix_BLOCKS
// The item of a plane that has the `bits` bits of each code that lie below its top `above`.
fn code_item(fields: Fields, bits: u32, above: u32) -> vec4<u32> {
    var item = vec4(0u);
    @unroll for (var q = 0u; q < 8; q++) {
        let word = ((fields.quads[q] << above) & top_mask(bits)) >> (q - q % bits);
        item |= select(vec4(0u), vec4(word), vec4(0u, 1u, 2u, 3u) == vec4(q % bits));
    }
    return item;
}

// Adds a unit's item to `word`, and stores that once it is full.
fn deposit(plane: Plane, word: ptr<function, u32>, row: u32, unit: u32, item: u32) {
    *word |= item << item_shift(plane, unit);
    if plane.bits != 0u && ((unit + 1u) % plane.cover == 0u || unit + 1u == UNITS) {
        words_data[home_word_at(plane, row, unit, 0u) * 4u + row % 4u] = *word;
        *word = 0u;
    }
}

// Stores the items of the units `first` and `first + 1`, of a plane of codes.
fn store_codes(plane: Plane, row: u32, first: u32, even: Fields, odd: Fields, above: u32) {
    let bits = plane.bits / UNIT;
    let items = array(code_item(even, bits, above), code_item(odd, bits, above));
    @unroll for (var i = 0u; i < 2; i++) {
        if bits == 4u {
            vectors_data[home_vector_at(plane, row, first, i, 0u)] = items[i];
        } else if bits == 1u {
            words_data[home_word_at(plane, row, first, i) * 4u + row % 4u] = items[i].x;
        }
    }
    if bits == 2u {
        vectors_data[home_vector_at(plane, row, first, 0u, 0u)] = vec4(items[0].xy, items[1].xy);
    }
}
#end

fn run(group: u32) {
    let index = group * THREADS + thread;
    let row = index / (home_GROUP_ROWS * STRETCHES) * home_GROUP_ROWS + index % home_GROUP_ROWS;
    let start = index / home_GROUP_ROWS % STRETCHES * STRETCH;
    if row >= matrix_ROWS {
        return;
    }
    var factors = 0u;
    var heads = 0u;
    var rests = 0u;
    for (var pair = start / 2u; pair < min(start + STRETCH, UNITS) / 2u; pair++) {
        let units = array(matrix_fetch(row, 2u * pair, 0u), matrix_fetch(row, 2u * pair, 1u));
#if home_BODY_BITS / 8
        @unroll for (var i = 0u; i < 2; i++) {
            @unroll for (var v = 0u; v < matrix_VECTORS; v++) {
                vectors_data[home_vector_at(home_BODY, row, 2u * pair, i, v)] = units[i].body[v];
            }
        }
#else
        store_codes(home_BODY, row, 2u * pair, matrix_fields(units[0]), matrix_fields(units[1]), 0u);
#end
#if home_TAIL_BITS
        store_codes(home_TAILS, row, 2u * pair, matrix_fields(units[0]), matrix_fields(units[1]), home_BODY_BITS);
#end
#if matrix_BLOCKS
        @unroll for (var i = 0u; i < 2; i++) {
            let fields = matrix_fields(units[i]);
            deposit(home_FACTORS, &factors, row, 2u * pair + i, fields.factors);
            deposit(home_HEADS, &heads, row, 2u * pair + i, low_bits(fields.record, home_HEAD_BITS));
            deposit(home_RESTS, &rests, row, 2u * pair + i, fields.record >> home_HEAD_BITS);
        }
#end
    }
}

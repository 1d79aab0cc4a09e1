// Fetches units from rows of blocks as the file has them. Fetching also takes them apart.

// `raddle_quant::Part`, with its start in bits.
struct Part {
    first: u32,
    count: u32,
    width: u32,
    shift: u32,
    start: u32,
    run: u32,
    layers: u32,
}

// How many bits a part's number `n` lies after its first. For numbers with no bit in common, it is additive.
fn distance_of(part: Part, n: u32) -> u32 {
    return (n / part.run / part.layers * part.run + n % part.run) * 8u + n / part.run % part.layers * part.width;
}

// The 16 bytes that follow the first `skip` of 32.
fn funnel(low: vec4<u32>, high: vec4<u32>, skip: u32) -> vec4<u32> {
    let first = select(low, vec4(low.zw, high.xy), (skip & 8u) != 0u);
    let more = select(high.xy, high.zw, (skip & 8u) != 0u);
    let words = select(first, vec4(first.yzw, more.x), (skip & 4u) != 0u);
    let next = vec4(words.yzw, select(more.x, more.y, (skip & 4u) != 0u));
    let bits = skip % 4u * 8u;
    return (words >> vec4(bits)) | ((next << vec4(1u)) << vec4(31u - bits));
}

// What a part has of the codes of quad `q`, from the bytes of a unit that begins at bit `skip` of them.
fn part_of_quad(part: Part, low: vec4<u32>, high: vec4<u32>, skip: u32, q: u32) -> u32 {
    let bit = distance_of(part, 4u * q);
    let word = pick(select(low, high, bit >= 128u), bit / 32u) >> (bit % 32u + skip);
    // Single bits that lie side by side are spread over the bytes.
    let bytes = select(word, (word & 15u) * 0x00204081u, part.run == 1u);
    return (bytes & (low_bits(255u, part.width) * BYTES)) << part.shift;
}

// What a part has of a group's numbers, from the 16 bytes at `start` of the block.
fn part_of_group(part: Part, bytes: vec4<u32>, start: u32, group: u32) -> u32 {
    let bit = part.start - 8u * start + distance_of(part, group - part.first);
    let bits = low_bits(pick(bytes, bit / 32u) >> (bit % 32u), part.width) << part.shift;
    return select(0u, bits, group - part.first < part.count);
}

#each BLOCK_BYTES
// The 16 bytes that lie `start + 16 * (far + near)` after the byte `block`. The compiler knows `start` and `near`, and
// so can drop what alignment makes needless, and share loads.
fn $_bytes(block: u32, start: u32, far: u32, near: u32) -> vec4<u32> {
    let alignment = 1u << countTrailingZeros($_BLOCK_BYTES | start | 16u);
    let first = (block + start) / 16u + far;
    let low = $_data[min(first + near, $_LAST_VECTOR)];
    let high = $_data[min(first + (near + 1u), $_LAST_VECTOR)];
    return funnel(low, high, (block + start) & (16u - alignment));
}

fn $_fetch(row: u32, first: u32, i: u32) -> Unit {
    // The unit that pads a row repeats the last block, and meets only zeros.
    let in_row = min(first / $_BLOCK_UNITS + i / $_BLOCK_UNITS, $_ROW_BLOCKS - 1u);
    let block = (row * $_STRIDE + $_FIRST + in_row) * $_BLOCK_BYTES;
    var unit: Unit;

    @unroll for (var p = 0u; p < $_CODE_PART_COUNT; p++) {
        const PART = $_CODE_PARTS[p];
        let far = distance_of(PART, first % $_BLOCK_UNITS * UNIT);
        let near = distance_of(PART, i % $_BLOCK_UNITS * UNIT);
        let low = $_bytes(block, PART.start / 8u, far / 128u, near / 128u);
        let high = $_bytes(block, PART.start / 8u, far / 128u, near / 128u + 1u);
        @unroll for (var q = 0u; q < 8; q++) {
            unit.body[q / 4u][q % 4u] |= part_of_quad(PART, low, high, far % 8u + near % 8u, q);
        }
    }
    @unroll for (var v = 0u; v < 2; v++) {
        unit.body[v] = (unit.body[v] << vec4(8u - $_BITS)) ^ vec4((0x80u ^ $_CODE_SIGN) * BYTES);
    }

    @unroll for (var f = 0u; f < $_FACTOR_COUNT; f++) {
        let at = block + $_FACTOR_BYTES[f].x;
        let bytes = $_data[at / 16u][at / 4u % 4u] >> (at % 4u * 8u);
        unit.factors |= low_bits(bytes, 8u * $_FACTOR_BYTES[f].y) << (16u * f);
    }

#if $_RECORD_PART_COUNT
    let bytes = $_bytes(block, $_RECORD_START, 0u, 0u);
    @unroll for (var g = 0u; g < $_UNIT_GROUPS; g++) {
        let group = (first % $_BLOCK_UNITS + i % $_BLOCK_UNITS) * $_UNIT_GROUPS + g;
        var numbers = $_SCALE_SIGN;
        @unroll for (var p = 0u; p < $_RECORD_PART_COUNT; p++) {
            numbers ^= part_of_group($_RECORD_PARTS[p], bytes, $_RECORD_START, group);
        }
        unit.head |= numbers << (g * ($_SCALE_BITS + $_MIN_BITS));
    }
#end
    return unit;
}

fn $_fields(unit: Unit) -> Fields {
    var fields = Fields(array<u32, 8>(), unit.factors, unit.head);
    @unroll for (var q = 0u; q < 8; q++) {
        fields.quads[q] = unit.body[q / 4u][q % 4u];
    }
    return fields;
}
#end

// Fetches units from plain rows of floats, which need no alignment. Past the end of a row there are zeros.

#each FLOAT_ROWS
fn $_fetch(row: u32, first: u32, i: u32) -> Unit {
    const PER_WORD = 32u / $_BITS;
    const PER_VECTOR = 4u * PER_WORD;
    var unit: Unit;
#if $_ALIGNED
    let start = row * ($_STRIDE / PER_VECTOR) + $_FIRST / PER_VECTOR;
    @unroll for (var v = 0u; v < $_VECTORS; v++) {
        const ROW = $_COLS / PER_VECTOR;
        let within = (first + i) * $_VECTORS + v;
        unit.body[v] = select(vec4(0u), $_data[start + min(within, ROW - 1u)], within < ROW);
    }
#else
    @unroll for (var e = 0u; e < UNIT; e++) {
        let col = (first + i) * UNIT + e;
        let at = row * $_STRIDE + $_FIRST + min(col, $_COLS - 1u);
        let bits = extractBits($_data[at / PER_VECTOR][at / PER_WORD % 4u], at % PER_WORD * $_BITS, $_BITS);
        unit.body[e / PER_VECTOR][e / PER_WORD % 4u] |= select(0u, bits, col < $_COLS) << (e % PER_WORD * $_BITS);
    }
#end
    return unit;
}
#end

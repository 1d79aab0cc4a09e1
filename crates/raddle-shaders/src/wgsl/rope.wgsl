// Rotates each head of `x` by the angles in `table`, a pair to each thread.

const PAIRS = table_COLS / 2u;

fn element(row: u32, item: u32) {
    let pair = item % PAIRS;
    let head = item / PAIRS * table_COLS;
#if HALVES
    let cols = head + vec2(pair, pair + PAIRS);
#else
    let cols = head + vec2(2u * pair, 2u * pair + 1u);
#end
    let cosine = table(row, pair);
    let sine = table(row, PAIRS + pair);
    let a = x(row, cols.x);
    let b = x(row, cols.y);
    set_out(row, cols.x, a * cosine - b * sine);
    set_out(row, cols.y, b * cosine + a * sine);
}

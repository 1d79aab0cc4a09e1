// Rotates the first columns of each head of `x` by the angles in `table`, an element to each thread.

const PAIRS = table_COLS / 2u;

fn element(row: u32, col: u32) {
    let within = col % HEAD_DIM;
    if within >= table_COLS {
        set_out(row, col, x(row, col));
        return;
    }
#if HALVES
    let pair = within % PAIRS;
    let is_first = within < PAIRS;
    let distance = PAIRS;
#else
    let pair = within / 2u;
    let is_first = within % 2u == 0u;
    let distance = 1u;
#end
    let other = x(row, select(col - distance, col + distance, is_first));
    set_out(row, col, x(row, col) * table(row, pair) + select(other, -other, is_first) * table(row, PAIRS + pair));
}

// a, b -> out, element by element. A `b` of one row applies to every row, and one of one column to every column.

fn element(row: u32, col: u32) {
    let right = b(min(row, b_ROWS - 1u), min(col, b_COLS - 1u));
#if MULTIPLY
    set_out(row, col, a(row, col) * right);
#else
    set_out(row, col, a(row, col) + right);
#end
}

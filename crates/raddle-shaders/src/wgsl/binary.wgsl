// a, b -> out, element by element, a quad to each thread. A `b` of one row applies to every row, and one of one column
// to every column.

fn element(row: u32, quad: u32) {
    let col = 4u * quad;
#if b_COLS == 1
    let right = vec4(b(min(row, b_ROWS - 1u), 0u));
#else
    let right = b_quad(min(row, b_ROWS - 1u), col);
#end
#if MULTIPLY
    set_out_quad(row, col, a_quad(row, col) * right, a_COLS - col);
#else
    set_out_quad(row, col, a_quad(row, col) + right, a_COLS - col);
#end
}

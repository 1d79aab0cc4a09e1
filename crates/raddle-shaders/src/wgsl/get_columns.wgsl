// Copies the columns of `x` that `columns` names, or zeros.

fn element(row: u32, col: u32) {
    let wanted = columns_data[col];
    set_out(row, col, select(0.0, x(row, min(wanted, x_COLS - 1u)), wanted < x_COLS));
}

// Copies the rows that are wanted, with WIDTH threads to a row.

fn element(row: u32, item: u32) {
    if wanted_data[row] != 0u {
        for (var col = 4u * item; col < x_COLS; col += 4u * WIDTH) {
            set_out_quad(row, col, x_quad(row, col), x_COLS - col);
        }
    }
}

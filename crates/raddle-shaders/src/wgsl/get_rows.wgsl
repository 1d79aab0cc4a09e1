// Decodes the rows of a table that `indices` name, a unit to each thread.

fn element(row: u32, unit: u32) {
    let index = indices_data[row];
    var values: Values;
    if index >= FIRST && index - FIRST < table_rows() {
        values = table_values(table_fetch(index - FIRST, unit, 0u));
    }
    @unroll for (var i = 0u; i < UNIT / 4; i++) {
        let col = unit * UNIT + 4u * i;
        if col < out_COLS {
            set_out_quad(row, col, values[i], out_COLS - col);
        }
    }
}

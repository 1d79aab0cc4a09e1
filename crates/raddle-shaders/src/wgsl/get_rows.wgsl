// Decodes the rows of a table that `indices` name, a unit to each thread.

fn element(row: u32, unit: u32) {
    let index = indices_data[row];
    var values: Values;
    if index >= FIRST && index - FIRST < table_rows() {
        values = table_values(table_fetch(index - FIRST, unit, 0u));
    }
    for (var i = 0u; i < min(UNIT, out_COLS - unit * UNIT); i++) {
        set_out(row, unit * UNIT + i, values[i / 4u][i % 4u]);
    }
}

// Copies the rows of a table of indices that `indices` name, a word to each thread.

fn element(row: u32, col: u32) {
    let index = indices_data[row];
    var word = 0u;
    if index >= FIRST && index - FIRST < table_rows() {
        word = table_data[(index - FIRST) * table_STRIDE + table_FIRST + col];
    }
    out_data[row * WIDTH + col] = word;
}

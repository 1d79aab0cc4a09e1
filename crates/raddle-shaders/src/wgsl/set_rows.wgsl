// Replaces the rows of `state` that `indices` name with those of `values`.

fn element(row: u32, col: u32) {
    let index = indices_data[row];
    if index < state_rows() {
        set_state(index, col, values(row, col));
    }
}

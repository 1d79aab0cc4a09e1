// Replaces the ids that stand for a row of `table` with the token in that row.

fn element(row: u32, item: u32) {
    var id = ids_data[row];
    if id >= RECALLED {
        let token = table(min(id - RECALLED, table_rows() - 1u), 0u);
        id = select(0xffffffffu, u32(max(token, 0.0)), id - RECALLED < table_rows() && token >= 0.0);
    }
    out_data[row] = id;
}

// Copies some neighbouring parts of a concatenation, the first of which begins at column START.

fn element(row: u32, item: u32) {
    let col = START + item;
#each PLACE
    if col - $_PLACE < $_COLS {
        set_out(row, col, $(row, col - $_PLACE));
    }
#end
}

// x -> out, element by element, a quad to each thread.

fn element(row: u32, quad: u32) {
    let col = 4u * quad;
    set_out_quad(row, col, activation(x_quad(row, col)), x_COLS - col);
}

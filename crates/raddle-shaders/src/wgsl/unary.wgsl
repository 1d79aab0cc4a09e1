// x -> out, element by element.

fn element(row: u32, col: u32) {
    set_out(row, col, activation(vec4(x(row, col))).x);
}

// Gives one thread to each of the WIDTH items in each live row of `domain`.
// A kernel supplies `fn element(row: u32, item: u32)`.

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index / WIDTH < domain_rows() {
        element(index / WIDTH, index % WIDTH);
    }
}

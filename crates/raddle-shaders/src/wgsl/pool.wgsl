// The layout of a KV pool. A page holds, for each head, the keys of its positions and then their values, each as
// HEAD_DIM halves in a row.

const NO_PAGE = 0xffffffffu;
const KEY = 0u;
const VALUE = 1u;
const HEAD_WORDS = HEAD_DIM / 2u;

// The row of the pool that holds a position, or NO_PAGE.
fn page_of(sequence: u32, position: u32) -> u32 {
    let column = position / PAGE_TOKENS;
    // Clamping, rather than a branch, lets the load start before the live rows are known.
    let page = pages_data[min(sequence, pages_ROWS - 1u) * pages_COLS + min(column, pages_COLS - 1u)];
    let listed = sequence < pages_rows() && column < pages_COLS;
    return select(NO_PAGE, page - FIRST_PAGE, listed && page >= FIRST_PAGE && page - FIRST_PAGE < pool_rows());
}

// Which row of HEAD_DIM halves holds a position's KEY or VALUE.
fn slot_of(page: u32, head: u32, kind: u32, position: u32) -> u32 {
    return ((page * KV_HEADS + head) * 2u + kind) * PAGE_TOKENS + position % PAGE_TOKENS;
}

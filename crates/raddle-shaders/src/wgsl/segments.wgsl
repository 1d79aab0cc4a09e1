// Fetches from whichever of a matmul's matrices a place names. Each stacks the rows of EXPERTS experts.

// The RUN units from `first`. A place past the end repeats the last row.
fn fetch(place: Place, expert: u32, first: u32) -> array<Unit, RUN> {
    var units: array<Unit, RUN>;
    // This changes nothing, but lets the compiler work out where each unit's bits are.
    let start = first & ~(RUN - 1u);
    switch place.segment {
#each MATRIX
#if $_MATRIX
        case $_MATRIX: {
#else
        default: {
#end
            @unroll for (var i = 0u; i < RUN; i++) {
                const HEIGHT = $_ROWS / EXPERTS;
                units[i] = $_fetch(expert * HEIGHT + min(place.row, HEIGHT - 1u), start, i);
            }
        }
#end
    }
    return units;
}

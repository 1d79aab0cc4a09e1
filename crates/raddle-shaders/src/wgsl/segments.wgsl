// Fetches from whichever of a matmul's matrices a place names. Each stacks the rows of EXPERTS experts.

// The RUN units from `first`. A place past the end, which WHOLE_TILES do not have, repeats the last row.
fn fetch(place: Place, expert: u32, first: u32) -> array<Unit, RUN> {
    var units: array<Unit, RUN>;
    switch place.segment {
#each MATRIX
#if $_MATRIX
        case $_MATRIX: {
#else
        default: {
#end
            @unroll for (var i = 0u; i < RUN; i++) {
                const HEIGHT = $_ROWS / EXPERTS;
                let row = select(min(place.row, HEIGHT - 1u), place.row, WHOLE_TILES == 1u);
                units[i] = $_fetch(expert * HEIGHT + row, first, i);
            }
        }
#end
    }
    return units;
}

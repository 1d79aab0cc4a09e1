// Fetches from whichever of a matmul's matrices a place names.

// The RUN units from `first`. A place past the end repeats the last row.
fn fetch(place: Place, first: u32) -> array<Unit, RUN> {
    var units: array<Unit, RUN>;
    switch place.segment {
#each MATRIX
#if $_MATRIX
        case $_MATRIX: {
#else
        default: {
#end
            @unroll for (var i = 0u; i < RUN; i++) {
                units[i] = $_fetch(min(place.row, $_ROWS - 1u), first, i);
            }
        }
#end
    }
    return units;
}

// Multiplies tiles on cooperative matrices, with weights that never leave their lanes' registers.
//
// Only the activations go through workgroup memory, in the order that `to_halves` has interleaved them. A load of them
// has two stages. While one is multiplied, the next is stored and the one after that is on its way.

const STAGE_VECTORS = LOAD_UNITS * UNIT / 16u;
const PITCH = 2u * STAGE_VECTORS + PADDING;

var<workgroup> token_tile: array<vec4<f16>, 2u * TILE_TOKENS * PITCH>;

alias Vectors = array<vec4<u32>, VECTOR_LOADS>;

fn load_stage(batch: Batch, stage: u32) -> Vectors {
    var vectors: Vectors;
    @unroll for (var i = 0u; i < VECTOR_LOADS; i++) {
        let at = (i * THREADS + thread) % (TILE_TOKENS * STAGE_VECTORS);
#if BLOCK_VECTORS
        vectors[i] = staged_data[TOKENS_AT + batch.first * TOKEN_VECTORS + stage * (STAGE_VECTORS * TILE_TOKENS) + at];
#else
        vectors[i] = staged_data[token_start(batch, at / STAGE_VECTORS) + at % STAGE_VECTORS + stage * STAGE_VECTORS];
#end
    }
    return vectors;
}

fn stage_start(stage: u32) -> u32 {
    return stage % 2u * TILE_TOKENS * PITCH;
}

fn store_stage(stage: u32, vectors: Vectors) {
    @unroll for (var i = 0u; i < VECTOR_LOADS; i++) {
        let at = i * THREADS + thread;
        if at < TILE_TOKENS * STAGE_VECTORS {
            store_octet(stage_start(stage) + at / STAGE_VECTORS * PITCH + at % STAGE_VECTORS * 2u, vectors[i]);
        }
    }
}

fn multiply_as(segment: u32, tile: u32, batch: Batch, first: u32, last: u32) {
    let last_stage = (last + 1u) * 2u - 1u;
    var vectors = load_stage(batch, first * 2u);
    var units = load_units(segment, tile, batch, first);
    store_stage(first * 2u, vectors);
    vectors = load_stage(batch, min(first * 2u + 1u, last_stage));
    for (var index = first; index <= last; index++) {
        let rows = rows_of(segment, units);
        @unroll for (var part = 0u; part < 2; part++) {
            let stage = index * 2u + part;
            workgroupBarrier();
            store_stage(stage + 1u, vectors);
            vectors = load_stage(batch, min(stage + 2u, last_stage));
            if part == 0u {
                units = load_units(segment, tile, batch, min(index + 1u, last));
            }
            @unroll for (var k = 0u; k < DEPTHS / 2; k++) {
                let quads = quads_at(segment, rows, part * (DEPTHS / 2u) + k);
                var rights: array<Right, ROW_FRAGMENTS>;
                @unroll for (var r = 0u; r < ROW_FRAGMENTS; r++) {
                    rights[r] = right_of(quads[r][0], quads[r][1]);
                }
                accumulate(rights, stage_start(stage) + k * SIDE_QUADS);
            }
        }
    }
}

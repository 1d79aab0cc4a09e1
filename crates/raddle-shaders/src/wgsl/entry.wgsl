// The entry point of every shader, and access to its operands. A kernel supplies `fn run(group: u32)`.

// This invocation's place in its workgroup. Where the shader uses subgroups, each is a run of LANES of these.
var<private> thread: u32;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
#if LANES
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
#else
    @builtin(local_invocation_index) index: u32,
#end
) {
#if LANES
    // The remainder changes nothing, but tells the compiler the range.
    thread = (subgroup * LANES + lane) % THREADS;
#else
    thread = index;
#end
#each LEVELS
    $_load_levels();
#end
    let group = id.y * GRID_WIDTH + id.x;
    if group < GROUPS {
        run(group);
    }
}

#each ROWS
// The live rows.
fn $_rows() -> u32 {
#if $_VARIES
    return extents[$_EXTENT] * $_COPIES;
#else
    return $_ROWS;
#end
}
#end

#each INPUT
fn $(row: u32, col: u32) -> f32 {
    let at = row * $_STRIDE + $_FIRST + col;
    return $_data[at / 4u][at % 4u];
}

// The four elements from `col`, a multiple of 4, with zeros past the end of the row.
fn $_quad(row: u32, col: u32) -> vec4<f32> {
#if $_ALIGNED
    let quad = $_data[row * ($_STRIDE / 4u) + $_FIRST / 4u + min(col, $_COLS - 4u) / 4u];
    return select(vec4(0.0), quad, col < $_COLS);
#else
    let cols = col + vec4(0u, 1u, 2u, 3u);
    let at = min(cols, vec4($_COLS - 1u));
    return select(vec4(0.0), vec4($(row, at.x), $(row, at.y), $(row, at.z), $(row, at.w)), cols < vec4($_COLS));
#end
}
#end

#each OUTPUT
#if $_ALIGNED == 0
fn set_$(row: u32, col: u32, value: f32) {
    $_data[row * $_COLS + col] = value;
}
#end

// Stores the first `count` elements, or all if that is more. An aligned output only ever gets whole quads.
fn set_$_quad(row: u32, col: u32, quad: vec4<f32>, count: u32) {
#if $_ALIGNED
    $_data[row * ($_COLS / 4u) + col / 4u] = quad;
#else
    @unroll for (var i = 0u; i < 4; i++) {
        if i < count {
            set_$(row, col + i, quad[i]);
        }
    }
#end
}
#end

fn largest(v: vec4<f32>) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

fn total(v: vec4<f32>) -> f32 {
    return (v.x + v.y) + (v.z + v.w);
}

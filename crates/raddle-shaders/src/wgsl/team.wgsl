// Reductions over a team: an aligned run of TEAM threads, which all get the same result.
//
// The first SHUFFLES steps of the butterfly stay within a subgroup. If there are EXCHANGES after those, the whole
// workgroup must call together.

#if EXCHANGES
var<workgroup> exchanged: array<vec4<f32>, THREADS>;
#end

fn partner(value: vec4<f32>, step: u32) -> vec4<f32> {
#if SHUFFLES
    if step < SHUFFLES {
        return subgroupShuffleXor(value, 1u << step);
    }
#end
#if EXCHANGES
    workgroupBarrier();
    exchanged[thread] = value;
    workgroupBarrier();
    return exchanged[thread ^ (1u << step)];
#else
    return value;
#end
}

fn team_sum(value: vec4<f32>) -> vec4<f32> {
    var sum = value;
    @unroll for (var step = 0u; step < SHUFFLES + EXCHANGES; step++) {
        sum += partner(sum, step);
    }
    return sum;
}

fn team_max(value: f32) -> f32 {
    var most = value;
    @unroll for (var step = 0u; step < SHUFFLES + EXCHANGES; step++) {
        most = max(most, partner(vec4(most), step).x);
    }
    return most;
}

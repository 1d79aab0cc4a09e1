// Heads in the hands of teams, an octet to each thread. The whole workgroup calls these together.

#each NORMED
fn $_octet(token: u32, head: u32) -> Octet {
    let col = thread % TEAM * 8u;
#if $_NORMED
    let raw = Octet($_raw(token, head, col), $_raw(token, head, col + 4u));
    let factor = $_factor(team_sum(vec4(dot(raw[0], raw[0]) + dot(raw[1], raw[1]))).x);
#else
    let factor = 1.0;
#end
    return Octet($_turned(token, head, col) * factor, $_turned(token, head, col + 4u) * factor);
}
#end

#if STORES
// A token's KEY and VALUE.
alias Entry = array<Stored, 2>;

#if CODES
fn limited(octet: Octet) -> Octet {
    return Octet(clamp(octet[0], vec4(-LIMIT), vec4(LIMIT)), clamp(octet[1], vec4(-LIMIT), vec4(LIMIT)));
}

fn codes(quad: vec4<f32>, step: f32) -> u32 {
    let bytes = vec4<u32>(round(quad / max(step, 1e-30)) + 128.0) << vec4(0u, 16u, 8u, 24u);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}
#end

fn encode(token: u32, head: u32) -> Entry {
#if CODES
    let key = limited(keys_octet(token, head));
    let value = limited(values_octet(token, head));
    var sizes = vec4(largest(max(abs(key[0]), abs(key[1]))), largest(max(abs(value[0]), abs(value[1]))), 0.0, 0.0);
    // Four threads have a block.
    sizes = max(sizes, partner(sizes, 0u));
    let steps = max(sizes, partner(sizes, 1u)).xy / 127.0;
    let scales = nearest_halves(steps);
    return Entry(
        vec4(codes(key[0], steps.x), codes(key[1], steps.x), scales, 0u),
        vec4(codes(value[0], steps.y), codes(value[1], steps.y), scales, 0u),
    );
#else
    return Entry(narrow(keys_octet(token, head)), narrow(values_octet(token, head)));
#end
}

// Only the teams that have something to store call this.
fn store_entry(page: u32, head: u32, position: u32, entry: Entry) {
    let octet = thread % TEAM;
    if page == NO_PAGE || octet >= OCTETS {
        return;
    }
    @unroll for (var kind = 0u; kind < 2; kind++) {
#if VECTORS
        pool_data[vector_of(page, head, kind, position) + octet] = entry[kind];
#else
        const WORDS = 4u - 2u * CODES;
        @unroll for (var i = 0u; i < 4; i++) {
            if i < WORDS && octet * WORDS + i < HEAD_WORDS {
                pool_data[word_of(page, head, kind, position) + octet * WORDS + i] = entry[kind][i];
            }
        }
#end
    }
#if CODES
    if octet % 4u == 0u {
        pool_data[scales_of(page, head, position, octet)] = entry[KEY].z;
    }
#end
}
#end

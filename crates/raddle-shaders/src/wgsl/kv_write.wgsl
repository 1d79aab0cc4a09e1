// Stores keys and values in their pages, a head of a token to each team.

fn run(group: u32) {
    let first = group * (THREADS / TEAM);
    let live = keys_rows() * KV_HEADS;
    if first >= live {
        return;
    }
    // A team with no head repeats the last one, because the reductions need every thread.
    let wanted = first + thread / TEAM;
    let token = min(wanted, live - 1u) / KV_HEADS;
    let head = min(wanted, live - 1u) % KV_HEADS;
    let position = positions_data[token];
    let page = page_of(sequences_data[token], position);
    let entry = encode(token, head);
    if wanted < live {
        store_entry(page, head, position, entry);
    }
}

// What the recurrent kernels share. TURNS workgroups work on the same columns, each for the slots that leave its
// turn as their remainder.
//
// A kernel keeps one slot's state in registers, and supplies `load_state(slot)`, `store_state(slot)` and
// `clear_state()`.

const NO_SLOT = 0xffffffffu;

var<private> held_slot: u32 = NO_SLOT;

// Puts the state that a token advances in the registers, unless it has none.
fn enter_slot(slot: u32, position: u32) -> bool {
    if slot >= state_rows() {
        return false;
    }
    if slot != held_slot {
        leave_slot();
        load_state(slot);
        held_slot = slot;
    }
    if position == 0u {
        clear_state();
    }
    return true;
}

fn leave_slot() {
    if held_slot != NO_SLOT {
        store_state(held_slot);
    }
}

//! A device's timestamps on the host's time scale.

use std::time::{Duration, Instant};

use raddle_backend::Span;

use crate::script::Script;

/// A reading of a device's counter, and the host's time at that moment.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    /// The host's time.
    pub instant: Instant,
    /// The counter's value.
    pub ticks: u64,
    /// The length of a tick.
    pub tick_nanoseconds: f64,
    /// The counter's width, from 1 to 64, at which it wraps around.
    pub bits: u32,
}

impl Clock {
    /// The host's time when the counter showed `ticks`, which is less than half a wrap away from the reading.
    fn instant_at(&self, ticks: u64) -> Instant {
        let unused = u64::BITS - self.bits;
        let distance = (ticks.wrapping_sub(self.ticks) << unused).cast_signed() >> unused;
        let time = Duration::from_nanos((distance.unsigned_abs() as f64 * self.tick_nanoseconds) as u64);
        if distance < 0 { self.instant.checked_sub(time) } else { self.instant.checked_add(time) }
            .unwrap_or(self.instant)
    }

    /// The span of each interval of `script` that has commands. `ticks` has the counter's value at the start of the
    /// script and after each interval.
    pub fn spans(&self, script: &Script, ticks: &[u64]) -> Vec<Span> {
        let intervals = script.intervals.iter().zip(ticks.array_windows());
        let spans = intervals.map(|(interval, &[start, end])| Span {
            commands: interval.commands.clone(),
            time: self.instant_at(start)..self.instant_at(end),
        });
        spans.filter(|span| !span.commands.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_narrow_counter_wraps_in_both_directions() {
        let (instant, top) = (Instant::now(), (1 << 36) - 10);
        let clock = Clock { instant, ticks: top, tick_nanoseconds: 2.5, bits: 36 };
        assert_eq!(clock.instant_at(30), instant + Duration::from_nanos(100));
        assert_eq!(Clock { ticks: 30, ..clock }.instant_at(top), instant - Duration::from_nanos(100));
    }
}

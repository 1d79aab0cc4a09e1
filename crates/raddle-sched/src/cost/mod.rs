//! The cost model: how fast devices are, and how long plans take.

mod calibrate;
mod forecast;
mod probes;
mod rates;

pub use calibrate::calibrate;
pub use forecast::Forecast;
pub use rates::Rates;

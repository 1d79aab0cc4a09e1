//! Whole models on the real backends, always under the sanitizer.

mod batching;
mod engine;
mod families;
mod generation;
mod identity;
mod late;
mod limits;
mod memory;
mod overlap;
mod packing;
mod rig;
mod smollm2;

//! The scheduler, the verifier and the sanitizer, on simulated machines.
#![cfg(not(loom))]

mod faults;
mod fitting;
mod fusion;
mod graphs;
mod inputs;
mod machines;
mod mutation;
mod oracle;
mod passes;
mod random;
mod session;
mod streaming;
mod verifier;

//! Safe code cannot race. Each program that must not compile differs in one place from one that does.
//!
//! ```
//! # use raddle_sched::*; use raddle_ir::*;
//! fn step(session: &mut Session, class: ClassId, input: InputId, last: Ticket, output: OutputId) -> Result<(), Error> {
//!     let logits = session.read(last, output)?;
//!     let next = [logits[0]];
//!     drop(logits);
//!     let mut run = session.begin(class, Extents::ONES)?;
//!     run.set(input, &next)?;
//!     run.submit().map(drop)
//! }
//! ```
//!
//! An input cannot be written around its guard:
//!
//! ```compile_fail,E0133
//! # use raddle_sched::*; use raddle_ir::*;
//! fn step(session: &mut Session, class: ClassId, input: InputId, last: Ticket, output: OutputId) -> Result<(), Error> {
//!     let logits = session.read(last, output)?;
//!     let next = [logits[0]];
//!     drop(logits);
//!     let mut run = session.begin(class, Extents::ONES)?;
//!     run.set_unguarded(input, &next)?;
//!     run.submit().map(drop)
//! }
//! ```
//!
//! Nor after its run has been submitted:
//!
//! ```compile_fail,E0382
//! # use raddle_sched::*; use raddle_ir::*;
//! fn step(session: &mut Session, class: ClassId, input: InputId, last: Ticket, output: OutputId) -> Result<(), Error> {
//!     let logits = session.read(last, output)?;
//!     let next = [logits[0]];
//!     drop(logits);
//!     let mut run = session.begin(class, Extents::ONES)?;
//!     run.set(input, &next)?;
//!     run.submit().and_then(|_| run.set(input, &next))
//! }
//! ```
//!
//! And no run can start while an output is being read:
//!
//! ```compile_fail,E0502
//! # use raddle_sched::*; use raddle_ir::*;
//! fn step(session: &mut Session, class: ClassId, input: InputId, last: Ticket, output: OutputId) -> Result<(), Error> {
//!     let logits = session.read(last, output)?;
//!     let next = [logits[0]];
//!     let mut run = session.begin(class, Extents::ONES)?;
//!     run.set(input, &next)?;
//!     run.submit().map(drop)
//! }
//! ```
//!
//! Below the scheduler it is the same. This compiles:
//!
//! ```
//! # use raddle_backend::*;
//! fn fill(buffer: &Buffer) -> Result<(), Error> {
//!     let mut guard = buffer.write(0..4)?;
//!     let bytes = &mut guard[..];
//!     bytes.fill(1);
//!     guard.finish()
//! }
//! ```
//!
//! But the bytes cannot outlive their guard:
//!
//! ```compile_fail,E0505
//! # use raddle_backend::*;
//! fn fill(buffer: &Buffer) -> Result<(), Error> {
//!     let mut guard = buffer.write(0..4)?;
//!     let bytes = &mut guard[..];
//!     guard.finish().map(|()| bytes.fill(1))
//! }
//! ```
//!
//! And raw access and unverified work both need `unsafe`:
//!
//! ```
//! # use raddle_backend::*;
//! unsafe fn race(raw: &RawBuffer, device: &Device, program: &mut Program) {
//!     unsafe { device.submit(program, raddle_ir::Extents::ONES, []) };
//!     unsafe { raw.write(0, &[1]) };
//! }
//! ```
//!
//! ```compile_fail,E0133
//! # use raddle_backend::*;
//! fn race(raw: &RawBuffer) {
//!     raw.write(0, &[1]);
//! }
//! ```
//!
//! ```compile_fail,E0133
//! # use raddle_backend::*;
//! fn race(device: &Device, program: &mut Program) {
//!     device.submit(program, raddle_ir::Extents::ONES, []);
//! }
//! ```

//! What the sanitizer tells its user.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

/// A kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Hazard {
    /// A write is not ordered after an earlier read.
    WriteAfterRead,
    /// A read is not ordered after an earlier write.
    ReadAfterWrite,
    /// A write is not ordered after an earlier write.
    WriteAfterWrite,
    /// Two things that are alive at once share memory.
    Alias,
    /// A freed buffer is used.
    UseAfterFree,
    /// A buffer is freed while work may still use it.
    FreeInUse,
    /// Bytes are read that nothing has written.
    NeverWritten,
    /// A write may not have left its writer's caches.
    MissingFlush,
    /// The host may read a device's write from its own stale caches.
    MissingInvalidate,
    /// A sequence writes a KV page that is not its own.
    ForeignPage,
    /// A sequence writes a KV page that it shares.
    SharedPage,
    /// Imported memory changed, with no guard, while work was reading it.
    WriteBehindGuard,
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WriteAfterRead => "write-after-read",
            Self::ReadAfterWrite => "read-after-write",
            Self::WriteAfterWrite => "write-after-write",
            Self::Alias => "alias",
            Self::UseAfterFree => "use-after-free",
            Self::FreeInUse => "free-in-use",
            Self::NeverWritten => "read of bytes never written",
            Self::MissingFlush => "missing flush",
            Self::MissingInvalidate => "missing invalidate",
            Self::ForeignPage => "write to another sequence's KV page",
            Self::SharedPage => "write to a shared KV page",
            Self::WriteBehindGuard => "write behind the guard",
        })
    }
}

/// One fault. It prints in the manner of ThreadSanitizer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// What kind it is.
    pub hazard: Hazard,
    /// The tensor, if either access names one.
    pub tensor: Option<String>,
    /// The buffer and its device.
    pub buffer: String,
    /// The bytes, within the buffer.
    pub range: Range<u64>,
    /// The access at fault, with its node or source line.
    pub access: String,
    /// The earlier access that it collides with, if there is one.
    pub earlier: Option<String>,
    /// What should have been there.
    pub missing: String,
    /// What to do.
    pub remedy: &'static str,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hazard, tensor, buffer, range, access, earlier, missing, remedy } = self;
        writeln!(f, "==================\nWARNING: RaddleSanitizer: {hazard}")?;
        let tensor = tensor.as_ref().map_or(String::new(), |tensor| format!("tensor {tensor:?}, "));
        writeln!(f, "  Location: {tensor}bytes {range:?} of {buffer}\n  Access:   {access}")?;
        earlier.iter().try_for_each(|earlier| writeln!(f, "  Previous: {earlier}"))?;
        write!(f, "  Missing:  {missing}\n  Remedy:   {remedy}\n==================")
    }
}

/// How much has been checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Reports made.
    pub hazards: u64,
    /// Ranges read or written, by anyone.
    pub accesses: u64,
    /// Those among them by the host.
    pub host_accesses: u64,
    /// Dispatches and copies.
    pub commands: u64,
    /// Submissions.
    pub submissions: u64,
    /// Buffers allocated.
    pub buffers: u64,
    /// How many records the sanitizer holds now, which is what its memory is proportional to.
    pub records: usize,
    /// The time spent checking, all of it on the threads that caused the events.
    pub time: Duration,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hazards, accesses, host_accesses, commands, submissions, buffers, time, .. } = self;
        write!(
            f,
            "{hazards} hazards in {accesses} accesses ({host_accesses} by the host) to {buffers} buffers, \
             {commands} commands in {submissions} submissions; checking took {time:.1?}"
        )
    }
}

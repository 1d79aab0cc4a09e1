//! Puts a hazard into words: its place, both accesses, the missing edge and the remedy.

use std::ops::Range;

use raddle_backend::BufferKey;

use crate::access::Access;
use crate::checker::Checker;
use crate::report::{Hazard, Report};

/// A hazard, before it has been put into words.
pub(crate) struct Finding {
    pub(crate) hazard: Hazard,
    /// Within the buffer.
    pub(crate) range: Range<u64>,
    pub(crate) earlier: Option<Access>,
}

impl Checker {
    /// A report that has only its place and its remedy so far.
    pub(crate) fn blank(&self, hazard: Hazard, key: BufferKey, range: Range<u64>, remedy: &'static str) -> Report {
        let (access, missing) = Default::default();
        Report {
            hazard,
            tensor: None,
            buffer: self.title(key).to_owned(),
            range,
            access,
            earlier: None,
            missing,
            remedy,
        }
    }

    fn title(&self, key: BufferKey) -> &str {
        let freed = || self.tombstones.iter().find(|(freed, _)| *freed == key).map(|(_, title)| title);
        self.buffers.get(&key).map(|buffer| &buffer.title).or_else(freed).map_or("a freed buffer", String::as_str)
    }

    pub(crate) fn report(&mut self, access: &Access, Finding { hazard, range, earlier }: Finding) {
        let fixed = |missing: &str, remedy| (missing.to_owned(), remedy);
        let (missing, remedy) = match (hazard, &earlier) {
            (Hazard::Alias, _) => fixed("separate memory for two tensors that are alive at once", "verify the plan"),
            (Hazard::UseAfterFree, _) => {
                fixed("an owner of the buffer", "keep a Buffer for as long as its raw handle is used")
            }
            (Hazard::NeverWritten, _) => {
                fixed("a write or a copy that fills these bytes", "set every input, and verify the plan")
            }
            (Hazard::MissingFlush, Some(write)) if !write.is_host_side(&self.clocks) => fixed(
                "a barrier at the end of the writer's submission",
                "make the backend close each submission with a barrier to the host",
            ),
            (Hazard::MissingFlush, _) => {
                fixed("a flush between the two", "write through a guard, which flushes, or add a Relay::Flush")
            }
            (Hazard::MissingInvalidate, _) => fixed(
                "an invalidation between the two",
                "read through a guard, which invalidates, or add a Relay::Invalidate",
            ),
            (Hazard::ForeignPage, _) => {
                fixed("a page that the sequence owns", "allocate the page before the page table names it")
            }
            (Hazard::SharedPage, _) => {
                fixed("a page that the sequence has to itself", "copy a shared page before writing to it")
            }
            (Hazard::WriteBehindGuard, _) => {
                fixed("a guard around the write", "change imported memory only through Buffer::write")
            }
            (_, earlier) => access.missing_edge(earlier.as_ref().unwrap_or(access), &self.clocks),
        };
        let tensor = access.tensor().or_else(|| earlier.as_ref()?.tensor()).map(str::to_owned);
        let earlier = earlier.as_ref().map(|earlier| {
            let mut text = earlier.describe(&self.clocks);
            if let Some(other) = earlier.tensor().filter(|other| Some(*other) != tensor.as_deref()) {
                text += &format!(", of tensor {other:?}");
            }
            if earlier.buffer != access.buffer {
                text += &format!(", through the alias {}", self.title(earlier.buffer));
            }
            text
        });
        let blank = self.blank(hazard, access.buffer, range, remedy);
        let (access, earlier) = match (hazard, access.describe(&self.clocks)) {
            (Hazard::WriteBehindGuard, read) => {
                ("a write that the sanitizer did not see: the bytes have changed".to_owned(), Some(read))
            }
            (_, access) => (access, earlier),
        };
        self.add(Report { tensor, access, earlier, missing, ..blank });
    }
}

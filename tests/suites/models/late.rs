//! Makes a blocking backend as late as is legal: nothing runs until somebody waits for it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use raddle::backend::{
    Backend, Bindings, Command, DeviceInfo, Executable, Execution, Fault, Memory, Support, Timing, Usage,
};
use raddle::ir::{Extents, HomeLayout, Kernel, MatrixUse, TensorType};

type Shared = Arc<Mutex<Box<dyn Executable>>>;
type Pending = Arc<Mutex<VecDeque<(Shared, Extents, u64)>>>;

pub struct Late {
    inner: Box<dyn Backend>,
    info: DeviceInfo,
    pending: Pending,
}

impl Late {
    pub fn new(inner: Box<dyn Backend>) -> Self {
        let mut info = inner.info().clone();
        info.capabilities.execution = Execution::Queued;
        Self { inner, info, pending: Pending::default() }
    }
}

// SAFETY: the inner backend keeps the promises, and `wait` runs everything up to its value, in order.
unsafe impl Backend for Late {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn support(&self, kernel: &Kernel) -> Option<Support> {
        self.inner.support(kernel)
    }

    fn home_layout(&self, ty: &TensorType, usage: MatrixUse) -> Option<HomeLayout> {
        self.inner.home_layout(ty, usage)
    }

    fn pack(&self, ty: &TensorType, rows: &[u8], group: &mut [u8]) {
        self.inner.pack(ty, rows, group);
    }

    fn allocate(&self, bytes: u64, usage: Usage) -> Result<Box<dyn Memory>, Fault> {
        self.inner.allocate(bytes, usage)
    }

    fn compile(
        &self,
        commands: &[Command],
        memory: Bindings<'_>,
        timing: Timing,
    ) -> Result<Box<dyn Executable>, Fault> {
        Ok(Box::new(Deferred(
            Arc::new(Mutex::new(self.inner.compile(commands, memory, timing)?)),
            self.pending.clone(),
        )))
    }

    fn wait(&self, value: u64) -> Result<(), Fault> {
        let mut pending = self.pending.lock();
        while let Some((executable, live, value)) = pending.pop_front_if(|(.., next)| *next <= value) {
            // SAFETY: what the caller of the deferred `submit` promised holds until this wait returns.
            unsafe { executable.lock().submit(&live, value) }?;
        }
        Ok(())
    }
}

struct Deferred(Shared, Pending);

impl Executable for Deferred {
    unsafe fn submit(&mut self, live: &Extents, value: u64) -> Result<(), Fault> {
        self.1.lock().push_back((self.0.clone(), *live, value));
        Ok(())
    }
}

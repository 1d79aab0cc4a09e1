//! Keeps slow work off the thread that moves the bytes.

use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use crate::refusal::{Answered, Refusal};

/// Queues `work` for another thread. If the future is dropped first, as when a client leaves, it is never begun.
pub(super) fn offload<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Answered<T>> {
    let (sender, receiver) = oneshot::channel();
    let task = spawn_blocking(move || {
        if !sender.is_closed() {
            sender.send(work()).ok();
        }
    });
    async move {
        task.await.map_err(Refusal::internal)?;
        receiver.await.map_err(Refusal::internal)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn work_that_nobody_awaits_is_not_begun() {
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
        let ((open, gate), (report, reports)) = (mpsc::channel(), mpsc::channel());
        runtime.block_on(async {
            let first = offload(move || gate.recv().unwrap());
            drop(offload(move || report.send(()).unwrap()));
            open.send(7).unwrap();
            assert_eq!(first.await.unwrap(), 7);
        });
        assert!(reports.recv().is_err());
    }
}

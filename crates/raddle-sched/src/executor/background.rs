//! Preparing size classes on a thread of their own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};

use raddle_ir::Extents;

use super::ring::Ring;
use crate::error::Error;

/// A thread that makes some rings in turn. Dropping it waits only for the one in progress.
pub(super) struct Background {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// The thread holds an order's lock while it makes that ring.
    orders: Vec<(Extents, Mutex<Order>)>,
    is_cancelled: AtomicBool,
}

enum Order {
    Open,
    Made(Box<Ring>),
    /// It has been taken, or has failed.
    Closed,
}

impl Background {
    /// A ring that cannot be made here is left to whoever needs it, and can report why.
    pub(super) fn start(
        capacities: Vec<Extents>,
        make: impl Fn(Extents) -> Result<Ring, Error> + Send + 'static,
    ) -> Self {
        let orders = capacities.into_iter().map(|capacity| (capacity, Mutex::new(Order::Open))).collect();
        let shared = Arc::new(Shared { orders, is_cancelled: AtomicBool::new(false) });
        let own = shared.clone();
        let work = move || {
            for (capacity, order) in own.orders.iter().take_while(|_| !own.is_cancelled.load(Ordering::Relaxed)) {
                if let Ok(mut order) = order.lock()
                    && matches!(*order, Order::Open)
                {
                    *order = make(*capacity).map_or(Order::Closed, |ring| Order::Made(Box::new(ring)));
                }
            }
        };
        Self { shared, thread: Builder::new().name("raddle prepare".to_owned()).spawn(work).ok() }
    }

    pub(super) fn has(&self, capacity: Extents) -> bool {
        self.shared.orders.iter().any(|(ordered, _)| *ordered == capacity)
    }

    /// The ring for `capacity`, if it is made or in progress. Otherwise the thread will now leave it out.
    pub(super) fn take(&self, capacity: Extents) -> Option<Ring> {
        let (_, order) = self.shared.orders.iter().find(|(ordered, _)| *ordered == capacity)?;
        match std::mem::replace(&mut *order.lock().ok()?, Order::Closed) {
            Order::Made(ring) => Some(*ring),
            Order::Open | Order::Closed => None,
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.shared.is_cancelled.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

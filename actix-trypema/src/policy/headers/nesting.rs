//! Whether another limiter may see a response, and must be told which of its headers are not the
//! handler's. Telling costs an allocation, so a limiter on its own does not.
//!
//! Marking the request would cost as much. So this counts the requests that the worker's middlewares are
//! waiting for: while no other middleware has any, none can be around this limiter.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nesting {
    Outermost,
    Inner,
}

thread_local! {
    static ON_THIS_WORKER: Cell<usize> = const { Cell::new(0) };
}

/// The requests that one middleware has passed on, and is yet to add its headers to.
#[derive(Default)]
pub(crate) struct Awaited(Cell<usize>);

impl Nesting {
    #[inline]
    pub fn of_attribute() -> Self {
        Awaited::default().nesting()
    }
}

impl Awaited {
    pub fn add(&self) {
        self.0.update(|count| count + 1);
        ON_THIS_WORKER.set(ON_THIS_WORKER.get() + 1);
    }

    pub fn remove(&self) {
        self.0.update(|count| count - 1);
        ON_THIS_WORKER.set(ON_THIS_WORKER.get() - 1);
    }

    #[inline]
    pub fn nesting(&self) -> Nesting {
        if ON_THIS_WORKER.get() > self.0.get() { Nesting::Inner } else { Nesting::Outermost }
    }
}

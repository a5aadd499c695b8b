//! Charges a request to a budget once, when several of the limiters that it passes share one.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::{Rc, Weak},
};

use actix_web::{HttpMessage, dev::ServiceRequest};

use super::site::Site;
use crate::{
    key::StoredKey,
    limit::{Strategy, Window},
    store::{Charge, Plan, Store},
};

/// Equal for limiters that spend from the same counts.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Budget {
    store: usize,
    namespace: std::sync::Arc<str>,
    windows: Vec<Window>,
    strategy: Strategy,
}

/// Held by each middleware on a worker that spends from one budget.
pub(crate) struct Wraps {
    token: Rc<()>,
    has_attribute: bool,
}

/// In a request's extensions: what its outer middlewares have charged.
#[derive(Default)]
struct Charged(Vec<Entry>);

struct Entry {
    limiter: usize,
    budget: Budget,
    key: StoredKey,
    cost: u64,
}

impl Budget {
    pub fn new(plan: &Plan, store: &dyn Store) -> Self {
        Self {
            store: store.id(),
            namespace: plan.namespace.clone(),
            windows: plan.rates.iter().map(|rate| rate.window).collect(),
            strategy: plan.strategy,
        }
    }

    /// Lowers the charge by what has been paid. Returns `false` if this very limiter has already
    /// decided the request.
    #[inline]
    pub fn deduct(&self, request: &ServiceRequest, charge: &mut Charge) -> bool {
        let extensions = request.extensions();
        let entries = extensions.get::<Charged>().map_or(&[][..], |charged| &charged.0);
        for entry in entries.iter().filter(|it| it.key == charge.key && it.budget == *self) {
            if entry.limiter == self.limiter() {
                return false;
            }
            charge.is_partial |= entry.cost > 0;
            charge.cost = charge.cost.saturating_sub(entry.cost);
        }
        true
    }

    /// Tells inner limiters that this one has decided the request, and what that finally cost.
    pub fn note(&self, request: &ServiceRequest, key: StoredKey, cost: u64) {
        let entry = Entry { limiter: self.limiter(), budget: self.clone(), key, cost };
        request.extensions_mut().get_or_insert_with(Charged::default).0.push(entry);
    }

    /// Each limiter owns its `Budget`, and does not move.
    fn limiter(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Wraps {
    pub fn add(budget: &Budget) -> Self {
        thread_local! {
            static TOKENS: RefCell<HashMap<Budget, Weak<()>>> = RefCell::default();
        }
        let token = TOKENS.with_borrow_mut(|tokens| {
            tokens.retain(|_, token| token.strong_count() > 0);
            let token = tokens.get(budget).and_then(Weak::upgrade).unwrap_or_default();
            tokens.insert(budget.clone(), Rc::downgrade(&token));
            token
        });
        Self { token, has_attribute: !Site::of_namespace(&budget.namespace).is_empty() }
    }

    /// Noting a charge allocates, so it is done only where an inner limiter might look for it.
    #[inline]
    pub fn may_overlap(&self) -> bool {
        self.has_attribute || Rc::strong_count(&self.token) > 1
    }
}

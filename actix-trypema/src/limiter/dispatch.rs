//! Hands operations to their stores, with one call for each store.

use std::sync::Arc;

use crate::store::{Operation, Pending, Store};

/// Applies each undecided operation on the store at its position. It stops at a store that refuses at
/// once, so that a flood which one backend stops does not reach the next.
#[inline]
pub(super) fn apply<'a>(
    stores: impl Iterator<Item = &'a Arc<dyn Store>> + Clone,
    operations: &mut [Operation],
) -> Vec<Pending> {
    let Some(first) = stores.clone().next() else { return Vec::new() };
    if operations.len() == 1 {
        return first.apply(operations);
    }
    operations.iter_mut().enumerate().for_each(|(position, it)| it.position = position);
    let is_on_first =
        |(store, it): (_, &Operation)| Arc::ptr_eq(store, first) && it.decision.is_undecided();
    if stores.clone().zip(&*operations).all(is_on_first) {
        return first.apply(operations);
    }
    apply_by_store(&stores.collect::<Vec<_>>(), operations)
}

fn apply_by_store(stores: &[&Arc<dyn Store>], operations: &mut [Operation]) -> Vec<Pending> {
    let mut calls = Vec::new();
    for (position, store) in stores.iter().enumerate() {
        let is_this = |other: &&Arc<dyn Store>| Arc::ptr_eq(other, store);
        if stores[..position].iter().any(is_this) || operations.iter().any(Operation::vetoes) {
            continue;
        }
        let own = operations
            .iter()
            .filter(|it| is_this(&stores[it.position]) && it.decision.is_undecided());
        let mut own: Vec<_> = own.cloned().collect();
        if !own.is_empty() {
            calls.extend(store.apply(&mut own));
            put_back(own, operations);
        }
    }
    calls
}

/// Waits for the calls, and puts each answer in its operation's place as it comes.
pub(super) async fn collect(calls: Vec<Pending>, operations: &mut [Operation]) {
    for call in calls {
        put_back(call.await, operations);
    }
}

fn put_back(applied: Vec<Operation>, operations: &mut [Operation]) {
    for operation in applied {
        operations[operation.position].decision = operation.decision;
    }
}

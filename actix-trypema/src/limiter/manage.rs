//! Reading and changing one client, outside any request.

use std::{sync::Arc, time::Duration};

use super::{
    limiter::Limiter,
    line,
    subject::{Given, Subject},
};
use crate::{
    error::BackendFailure,
    key::StoredKey,
    record::{Action, Operation, Outcome},
    store::Change,
};

impl Limiter {
    /// Carries out any action but a spend, and tells the client's standing after it. That is a refusal
    /// if the client is blocked.
    pub async fn manage(
        self: &Arc<Self>,
        key: StoredKey,
        action: Action,
        given: Given<'_>,
    ) -> Result<Outcome, BackendFailure> {
        let subject = Subject::new(Arc::clone(self), key, given);
        let mut outcome = Outcome::default();
        if let (Action::Reset | Action::Unblock, Some(fallback)) = (action, self.fallback()) {
            fallback.apply(&mut [subject.operation(action, &mut Outcome::default())]);
        }
        let operation =
            Operation { wants_details: true, ..subject.operation(action, &mut outcome) };
        for call in self.store.apply(&mut [operation]).unwrap_or_default() {
            outcome = call.await.pop().unwrap_or_default().1;
        }
        if !matches!(action, Action::Read | Action::Inspect) {
            line::wake(self, &key);
        }
        if self.is_unlimited(given.plan()) {
            outcome.details_mut().quotas.clear();
        }
        match outcome.failure() {
            Some(failure) => Err(failure.cause.clone()),
            None => Ok(outcome),
        }
    }

    /// Has every instance ask the store about the namespace's clients for at least that long, even
    /// those whose limit is `unlimited`.
    pub async fn announce_block(&self, length: Duration) -> Result<(), BackendFailure> {
        let namespace = self.terms.namespace.name();
        if !self.store.controls().has_blocks(namespace, length) {
            // The margin spares the next blocks this call.
            let change = Change::Blocks(namespace.to_string(), length + length / 4);
            self.store.change(change).await?;
        }
        Ok(())
    }
}

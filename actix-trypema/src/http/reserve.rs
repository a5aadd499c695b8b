//! A reserved cost for work outside a request.

use super::actual_cost::ActualCost;
use crate::registry::{Client, Refused};

impl Client {
    /// Holds an estimate, which must fit, for work whose cost is known afterwards. It also takes a slot of
    /// `concurrent`. When the last clone of what it returns is dropped, the slot is free and the cost
    /// becomes what was last [set](ActualCost::set). If nothing was, the estimate stands.
    ///
    /// ```
    /// async fn transcode(client: &actix_trypema::Client) -> Result<(), actix_trypema::Refused> {
    ///     let minutes = client.reserve(60).await?;
    ///     minutes.set(42);
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`spend`](Self::spend), and if no slot is free. The suppressed strategy cannot give a cost
    /// back, so to reserve under it is a mistake.
    pub async fn reserve(&self, estimate: u64) -> Result<ActualCost, Refused> {
        self.hold(estimate).await.map(ActualCost::holding)
    }
}

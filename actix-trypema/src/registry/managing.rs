//! Reading and changing one client.

use std::time::Duration;

use trypema::WindowSize;

use super::client::Client;
use crate::{
    clock::nanos,
    error::{ClientError, ConfigError, Exemption, MAX_DURATION},
    limit::{MAX_COUNT, RuleKind},
    limiter::Usage,
    record::Action,
};

impl Client {
    /// Reads the client's usage in every window. It spends nothing. Where plans come with requests and
    /// [`with_limit`](Self::with_limit) has named none, these are the windows and overrides that are stored
    /// for it.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn usage(&self) -> Result<Usage, ClientError> {
        self.catch_up().await;
        let mut usage = Usage::default();
        for (http, key) in &self.limiters {
            let lacks_plan = http.policy.budget.has_plan && self.plan.is_none();
            let action = if lacks_plan { Action::Inspect } else { Action::Read };
            usage.add(&http.limiter.manage(*key, action, self.given()?).await?);
        }
        Ok(usage)
    }

    /// Forgets the client's usage in any window that it has used, and ends a block. A limit of its own,
    /// its credit and last month's total stay.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn reset(&self) -> Result<(), ClientError> {
        self.manage(Action::Reset).await.map(drop)
    }

    /// Refuses the client with 429 for that long, whatever its windows have left. It never shortens a
    /// block, and needs no `block_for`.
    ///
    /// # Errors
    ///
    /// If the length is not between 1 millisecond and 3650 days, the client is allowed or in shadow mode, or
    /// the backend fails.
    pub async fn block(&self, length: Duration) -> Result<(), ClientError> {
        ConfigError::check_duration("block", length).map_err(|_| ClientError::InvalidDuration)?;
        if let Some(exemption @ (Exemption::Allowed | Exemption::Shadow)) = self.exemption {
            return Err(ClientError::Exempt(exemption));
        }
        self.manage(Action::Block(nanos(length))).await?;
        Ok(self.limiters[0].0.limiter.announce_block(length).await?)
    }

    /// Ends any block, and keeps the usage. A window that is full still refuses the client, but starts no
    /// new block until it has had room.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn unblock(&self) -> Result<(), ClientError> {
        self.catch_up().await;
        self.manage(Action::Unblock).await.map(drop)
    }

    /// Gives the client its own limit over one of the namespace's windows, in place of the written
    /// or computed one. Its usage is kept. A calendar month is named as 30 days, and a year as 365. A token bucket
    /// then holds that many, and refills that many in the window. A limit of 0
    /// refuses every request, even after the namespace's windows have changed.
    ///
    /// # Errors
    ///
    /// If the client has no such window or is allowed, or the backend fails. Where plans come with requests,
    /// a window must be stored for the client or be in the plan given, unless the limit is 0.
    pub async fn set_limit(&self, window: WindowSize, limit: u64) -> Result<(), ClientError> {
        self.catch_up().await;
        let seconds = RuleKind::sliding(window.as_seconds()).seconds();
        let window = Duration::from_secs(window.as_seconds());
        if self.exemption == Some(Exemption::Allowed) {
            return Err(ClientError::Exempt(Exemption::Allowed));
        }
        let is_known = self.has_rule(|rule| rule.kind.seconds() == seconds)
            || (self.has_plans() && (limit == 0 || self.has_stored(window).await?));
        if !is_known {
            return Err(ClientError::UnknownWindow(window));
        }
        self.manage(Action::Override { seconds, limit: limit.min(MAX_COUNT) }).await?;
        if limit == 0 && self.has_plans() {
            self.limiters[0].0.limiter.announce_block(MAX_DURATION).await?;
        }
        Ok(())
    }

    /// Takes the client's own limits away, those of windows that have since gone included.
    ///
    /// # Errors
    ///
    /// If the backend fails.
    pub async fn clear_limit(&self) -> Result<(), ClientError> {
        self.manage(Action::ClearOverrides).await.map(drop)
    }

    async fn has_stored(&self, window: Duration) -> Result<bool, ClientError> {
        let without_plan = Self { plan: None, ..self.clone() };
        Ok(without_plan.usage().await?.windows.iter().any(|it| it.window == window))
    }
}

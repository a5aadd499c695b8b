//! Credit that code gives a client.

use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::client::Client;
use crate::{
    clock::since_1970,
    error::ClientError,
    limit::MAX_COUNT,
    record::{Action, Grant, GrantResult, NEVER},
};

impl Client {
    /// Adds credit, until `expires` or for good. It pays for what the longest calendar window cannot, and
    /// the credit that expires first goes first. It outlasts periods, changes of plan and
    /// [`reset`](Self::reset).
    ///
    /// Returns `false`, and adds nothing, if `id` was granted to this client in the last seven days. So
    /// it is safe to call again after any error, and for a webhook that is delivered twice.
    ///
    /// # Errors
    ///
    /// If the id is blank, the amount is 0, the expiry has passed, the namespace has no calendar window,
    /// the client is at [a bound](ClientError::TooMuchCredit), or the backend fails.
    pub async fn grant(
        &self,
        id: &str,
        amount: u64,
        expires: Option<SystemTime>,
    ) -> Result<bool, ClientError> {
        self.catch_up().await;
        if id.trim().is_empty() {
            return Err(ClientError::InvalidGrant("its id is blank; give the payment's id"));
        } else if amount == 0 {
            return Err(ClientError::InvalidGrant("the amount is 0"));
        } else if amount > MAX_COUNT {
            return Err(ClientError::TooMuchCredit);
        } else if !self.has_plans() && !self.has_rule(|rule| rule.kind.is_calendar()) {
            return Err(ClientError::InvalidGrant(
                "credit pays for a calendar window, and the namespace has none; give it one such as \
                 `1000/month`, or `0/month` for a prepaid balance",
            ));
        }
        let expires = expires.map_or(NEVER, |time| since_1970(time).min(NEVER));
        let grant = Grant { id: hash(id), amount, expires: expires.next_multiple_of(1000) };
        let mut is_added = false;
        for outcome in self.manage(Action::Grant(grant)).await? {
            match outcome.details.and_then(|details| details.grant) {
                Some(GrantResult::Added) => is_added = true,
                Some(GrantResult::Repeated) => {}
                Some(GrantResult::Expired) => {
                    return Err(ClientError::InvalidGrant("its expiry has passed"));
                }
                Some(GrantResult::Full) | None => return Err(ClientError::TooMuchCredit),
            }
        }
        Ok(is_added)
    }
}

/// As docs/stored-format.md has it.
fn hash(id: &str) -> [u64; 2] {
    let digest = Sha256::digest(id.trim());
    let (words, _) = digest.as_chunks();
    [words[0], words[1]].map(|word| (u64::from_be_bytes(word) >> 23) + 1)
}

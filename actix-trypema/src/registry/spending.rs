//! Spending from code.

use super::{
    client::Client,
    decision::{Admitted, Refused},
};
use crate::{
    error::ClientError,
    limit::Strategy,
    limiter::{Claim, Finality, Given, Holds, Patience, Subject, decide},
    policy::http_limiter::HttpLimiter,
};

impl Client {
    /// Spends `cost` if all of it fits, as a request would: the timeout, the failure policy, blocks,
    /// overrides and metrics all apply. It takes no slot of `concurrent`, and no place in a queue.
    ///
    /// # Errors
    ///
    /// If a limit or a ban refuses it, or the backend fails and the failure policy does. Where the limit comes
    /// with each request, it is a mistake to spend without [`with_limit`](Self::with_limit).
    pub async fn spend(&self, cost: u64) -> Result<Admitted, Refused> {
        self.spend_with(cost, Patience::None).await
    }

    /// As [`spend`](Self::spend), but waits until `cost` fits. A client's waiters in this process are
    /// served in the order they came, together with requests under `max_delay`. If it is cancelled, it
    /// has spent nothing. While Redis fails, it is paced in this process.
    ///
    /// # Errors
    ///
    /// At once, if `cost` is above a limit, 20,000 already wait for the client, or the backend fails and
    /// the failure policy refuses.
    pub async fn wait(&self, cost: u64) -> Result<Admitted, Refused> {
        self.spend_with(cost, Patience::Endless).await
    }

    /// Counts work that is done, even past the limit. Credit pays as it does for a request.
    ///
    /// # Errors
    ///
    /// Where the limit comes with each request, without [`with_limit`](Self::with_limit). And if the backend
    /// fails: the cost is then sent again until the backend has it, or logged as lost, so do not call again.
    pub async fn charge(&self, cost: u64) -> Result<(), ClientError> {
        self.catch_up().await;
        let ((http, key), given) = (&self.limiters[0], self.given()?);
        if let Some(mistake) = self.mistake.as_ref().filter(|_| !http.policy.is_disabled) {
            return Err(ClientError::Misconfigured(mistake.to_string()));
        }
        if cost == 0 || self.is_exempt || http.limiter.is_unlimited(given.plan()) {
            return Ok(());
        }
        let mut subject = Subject::new(&**http, *key, given);
        self.name(&mut subject);
        Ok(subject.charge(cost).await?)
    }

    /// What [`reserve`](Self::reserve) holds.
    pub(crate) async fn hold(&self, estimate: u64) -> Result<Holds, Refused> {
        self.catch_up().await;
        let ((http, key), mut holds) = (&self.limiters[0], Holds::default());
        if http.policy.budget.strategy == Strategy::Suppressed {
            let fix = "the suppressed strategy cannot give a cost back; call `spend` or `charge`";
            return Err(Refused::misconfigured(http, &fix.into()));
        }
        let Some(given) = self.counts(false)? else { return Ok(holds) };
        let mut claims = [Claim::new(&**http, *key, estimate, given)];
        claims[0].manner.finality = Finality::Held;
        self.decide(&mut claims).await?;
        holds.take_cost(&mut claims[0]);
        holds.take_slot(&mut claims[0]);
        Ok(holds)
    }

    async fn spend_with(&self, cost: u64, patience: Patience) -> Result<Admitted, Refused> {
        self.catch_up().await;
        let Some(given) = self.counts(cost == 0)? else { return Ok(Admitted::with(None)) };
        let (http, key) = &self.limiters[0];
        let mut claims = [Claim::new(&**http, *key, cost, given)];
        claims[0].manner.patience = patience;
        claims[0].subject.waive_slot();
        self.decide(&mut claims).await
    }

    async fn decide(&self, claims: &mut [Claim<&HttpLimiter>; 1]) -> Result<Admitted, Refused> {
        let (http, key) = &self.limiters[0];
        self.name(&mut claims[0].subject);
        if let Some(deciding) = decide(claims)
            && let Some(banned) = Box::pin(deciding.finish(claims, |_| self.ban())).await
        {
            return Err(banned);
        }
        let [claim] = claims;
        if claim.outcome.is_refused() {
            http.list_refused(*key, self.plain_key.as_deref());
        }
        if claim.stops_request() {
            return Err(Refused::new(http, *key, std::mem::take(&mut claim.outcome)));
        }
        Ok(Admitted::with(claim.outcome.standing.filter(|_| claim.outcome.is_admitted())))
    }

    /// Gives `on_charge` the plain key.
    fn name(&self, subject: &mut Subject<&HttpLimiter>) {
        if let Some(key) =
            self.plain_key.as_ref().filter(|_| subject.limiter.limiter.terms.is_metered)
        {
            subject.keep_plain_key(key);
        }
    }

    /// The refusal, if the client is a banned address.
    #[inline]
    fn ban(&self) -> Option<Refused> {
        let (http, key) = &self.limiters[0];
        http.policy.client_ip_for_bans().filter(|_| !self.is_exempt)?;
        let address = key.address().filter(|it| !http.policy.request.allowed.has_client(it))?;
        Some(Refused::banned(http, http.policy.ban_on(&address)?))
    }

    /// What the cost is counted under, or `None` if it is not counted.
    #[inline]
    fn counts(&self, is_free: bool) -> Result<Option<Given<'_>>, Refused> {
        let http = &self.limiters[0].0;
        if let Some(banned) = self.ban() {
            return Err(banned);
        }
        let given = self.plan.as_ref().map_or(Given::NOTHING, |plan| Given::Plan(plan.rules()));
        match &self.mistake {
            Some(mistake) if !http.policy.is_disabled => {
                return Err(Refused::misconfigured(http, mistake));
            }
            _ if !is_free && !self.is_exempt && !http.limiter.is_bypassed(given.plan()) => {
                return Ok(Some(given));
            }
            _ => http.limiter.note_bypass(),
        }
        Ok(None)
    }
}

//! The response to a request that a decision stops.

use std::cmp::Reverse;

use actix_web::HttpResponse;

use super::demand::HttpHandle;
use crate::{clock::whole_seconds, limiter::Claim, record::Outcome};

/// It is that of the limiter with the longest wait, so that after it all have room. `None` if no claim
/// stops the request.
#[cold]
pub(super) fn respond<L: HttpHandle>(claims: &mut [Claim<L>]) -> Option<Box<HttpResponse>> {
    let mut longest_wait = None;
    for Claim { subject, outcome, .. } in claims.iter().filter(|claim| claim.vetoes()) {
        longest_wait = longest_wait.max(outcome.refusal().and_then(|refusal| refusal.wait));
        subject.limiter.list_refused(subject.key, subject.plain_key());
    }
    let stopping = claims.iter_mut().filter(|claim| claim.stops_request());
    let Claim { subject, outcome, .. } =
        stopping.min_by_key(|claim| Reverse(severity(&claim.outcome)))?;
    let refusal = &mut outcome.details_mut().refusal;
    refusal.wait = refusal.wait.and(longest_wait);
    let mut response = Box::new(subject.limiter.refusal(&subject.key, outcome));
    for claim in claims {
        claim.subject.limiter.headers.beside_refusal(
            &claim.outcome,
            claim.cost,
            response.headers_mut(),
        );
    }
    Some(response)
}

/// Ranks the reasons to stop a request. A backend's failure is the least, and then shedding.
fn severity(outcome: &Outcome) -> Option<u64> {
    outcome.refusal().map(|refusal| match (refusal.wait, outcome.factor()) {
        (Some(wait), _) => whole_seconds(wait),
        (None, Some(_)) => 0,
        (None, None) => u64::MAX,
    })
}

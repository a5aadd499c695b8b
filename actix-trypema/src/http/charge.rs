//! From a request to its charge: who is counted, for how much, and against which limits.

use std::sync::Once;

use actix_web::dev::ServiceRequest;

use super::{
    extract::KeyError,
    options::{HeaderMode, KeyErrorPolicy},
    policy::{Args, Policy},
};
use crate::{
    key::{Key, StoredKey},
    store::Charge,
};

/// `None` for a request that is not counted.
#[inline]
pub(super) fn build_charge(
    policy: &Policy,
    request: &ServiceRequest,
    args: Option<&Args>,
    no_peer_logged: &Once,
) -> Result<Option<Charge>, KeyError> {
    if policy.is_disabled
        || policy.excludes.iter().any(|excludes| excludes(request))
        || policy.allowed.has_sender_of(request)
    {
        return Ok(None);
    }
    let cost = match &policy.cost_fn {
        Some(cost_fn) => cost_fn(request),
        None => args.and_then(|args| args.cost).unwrap_or(policy.cost),
    };
    if cost == 0 && !policy.reserves {
        return Ok(None);
    }

    let extracted = match (args.and_then(|args| args.key.as_deref()), &policy.extractor) {
        (None, Some(extractor)) => extractor.extract(request),
        (Some(user), Some(_)) => Ok(Key::from(user).into_name()),
        (text, None) => Ok(text.unwrap_or_default().into()),
    };
    let key = match &extracted {
        Ok(key) => key,
        Err(error) => {
            if *error == KeyError::NoPeerAddress {
                no_peer_logged.call_once(|| explain_no_peer(&policy.plan.namespace));
            }
            match policy.on_key_error {
                KeyErrorPolicy::Reject => return Err(error.clone()),
                KeyErrorPolicy::Bypass => return Ok(None),
                KeyErrorPolicy::UseGlobalKey => &Key::GLOBAL,
            }
        }
    };
    if policy.allowed.has_key(key) {
        return Ok(None);
    }

    let mut charge = Charge::new(StoredKey::of(key), cost);
    charge.is_held = policy.holds_cost();
    charge.is_request = true;
    charge.wants_reset = policy.headers == HeaderMode::GitHub;
    if let Some(limit_fn) = &policy.limit_fn {
        charge.limits.push(Some(limit_fn(request, &key.text())));
    } else if let Some(args) = args.filter(|args| !args.limits.is_empty()) {
        charge.limits.extend_from_slice(&args.limits);
    }
    Ok(Some(charge))
}

/// A missing peer address is the developer's to mend, not the client's.
#[cold]
fn explain_no_peer(namespace: &str) {
    tracing::warn!(
        namespace,
        "a request has no peer address to count by; behind a proxy on a Unix socket, use \
         `RealIp::xff(TrustedProxies::new([\"unix\"])?)`; in a test, set `TestRequest::peer_addr`"
    );
}

//! From a request to its charge: who is counted, for how much, and against which limits.

use actix_web::dev::ServiceRequest;

use super::Limiter;
use crate::{
    KeyError, KeyErrorPolicy,
    backend::{Charge, MAX_WINDOWS},
    extract::Key,
};

/// The values of an attribute's `arg(..)` expressions.
pub struct Args {
    /// The plain key.
    pub key: Option<String>,
    /// The cost.
    pub cost: Option<u64>,
    /// In the order of the attribute's windows.
    pub limits: [Option<u64>; MAX_WINDOWS],
}

impl Limiter {
    /// Fills in `charge`, or returns `false` for a request that is not counted.
    #[inline]
    pub(super) fn claim(
        &self,
        request: &ServiceRequest,
        args: Option<&Args>,
        charge: &mut Charge,
    ) -> Result<bool, KeyError> {
        let policy = &self.policy;
        if policy.excludes.iter().any(|excludes| excludes(request)) {
            return Ok(false);
        }
        if let Some(cost_fn) = &policy.cost_fn {
            charge.cost = cost_fn(request);
        }
        if let Some(args) = args {
            charge.cost = args.cost.unwrap_or(charge.cost);
            for (quota, limit) in charge.quotas_mut().iter_mut().zip(args.limits) {
                quota.limit = limit.unwrap_or(quota.limit);
            }
        }
        if charge.cost == 0 {
            return Ok(false);
        }

        let extracted = match &policy.extractor {
            Some(extractor) => extractor.extract(request),
            None => Ok(args.and_then(|args| args.key.as_deref()).unwrap_or_default().into()),
        };
        let key = match &extracted {
            Ok(key) => key,
            Err(error) => {
                self.explain(error);
                match policy.on_key_error {
                    KeyErrorPolicy::Reject => return Err(error.clone()),
                    KeyErrorPolicy::Bypass => return Ok(false),
                    KeyErrorPolicy::UseGlobalKey => &Key::GLOBAL,
                }
            }
        };
        if !policy.allowed_keys.is_empty() && policy.allowed_keys.contains(&*key.text()) {
            return Ok(false);
        }
        if let Some(limit_fn) = &policy.limit_fn {
            charge.quotas_mut()[0].limit = limit_fn(request, &key.text());
        }
        charge.key.append(key);
        self.counter.overrides().apply(charge);
        Ok(true)
    }

    /// A missing peer address is the developer's to mend, not the client's.
    #[cold]
    fn explain(&self, error: &KeyError) {
        if *error == KeyError::NoPeerAddress {
            self.no_peer_logged.call_once(|| {
                tracing::warn!(
                    namespace = &*self.policy.namespace,
                    "a request has no peer address to count by; behind a proxy on a Unix socket, \
                     use `RealIp::xff(TrustedProxies::new([\"unix\"])?)`; in a test, set \
                     `TestRequest::peer_addr`"
                );
            });
        }
    }
}

//! The one path behind both doors: policy → key → backend → verdict → response.

mod claim;
mod conclude;
#[cfg(feature = "metrics")]
mod meter;
#[cfg(not(feature = "metrics"))]
#[path = "no_meter.rs"]
mod meter;
mod pass;
mod policy;

use std::sync::{Arc, Once};

use actix_web::{HttpResponse, dev::ServiceRequest};

use self::meter::{Meter, Stopwatch};
pub use self::{claim::Args, policy::Rate};
pub(crate) use self::{
    pass::{Nesting, Pass},
    policy::Policy,
};
use crate::{
    BackendErrorPolicy, BackendFailure, ConfigError, ErrorAction, HeaderMode,
    backend::{Answer, Charge, Counter, Quota, Refusal, Reply, Store, Verdict},
    response::Advertiser,
    stored_key::StoredKey,
    throttle::Throttle,
};

/// A policy bound to a backend.
pub(crate) struct Limiter {
    pub policy: Policy,
    pub counter: Box<dyn Counter>,
    pub fallback: Option<Box<dyn Counter>>,
    /// What every request's charge starts from.
    pub blank: Charge,
    pub advertiser: Advertiser,
    meter: Meter,
    no_peer_logged: Once,
}

/// A request, as a door presents it.
#[derive(Clone, Copy)]
pub(crate) struct Visit<'a> {
    pub request: &'a ServiceRequest,
    /// Whether the handler asks for the outcome, whatever the policy says.
    pub record: bool,
}

pub(crate) enum Ruling {
    /// Call the handler, and leave its response alone.
    Free,
    /// Call the handler, and finish its response with the [`Pass`] that the door provided.
    Passed,
    Stop(Box<HttpResponse>),
}

pub(crate) enum Step {
    Ruled(Ruling),
    /// Await [`Limiter::resume`].
    Waiting(Waiting),
}

pub(crate) struct Waiting {
    reply: Reply<(Charge, Verdict)>,
    stopwatch: Stopwatch,
}

impl Limiter {
    pub fn new(policy: Policy, backend: &dyn Store) -> Result<Self, ConfigError> {
        let plan = policy.plan()?;
        let fallback = match &policy.on_error {
            BackendErrorPolicy::Fallback(local) => Some(local.open(&plan)?),
            _ => None,
        };
        let quota =
            |rate: &Rate| Quota { window: rate.window, limit: rate.limit.unwrap_or(0), used: 0 };
        let mut blank =
            Charge::new(StoredKey::stem(&policy.namespace), policy.rates.iter().map(quota));
        blank.cost = policy.cost;
        blank.wants_usage = policy.remaining_header && policy.headers != HeaderMode::Off;
        let namespace = Arc::clone(&policy.namespace);
        Ok(Self {
            counter: backend.open(&plan)?,
            fallback,
            blank,
            advertiser: Advertiser::new(policy.headers, policy.remaining_header, namespace, blank),
            meter: Meter::new(&policy),
            no_peer_logged: Once::new(),
            policy,
        })
    }

    /// Decides as far as it can without waiting, into a pass from [`Pass::new`].
    pub fn check(&self, visit: Visit<'_>, args: Option<&Args>, pass: &mut Pass) -> Step {
        let charge = &mut pass.charge;
        match self.claim(visit.request, args, charge) {
            Ok(true) => charge.wants_usage |= self.records(visit),
            Ok(false) => return Step::Ruled(self.bypass(visit)),
            Err(error) => return Step::Ruled(self.reject_key(visit, error)),
        }
        // No wait would help, and Trypema would say to wait 0.
        if let Some(quota) = charge.quotas().iter().position(|quota| charge.cost > quota.limit) {
            let refusal = Refusal { quota, ..Refusal::default() };
            return Step::Ruled(self.conclude(visit, pass, &Verdict::Refused(refusal)));
        }

        let stopwatch = Stopwatch::start();
        Step::Ruled(match self.counter.decide(charge) {
            Answer::Now(verdict) => {
                self.meter.answered(stopwatch, &*self.counter);
                self.conclude(visit, pass, &verdict)
            }
            Answer::Failed(failure) => self.fail(visit, pass, &failure),
            Answer::Later(reply) => return Step::Waiting(Waiting { reply, stopwatch }),
        })
    }

    pub async fn resume(&self, visit: Visit<'_>, waiting: Waiting, pass: &mut Pass) -> Ruling {
        let reply = waiting.reply.await;
        self.meter.answered(waiting.stopwatch, &*self.counter);
        match reply {
            Ok((charge, verdict)) => {
                pass.charge = charge;
                self.conclude(visit, pass, &verdict)
            }
            Err(failure) => self.fail(visit, pass, &failure),
        }
    }

    fn fail(&self, visit: Visit<'_>, pass: &mut Pass, failure: &BackendFailure) -> Ruling {
        self.report(failure);
        if let Some(fallback) = &self.fallback
            && let Answer::Now(verdict) = fallback.decide(&mut pass.charge)
        {
            pass.by_fallback = true;
            return self.conclude(visit, pass, &verdict);
        }
        let action = self.policy.action_on(failure);
        if action == ErrorAction::Admit {
            self.counter.admitted_anyway(&pass.charge);
        }
        self.act(visit, action)
    }

    fn report(&self, failure: &BackendFailure) {
        static LOG: Throttle = Throttle::new();
        self.meter.failed(&*self.counter);
        // The error's text may hold a key or an address, so it stays out.
        if LOG.allows() {
            let namespace = &*self.policy.namespace;
            tracing::warn!(namespace, kind = failure.kind(), "the rate limit backend failed");
        }
    }
}

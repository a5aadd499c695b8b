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

pub use self::{claim::Args, policy::Rate};
use self::{
    meter::{Meter, Stopwatch},
    pass::Judge,
};
pub(crate) use self::{
    pass::{Nesting, Pass},
    policy::Policy,
};
use crate::{
    BackendErrorPolicy, BackendFailure, ConfigError, ErrorAction, HeaderMode,
    backend::{Answer, Charge, Counter, Refusal, Reply, Store, Verdict},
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
    /// Call the handler, and finish its response.
    Passed(Pass),
    Stop(Box<HttpResponse>),
}

pub(crate) enum Step {
    Ruled(Ruling),
    /// Await [`Limiter::resume`].
    Waiting(Box<Waiting>),
}

pub(crate) struct Waiting {
    reply: Reply<(Charge, Verdict)>,
    charge: Charge,
    stopwatch: Stopwatch,
}

impl Limiter {
    pub fn new(policy: Policy, backend: &dyn Store) -> Result<Self, ConfigError> {
        let plan = policy.plan()?;
        let fallback = match &policy.on_error {
            BackendErrorPolicy::Fallback(local) => Some(local.open(&plan)?),
            _ => None,
        };
        let mut blank = Charge::new(StoredKey::stem(&policy.namespace), &plan.quotas);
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

    /// Decides as far as it can without waiting.
    #[inline]
    pub fn check(&self, visit: Visit<'_>, args: Option<&Args>) -> Step {
        let mut charge = self.blank;
        match self.claim(visit.request, args, &mut charge) {
            Ok(true) => charge.wants_usage |= self.records(visit),
            Ok(false) => return Step::Ruled(self.bypass(visit)),
            Err(error) => return Step::Ruled(self.reject_key(visit, error)),
        }
        // No wait would help, and Trypema would say to wait 0.
        if let Some(quota) = charge.quotas().iter().position(|quota| charge.cost > quota.limit) {
            let refusal = Refusal { quota, ..Refusal::default() };
            return Step::Ruled(self.refuse(visit, &charge, &refusal));
        }

        let stopwatch = Stopwatch::start();
        Step::Ruled(match self.counter.decide(&mut charge) {
            Answer::Now(ref verdict) => {
                self.meter.answered(stopwatch, &*self.counter);
                self.conclude(visit, &charge, verdict, Judge::Backend)
            }
            Answer::Failed(failure) => self.fail(visit, &mut charge, &failure),
            Answer::Later(reply) => {
                return Step::Waiting(Box::new(Waiting { reply, charge, stopwatch }));
            }
        })
    }

    pub async fn resume(&self, visit: Visit<'_>, mut waiting: Box<Waiting>) -> Ruling {
        let reply = (&mut waiting.reply).await;
        self.meter.answered(waiting.stopwatch, &*self.counter);
        match reply {
            Ok((charge, verdict)) => self.conclude(visit, &charge, &verdict, Judge::Backend),
            Err(failure) => self.fail(visit, &mut waiting.charge, &failure),
        }
    }

    #[cold]
    fn fail(&self, visit: Visit<'_>, charge: &mut Charge, failure: &BackendFailure) -> Ruling {
        self.report(failure);
        if let Some(fallback) = &self.fallback
            && let Answer::Now(verdict) = fallback.decide(charge)
        {
            return self.conclude(visit, charge, &verdict, Judge::Fallback);
        }
        let action = self.policy.action_on(failure);
        if action == ErrorAction::Admit {
            self.counter.admitted_anyway(charge);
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

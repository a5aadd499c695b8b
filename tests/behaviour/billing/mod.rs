//! Metering that can be invoiced.

mod costs;
mod credit;
mod events;
mod jobs;

use std::sync::{Arc, Mutex};

use actix_trypema::{Charge, Client, Local, Registry, RegistryBuilder, TestClock};
use actix_trypema_suite::{Fixture, within};

/// A registry at a minute to midnight on 31 January.
fn at_months_end() -> (RegistryBuilder, TestClock) {
    let clock = TestClock::at("2027-01-31T23:59:00Z");
    (Registry::builder().backend("default", Local::with_clock(clock.clone())), clock)
}

/// A registry on a new instance of the fixture's backend.
async fn instance(fixture: &impl Fixture) -> RegistryBuilder {
    Registry::builder().backend("default", fixture.backend(60).await)
}

/// Each request brings its limit. Its timeout is patient with a busy machine.
#[actix_trypema::rate_limit(namespace = "customers", key = arg(""), limit = arg(actix_trypema::Limit::unlimited()), backend_timeout = "9s")]
#[expect(dead_code, reason = "it only needs to be linked")]
async fn planned() -> &'static str {
    ""
}

fn customer(registry: &Registry, plan: &str) -> Client {
    registry.client("customers", "acme").unwrap().with_limit(plan.parse().unwrap())
}

/// What is used of the longest window, and the credit that is left.
async fn balance(client: &Client) -> (u64, u64) {
    let usage = client.usage().await.unwrap();
    (usage.windows.last().unwrap().used, usage.credit)
}

/// What `on_charge` has been told.
#[derive(Clone, Default)]
struct Charges(Arc<Mutex<Vec<Charge>>>);

impl Charges {
    fn hear(&self, registry: RegistryBuilder) -> Registry {
        let all = Arc::clone(&self.0);
        registry.on_charge(move |charge| all.lock().unwrap().push(charge.clone())).build().unwrap()
    }

    /// Waits until there are that many, and takes them.
    async fn take(&self, count: usize) -> Vec<Charge> {
        within(10, "the charges are reported", async || self.0.lock().unwrap().len() >= count)
            .await;
        let charges = std::mem::take(&mut *self.0.lock().unwrap());
        assert_eq!(charges.len(), count, "{charges:?}");
        charges
    }

    async fn costs(&self, count: usize) -> Vec<u64> {
        self.take(count).await.iter().map(Charge::cost).collect()
    }
}

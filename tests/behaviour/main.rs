//! Behaviour through the public API. What involves counting runs on every backend.

mod arguments;
mod bans;
mod billing;
mod blocks;
mod buckets;
mod busy;
mod ceiling;
mod changes;
mod clients;
mod combinations;
mod concurrency;
mod configured;
mod custom;
mod exact;
mod forwarding;
mod handlers;
mod headers;
mod keys;
mod lasting;
mod limit_text;
mod limited;
mod lockouts;
mod login;
mod middleware;
mod model;
mod modules;
mod neighbours;
mod nesting;
mod openai;
mod outcomes;
mod parameters;
mod periods;
mod plans;
mod published;
mod queues;
mod registry;
mod reserving;
mod settling;
mod setup;
mod spending;
mod stacks;
mod test_clock;
mod truthful;
mod users;
mod waits;

/// Every run tries the same cases.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}

/// `count` values of `strategy`, the same in every run, for tests that must await.
fn samples<S: proptest::strategy::Strategy>(strategy: S, count: u32) -> Vec<S::Value> {
    use proptest::strategy::ValueTree;
    let mut runner = proptest::test_runner::TestRunner::new(seeded(count));
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

//! How many guesses the login of the manual and the example gives an attacker, and that its owner gets in.

#[path = "../examples/hardened_login.rs"]
mod example;

use std::time::Duration;

use actix_trypema::{Local, Registry, TestClock};
use actix_trypema_suite::{Fixture, TestApp, address, from, on_every_backend};
use actix_web::http::Method;
use futures_util::future::join_all;

on_every_backend!(parallel_guesses_do_not_pass_a_limit);

const OWNER: u32 = 9999;
const MINUTE: Duration = Duration::from_mins(1);

async fn start() -> (TestApp, Registry, TestClock) {
    let clock = TestClock::new();
    let registry = Registry::builder().backend("default", Local::with_clock(clock.clone()));
    let registry = registry.build().unwrap();
    (TestApp::with(&registry, example::login).await, registry, clock)
}

async fn send(app: &TestApp, machine: u32, fields: &[(&str, &str)]) -> u16 {
    app.send(from(&address(machine), "/login").method(Method::POST).set_form(fields)).await.status
}

/// It solves any CAPTCHA.
async fn attempt(app: &TestApp, machine: u32, password: &str) -> u16 {
    send(
        app,
        machine,
        &[("email", "demo@example.com"), ("password", password), ("captcha", "solved")],
    )
    .await
}

#[test]
fn the_manual_has_the_examples_handler() {
    let example = include_str!("../examples/hardened_login.rs");
    let handler = &example[example.find("// One machine that tries many").unwrap()
        ..example.find("\n#[actix_web::main]").unwrap()];
    assert!(include_str!("../docs/login.md").contains(&handler.replace("pub async", "async")));
}

#[actix_web::test]
async fn a_patient_attacker_gets_ten_guesses_a_day_and_the_owner_gets_in_meanwhile() {
    for (tries, pause) in [(5, 15 * MINUTE), (1, MINUTE), (1, 140 * MINUTE)] {
        let (app, _, clock) = start().await;
        let mut guesses = 0;
        for _ in 0..86_399 / pause.as_secs() {
            for _ in 0..tries {
                guesses += usize::from(attempt(&app, 1, "guess").await == 401);
            }
            clock.advance(pause);
        }
        assert_eq!(guesses, 10, "{tries} every {pause:?}");
        assert_eq!(attempt(&app, OWNER, "demo").await, 200);
    }
}

#[actix_web::test]
async fn no_account_has_more_than_100_failures_in_a_row_and_a_recovery_lets_its_owner_in() {
    let (app, registry, clock) = start().await;
    let mut guesses = 0;
    for machine in 0..300 {
        guesses += usize::from(attempt(&app, machine, "guess").await == 401);
        clock.advance(Duration::from_hours(24));
    }
    assert_eq!((guesses, attempt(&app, OWNER, "demo").await), (100, 429));
    registry.client("login-account", "demo@example.com").unwrap().reset().await.unwrap();
    assert_eq!(attempt(&app, OWNER, "demo").await, 200);
}

async fn parallel_guesses_do_not_pass_a_limit(fixture: impl Fixture) {
    let app = TestApp::with(&fixture.registry().await, example::login).await;
    let guesses = async |machines: Vec<u32>| {
        let statuses = join_all(machines.into_iter().map(|it| attempt(&app, it, "guess"))).await;
        statuses.into_iter().filter(|&status| status == 401).count()
    };
    // On a busy machine, some may get 503 in place of their guess.
    let from_one = guesses(vec![1; 50]).await;
    let from_many = guesses((2..500).collect()).await;
    assert!(
        from_one <= 5 && (1..=100).contains(&(from_one + from_many)),
        "{from_one}, {from_many}"
    );
}

#[actix_web::test]
async fn a_captcha_follows_three_failures_and_asking_for_it_is_no_failure() {
    let (app, ..) = start().await;
    let without = async |password| {
        send(&app, OWNER, &[("email", " Demo@example.com"), ("password", password)]).await
    };
    for expected in [401, 401, 401, 303, 303, 303, 303] {
        assert_eq!(without("typo").await, expected);
    }
    assert_eq!(
        [without("demo").await, attempt(&app, OWNER, "demo").await, without("demo").await],
        [303, 200, 200]
    );
}

#[actix_web::test]
async fn a_database_that_fails_blocks_nobody() {
    let (app, ..) = start().await;
    for _ in 0..15 {
        assert_eq!(
            send(&app, OWNER, &[("email", "down@example.com"), ("password", "demo")]).await,
            503
        );
    }
}

//! Random histories of stacked, nested, held and changed limits, against one model for every backend.

mod reference;
mod routes;

use std::time::Duration;

use actix_trypema::{Backend, Client, Registry, TestClock, trypema::WindowSize};
use actix_trypema_suite::{Fixture, address, from, on_every_backend};
use actix_web::http::StatusCode;
use futures_channel::oneshot;
use futures_util::future::{Either, join_all, select};
use proptest::{collection::vec, prelude::*, sample::subsequence};

use self::{
    reference::{BUCKET, Budget, DAY, Ending, HOUR, MONTH, Model, Windows},
    routes::{CONTROLS, HANDLERS, NAMESPACES, PLAN, PLANS, SCOPES},
};

on_every_backend!(histories_match_the_model);

/// No history lasts as long.
const LONG: Duration = Duration::from_hours(90 * 24);

#[derive(Clone, Debug)]
enum Step {
    Start {
        scope: usize,
        handler: usize,
        extracts: bool,
    },
    /// Ends one of the running requests.
    End {
        which: usize,
        fails: bool,
        actual_cost: u64,
    },
    SetLimit(usize, Windows),
    /// For the budget's first window, unless that is the bucket, whose refill it would change too.
    Override(usize, u64),
    ClearOverrides(usize),
    Reset(usize),
    Block(usize),
    Publish(usize, Windows),
    Withdraw(usize),
    /// Bans the address, or lifts that.
    Ban(bool),
    CompareUsage,
    /// Only a test clock can do this.
    AdvanceHours(u64),
}

/// The highest limits are high enough for `Hybrid` to take leases.
fn windows() -> impl Strategy<Value = Windows> {
    let limit = || prop_oneof![4 => 4..30_u64, 1 => Just(5000)];
    (subsequence(vec![HOUR, DAY, BUCKET, MONTH], 1..=3), [limit(), limit(), limit()])
        .prop_map(|(lengths, limits)| lengths.into_iter().zip(limits).collect())
}

fn step() -> impl Strategy<Value = Step> {
    let (budget, mostly) = (|| 0..NAMESPACES.len(), proptest::bool::weighted);
    prop_oneof![
        24 => (0..SCOPES.len(), 0..HANDLERS.len(), mostly(0.9))
            .prop_map(|(scope, handler, extracts)| Step::Start { scope, handler, extracts }),
        18 => (0..9_usize, mostly(0.6), 0..9_u64)
            .prop_map(|(which, fails, actual_cost)| Step::End { which, fails, actual_cost }),
        3 => (budget(), windows()).prop_map(|(budget, windows)| Step::SetLimit(budget, windows)),
        1 => (budget(), prop_oneof![Just(0), 1..30_u64])
            .prop_map(|(budget, limit)| Step::Override(budget, limit)),
        2 => budget().prop_map(Step::ClearOverrides),
        3 => budget().prop_map(Step::Reset),
        1 => budget().prop_map(Step::Block),
        1 => (0..PLAN, windows()).prop_map(|(budget, windows)| Step::Publish(budget, windows)),
        1 => (0..PLAN).prop_map(Step::Withdraw),
        2 => mostly(0.2).prop_map(Step::Ban),
        3 => Just(Step::CompareUsage),
        2 => (1..14_u64).prop_map(Step::AdvanceHours),
    ]
}

/// Each starts by setting every limit, and ends by ending every request.
fn histories(count: u32) -> Vec<Vec<Step>> {
    let history = ([windows(), windows(), windows(), windows()], vec(step(), 30..120));
    let complete = |(limits, steps): ([Windows; 4], Vec<Step>)| {
        let limits = (0..).zip(limits).map(|(budget, windows)| Step::SetLimit(budget, windows));
        let end = Step::End { which: 0, fails: true, actual_cost: 1 };
        let ends = std::iter::repeat_n(end, steps.len());
        limits
            .chain(steps)
            .chain(ends)
            .chain([Step::CompareUsage])
            .chain((0..PLAN).map(Step::Withdraw))
            .collect()
    };
    crate::samples(history.prop_map(complete), count)
}

fn text(windows: &Windows) -> String {
    let rates = windows.iter().map(|&(seconds, limit)| match seconds {
        HOUR => format!("{limit}/hour"),
        DAY => format!("{limit}/day"),
        BUCKET => format!("168/week burst {limit}"),
        _ => format!("{limit}/month"),
    });
    rates.collect::<Vec<_>>().join(", ")
}

async fn run(backend: impl Backend, clock: Option<TestClock>, id: u32, steps: Vec<Step>) {
    let registry = Registry::builder().backend("default", backend.clone());
    let registry = registry.build().unwrap();
    let app = routes::app(backend, &registry).await;
    let client = |budget: usize| -> Client {
        let key = if budget == 0 { address(id) } else { id.to_string() };
        let client = registry.client(NAMESPACES[budget], &key).unwrap();
        if budget == PLAN { client.with_limit(routes::plan(id)) } else { client }
    };
    let (mut model, mut running) = (Model::default(), Vec::new());
    for (index, step) in steps.iter().enumerate() {
        let so_far = || format!("history {id}: {:?}", &steps[..=index]);
        match *step {
            Step::Start { scope, handler, extracts } => {
                let ((started, has_started), (end, ending)) =
                    (oneshot::channel(), oneshot::channel());
                CONTROLS.with_borrow_mut(|controls| controls.insert(id, (started, ending)));
                let path = format!("/{scope}/{handler}/{id}{}", if extracts { "" } else { "x" });
                let reply = app.send(from(&address(id), &path).insert_header(("team", id)));
                let expected = model.start(&[SCOPES[scope], HANDLERS[handler]].concat(), extracts);
                match (select(Box::pin(reply), has_started).await, expected) {
                    (Either::Right((_, reply)), Ok(charges)) => running.push((reply, end, charges)),
                    (Either::Left((reply, _)), Err(ending)) => {
                        let status = match ending {
                            Ending::Refused => 429,
                            Ending::Banned => 403,
                            _ => 404,
                        };
                        assert_eq!(reply.status, status, "{}", so_far());
                    }
                    (Either::Left((reply, _)), _) => panic!("{reply:?} in {}", so_far()),
                    (Either::Right(_), _) => panic!("admitted in {}", so_far()),
                }
            }
            Step::End { which, fails, actual_cost } if !running.is_empty() => {
                let (reply, end, charges) = running.remove(which % running.len());
                let status = if fails { StatusCode::FORBIDDEN } else { StatusCode::OK };
                end.send((status, actual_cost)).unwrap();
                reply.await;
                model.end(&charges, Ending::Served { fails, actual_cost });
            }
            Step::End { .. } => {}
            Step::SetLimit(budget, ref windows) => {
                let limit = text(windows).parse().unwrap();
                if budget == PLAN {
                    PLANS.with_borrow_mut(|plans| plans.insert(id, limit));
                } else {
                    registry.set_limit(NAMESPACES[budget], limit).unwrap();
                }
                model.budgets[budget].configured.clone_from(windows);
            }
            Step::Publish(budget, ref windows) => {
                registry
                    .publish_limit(NAMESPACES[budget], text(windows).parse().unwrap())
                    .await
                    .unwrap();
                model.budgets[budget].published = Some(windows.clone());
            }
            Step::Withdraw(budget) => {
                registry.withdraw_limit(NAMESPACES[budget]).await.unwrap();
                model.budgets[budget].published = None;
            }
            Step::Ban(is_banned) => {
                match is_banned {
                    true => registry.ban(&address(id), LONG).await.unwrap(),
                    false => {
                        assert_eq!(registry.unban(&address(id)).await.unwrap(), model.is_banned)
                    }
                }
                model.is_banned = is_banned;
            }
            Step::Block(budget) => {
                client(budget).block(LONG).await.unwrap();
                model.budgets[budget].is_blocked_by_hand = true;
            }
            Step::Override(budget, limit) => {
                let (seconds, _) = model.budgets[budget].windows()[0];
                if seconds == BUCKET {
                    continue;
                }
                let window = WindowSize::seconds_or_panic(seconds);
                client(budget).set_limit(window, limit).await.unwrap();
                model.budgets[budget].overrides.insert(seconds, limit);
            }
            Step::ClearOverrides(budget) => {
                client(budget).clear_limit().await.unwrap();
                model.budgets[budget].overrides.clear();
            }
            Step::Reset(budget) => {
                client(budget).reset().await.unwrap();
                model.budgets[budget].reset();
            }
            Step::CompareUsage => {
                for (budget, namespace) in NAMESPACES.iter().enumerate() {
                    let usage = client(budget).usage().await.unwrap();
                    let used: Vec<_> = usage.windows.iter().map(|window| window.used).collect();
                    let Budget { is_blocked, is_blocked_by_hand, .. } = model.budgets[budget];
                    let expected = (model.used(budget), is_blocked || is_blocked_by_hand);
                    let found = (used, usage.blocked_for.is_some());
                    assert_eq!(found, expected, "{namespace} in {}", so_far());
                }
            }
            Step::AdvanceHours(hours) => {
                if let Some(clock) = &clock {
                    clock.advance(Duration::from_hours(hours));
                    model.now += hours * HOUR;
                }
            }
        }
    }
}

async fn histories_match_the_model(fixture: impl Fixture) {
    let (backend, histories) = (fixture.backend(60).await, (0..).zip(histories(300)));
    let run = |(id, steps)| run(backend.clone(), None, id, steps);
    // A published limit would reach every history on the backend, so most go without, and run together.
    let (alone, mut together): (Vec<_>, Vec<_>) = histories.partition(|(id, _)| id % 3 == 0);
    for (_, steps) in &mut together {
        steps.retain(|step| !matches!(step, Step::Publish(..)));
    }
    join_all(together.into_iter().map(run)).await;
    for history in alone {
        run(history).await;
    }
}

#[actix_web::test]
async fn histories_match_the_model_as_hours_and_a_month_pass() {
    for (id, steps) in (0..).zip(histories(200)) {
        let clock = TestClock::at("2027-01-31T21:00:00Z");
        run(actix_trypema::Local::with_clock(clock.clone()), Some(clock), id, steps).await;
    }
}

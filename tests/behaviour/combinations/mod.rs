//! Random histories of stacked, nested, held and changed limits, against one model for every backend.
//! Time passes while their requests run.

mod pace;
mod reference;
mod routes;

use std::time::{Duration, Instant};

use actix_trypema::{Backend, Client, Registry};
use actix_trypema_suite::{Fixture, address, from, on_every_backend, sleep_ms};
use actix_web::http::StatusCode;
use futures_channel::oneshot;
use futures_util::future::{Either, join_all, select};
use proptest::{collection::vec, prelude::*, sample::subsequence};

use self::{
    pace::Pace,
    reference::{BUCKET, Budget, Ending, LONG, MONTH, SHORT, Windows},
    routes::{CONTROLS, HANDLERS, NAMESPACES, PLAN, PLANS, SCOPES},
};

on_every_backend!(histories_match_the_model, histories_match_the_model_as_seconds_pass);

mod failing {
    use actix_trypema_suite::{on_databases, on_redis, tests_on};

    use super::histories_match_the_model_when_requests_end_in_outages as histories_match_the_model;

    on_redis!(histories_match_the_model);
    on_databases!(histories_match_the_model);
    tests_on!(custom, OnCustom: histories_match_the_model);
}

/// No history lasts as long.
const FOREVER: Duration = Duration::from_hours(90 * 24);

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
    /// For one of the budget's windows.
    Override {
        budget: usize,
        which: usize,
        limit: u64,
    },
    ClearOverrides(usize),
    Reset(usize),
    Block(usize),
    Publish(usize, Windows),
    Withdraw(usize),
    /// Bans the address, or lifts that.
    Ban(bool),
    CompareUsage,
    Tick,
}

/// The highest limits are high enough for `Hybrid` to take leases.
fn windows() -> impl Strategy<Value = Windows> {
    let limit = || prop_oneof![4 => 4..30_u64, 1 => Just(5000)];
    (subsequence(vec![SHORT, LONG, BUCKET, MONTH], 1..=3), [limit(), limit(), limit()])
        .prop_map(|(lengths, limits)| lengths.into_iter().zip(limits).collect())
}

fn step() -> impl Strategy<Value = Step> {
    let (budget, mostly) = (|| 0..NAMESPACES.len(), proptest::bool::weighted);
    prop_oneof![
        24 => (0..SCOPES.len(), 0..HANDLERS.len(), mostly(0.9))
            .prop_map(|(scope, handler, extracts)| Step::Start { scope, handler, extracts }),
        14 => (0..9_usize, mostly(0.6), 0..9_u64)
            .prop_map(|(which, fails, actual_cost)| Step::End { which, fails, actual_cost }),
        3 => (budget(), windows()).prop_map(|(budget, windows)| Step::SetLimit(budget, windows)),
        // With these, a bucket's tokens come in fractions that a float holds exactly.
        2 => (budget(), 0..3_usize, proptest::sample::select(&[0, 2, 4, 8, 8, 16, 16, 32][..]))
            .prop_map(|(budget, which, limit)| Step::Override { budget, which, limit }),
        2 => budget().prop_map(Step::ClearOverrides),
        3 => budget().prop_map(Step::Reset),
        1 => budget().prop_map(Step::Block),
        1 => (0..PLAN, windows()).prop_map(|(budget, windows)| Step::Publish(budget, windows)),
        1 => (0..PLAN).prop_map(Step::Withdraw),
        2 => mostly(0.2).prop_map(Step::Ban),
        3 => Just(Step::CompareUsage),
        7 => Just(Step::Tick),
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

/// Returns whether it kept its pace. If not, what it found means nothing.
async fn run(backend: impl Backend, pace: &Pace, id: u32, steps: Vec<Step>) -> bool {
    run_with(backend, pace, id, steps, || None::<()>).await
}

/// Each request ends while what `outage` returns lives, if it returns anything.
async fn run_with<Outage>(
    backend: impl Backend,
    pace: &Pace,
    id: u32,
    steps: Vec<Step>,
    outage: impl Fn() -> Option<Outage>,
) -> bool {
    let registry = Registry::builder().backend("default", backend.clone());
    let registry = registry.build().unwrap();
    let app = routes::app(backend, &registry, pace).await;
    let client = |budget: usize| -> Client {
        let key = if budget == 0 { address(id) } else { id.to_string() };
        let client = registry.client(NAMESPACES[budget], &key).unwrap();
        if budget == PLAN { client.with_limit(routes::plan(id)) } else { client }
    };
    let (mut model, mut running, mut tick) = (pace.model(), Vec::new(), 0);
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
                let found = select(Box::pin(reply), has_started).await;
                if pace.has_overrun(tick) {
                    return false;
                }
                match (found, expected) {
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
                let outage = outage();
                end.send((status, actual_cost)).unwrap();
                reply.await;
                if let Some(outage) = outage {
                    sleep_ms(2).await;
                    drop(outage);
                    // What is owed goes ahead of a read.
                    client(0).usage().await.unwrap();
                }
                model.end(&charges, Ending::Served { fails, actual_cost });
            }
            Step::End { .. } => {}
            Step::SetLimit(budget, ref windows) => {
                let limit = pace.limit(windows);
                if budget == PLAN {
                    PLANS.with_borrow_mut(|plans| plans.insert(id, limit));
                } else {
                    registry.set_limit(NAMESPACES[budget], limit).unwrap();
                }
                model.budgets[budget].configured.clone_from(windows);
            }
            Step::Publish(budget, ref windows) => {
                registry.publish_limit(NAMESPACES[budget], pace.limit(windows)).await.unwrap();
                model.budgets[budget].published = Some(windows.clone());
            }
            Step::Withdraw(budget) => {
                registry.withdraw_limit(NAMESPACES[budget]).await.unwrap();
                model.budgets[budget].published = None;
            }
            Step::Ban(is_banned) => {
                match is_banned {
                    true => registry.ban(&address(id), FOREVER).await.unwrap(),
                    false => {
                        assert_eq!(registry.unban(&address(id)).await.unwrap(), model.is_banned)
                    }
                }
                model.is_banned = is_banned;
            }
            Step::Block(budget) => {
                client(budget).block(FOREVER).await.unwrap();
                model.budgets[budget].is_blocked_by_hand = true;
            }
            Step::Override { budget, which, limit } => {
                let windows = model.budgets[budget].windows();
                let (window, _) = windows[which % windows.len()];
                client(budget).set_limit(pace.window(window), limit).await.unwrap();
                model.budgets[budget].overrides.insert(window, limit);
            }
            Step::ClearOverrides(budget) => {
                let state = &mut model.budgets[budget];
                // A bucket that the plan lacks gets its old rate back only with its next request.
                if state.windows().iter().any(|it| it.0 == BUCKET)
                    || !state.overrides.contains_key(&BUCKET)
                {
                    client(budget).clear_limit().await.unwrap();
                    state.overrides.clear();
                }
            }
            Step::Reset(budget) => {
                client(budget).reset().await.unwrap();
                model.budgets[budget].reset();
            }
            Step::CompareUsage => {
                for (budget, namespace) in NAMESPACES.iter().enumerate() {
                    let usage = client(budget).usage().await.unwrap();
                    if pace.has_overrun(tick) {
                        return false;
                    }
                    let used: Vec<_> = usage.windows.iter().map(|window| window.used).collect();
                    let Budget { is_blocked, is_blocked_by_hand, .. } = model.budgets[budget];
                    let expected = (model.used(budget), is_blocked || is_blocked_by_hand);
                    let found = (used, usage.blocked_for.is_some());
                    assert_eq!(found, expected, "{namespace} in {}", so_far());
                }
            }
            Step::Tick => {
                if pace.has_overrun(tick) {
                    return false;
                }
                if pace.advance_to(tick + 1).await {
                    tick += 1;
                    model.tick();
                }
            }
        }
    }
    true
}

/// A published limit would reach every history on the backend, so those that run together go without.
fn without_publishing((id, mut steps): (u32, Vec<Step>)) -> (u32, Vec<Step>) {
    steps.retain(|step| !matches!(step, Step::Publish(..) | Step::Withdraw(_)));
    (id, steps)
}

async fn histories_match_the_model(fixture: impl Fixture) {
    let (backend, histories) = (fixture.backend(60).await, (0..).zip(histories(300)));
    let run = |(id, steps)| run(backend.clone(), &Pace::Still, id, steps);
    let (alone, together): (Vec<_>, Vec<_>) = histories.partition(|(id, _)| id % 3 == 0);
    join_all(together.into_iter().map(without_publishing).map(run)).await;
    for history in alone {
        run(history).await;
    }
}

async fn histories_match_the_model_when_requests_end_in_outages(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    for (id, steps) in (0..).zip(histories(16)) {
        run_with(backend.clone(), &Pace::Still, id, steps, || Some(fixture.refuse_writes())).await;
    }
}

async fn histories_match_the_model_as_seconds_pass(fixture: impl Fixture) {
    let backend = fixture.backend(60).await;
    let has_few_ticks = |steps: &Vec<Step>| {
        (4..=7).contains(&steps.iter().filter(|it| matches!(it, Step::Tick)).count())
    };
    let mut histories =
        (0..).zip(histories(1000).into_iter().filter(has_few_ticks)).map(without_publishing);
    let mut kept_pace = 0;
    while kept_pace < 20 {
        let pace = Pace::Real(Instant::now());
        let round =
            histories.by_ref().take(30).map(|(id, steps)| run(backend.clone(), &pace, id, steps));
        let results = join_all(round).await;
        assert!(
            !results.is_empty(),
            "the machine is too busy: {kept_pace} histories kept their pace"
        );
        kept_pace += results.into_iter().filter(|&has_kept| has_kept).count();
    }
}

#[actix_web::test]
async fn histories_match_the_model_as_hours_and_a_month_pass() {
    for (id, steps) in (0..).zip(histories(400)) {
        let (pace, clock) = Pace::simulated();
        run(actix_trypema::Local::with_clock(clock), &pace, id, steps).await;
    }
}

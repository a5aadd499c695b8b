//! Random histories of stacked, nested, held and changed limits, against one model for every backend.
//! Time passes while their requests run.

mod credit;
mod pace;
mod reference;
mod routes;

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use actix_trypema::{Backend, Client, Registry, Usage};
use actix_trypema_suite::{Fixture, address, from, on_every_backend, sleep_ms, within};
use actix_web::http::StatusCode;
use futures_channel::oneshot;
use futures_util::{
    FutureExt,
    future::{Either, join_all, select},
};
use proptest::{collection::vec, prelude::*, sample::subsequence};

use self::{
    pace::Pace,
    reference::{BUCKET, Billing, Budget, Ending, LONG, Limiter, MONTH, Point, SHORT, Windows},
    routes::{CONTROLS, HANDLERS, NAMESPACES, PLAN, PLANS, SCOPES, TEAM},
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
        actual_cost: Option<u64>,
    },
    /// Starts a job on the team's budget, which ends as a request does.
    Reserve(u64),
    Charge(usize, u64),
    Grant {
        budget: usize,
        id: u8,
        amount: u64,
        /// For how many ticks it lasts.
        lasts: Option<u32>,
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
    Unblock(usize),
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
    let any = (subsequence(vec![SHORT, LONG, BUCKET, MONTH], 1..=3), [limit(), limit(), limit()])
        .prop_map(|(lengths, limits)| lengths.into_iter().zip(limits).collect());
    // These soon need credit.
    let small_month = prop_oneof![Just(0), 4..7_u64].prop_map(|limit| vec![(MONTH, limit)]);
    prop_oneof![4 => any, 1 => small_month]
}

fn step() -> impl Strategy<Value = Step> {
    let (budget, mostly) = (|| 0..NAMESPACES.len(), proptest::bool::weighted);
    prop_oneof![
        24 => (0..SCOPES.len(), 0..HANDLERS.len(), mostly(0.9))
            .prop_map(|(scope, handler, extracts)| Step::Start { scope, handler, extracts }),
        14 => (0..9_usize, mostly(0.6), proptest::option::weighted(0.8, 0..9_u64))
            .prop_map(|(which, fails, actual_cost)| Step::End { which, fails, actual_cost }),
        3 => (budget(), windows()).prop_map(|(budget, windows)| Step::SetLimit(budget, windows)),
        // With these, a bucket's tokens come in fractions that a float holds exactly.
        2 => (budget(), 0..3_usize, proptest::sample::select(&[0, 2, 4, 8, 8, 16, 16, 32][..]))
            .prop_map(|(budget, which, limit)| Step::Override { budget, which, limit }),
        2 => (1..5_u64).prop_map(Step::Reserve),
        2 => (budget(), 1..25_u64).prop_map(|(budget, cost)| Step::Charge(budget, cost)),
        6 => (budget(), 0..8_u8, 1..7_u64, proptest::option::weighted(0.7, 1..5_u32))
            .prop_map(|(budget, id, amount, lasts)| Step::Grant { budget, id, amount, lasts }),
        2 => budget().prop_map(Step::ClearOverrides),
        3 => budget().prop_map(Step::Reset),
        1 => budget().prop_map(Step::Block),
        3 => budget().prop_map(Step::Unblock),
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
        let end = Step::End { which: 0, fails: true, actual_cost: Some(1) };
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

fn key(budget: usize, id: u32) -> String {
    if budget == 0 { address(id) } else { id.to_string() }
}

/// Returns whether it kept its pace. If not, what it found means nothing.
async fn run(backend: impl Backend, pace: &Pace, id: u32, steps: Vec<Step>) -> bool {
    let tick = Cell::new(0);
    let history = run_with(backend, pace, &tick, id, steps, || None::<()>);
    match AssertUnwindSafe(history).catch_unwind().await {
        Err(_) if pace.has_overrun(tick.get()) => false,
        result => result.unwrap_or_else(|panic| resume_unwind(panic)),
    }
}

/// Each request ends while what `outage` returns lives, if it returns anything.
async fn run_with<Outage>(
    backend: impl Backend,
    pace: &Pace,
    ticks: &Cell<u32>,
    id: u32,
    steps: Vec<Step>,
    outage: impl Fn() -> Option<Outage>,
) -> bool {
    let mut registry = Registry::builder().backend("default", backend.clone());
    let (is_metered, billed) = (id % 2 == 1, Arc::new(Mutex::new([0; 4])));
    if is_metered {
        let billed = Arc::clone(&billed);
        registry = registry.on_charge(move |charge| {
            let budget = NAMESPACES.iter().position(|it| *it == charge.namespace()).unwrap();
            assert_eq!(charge.key(), key(budget, id));
            billed.lock().unwrap()[budget] += charge.cost();
        });
    }
    let registry = registry.build().unwrap();
    let app = routes::app(backend, &registry, pace).await;
    let client = |budget: usize| -> Client {
        let client = registry.client(NAMESPACES[budget], &key(budget, id)).unwrap();
        if budget == PLAN { client.with_limit(routes::plan(id)) } else { client }
    };
    let (mut model, mut running) = (pace.model(), Vec::new());
    model.is_metered = is_metered;
    for (index, step) in steps.iter().enumerate() {
        let tick = ticks.get();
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
                match (found, expected) {
                    (Either::Right((_, reply)), Ok(charges)) => {
                        running.push((reply.map(drop).boxed_local(), end, charges))
                    }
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
                let status = match (fails, actual_cost) {
                    (false, _) => StatusCode::OK,
                    (true, Some(_)) => StatusCode::FORBIDDEN,
                    (true, None) => StatusCode::INTERNAL_SERVER_ERROR,
                };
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
            Step::Reserve(estimate) => {
                let found = client(TEAM).reserve(estimate).await.ok();
                // It has the slots of the namespace's first attribute.
                let expected = model.reserve(Limiter { cost: estimate, ..HANDLERS[1][0] });
                assert_eq!(found.is_some(), expected.is_some(), "{}", so_far());
                if let Some((cost, charges)) = found.zip(expected) {
                    let (end, ending) = oneshot::channel::<(StatusCode, Option<u64>)>();
                    let job = async move {
                        let (status, actual_cost) = ending.await.unwrap();
                        actual_cost
                            .or(status.is_server_error().then_some(0))
                            .inspect(|it| cost.set(*it));
                    };
                    running.push((job.boxed_local(), end, charges));
                }
            }
            Step::Charge(budget, cost) => {
                client(budget).charge(cost).await.unwrap();
                model.charge_anyway(routes::limiter(
                    budget,
                    Point::AfterExtraction,
                    cost,
                    Billing::Plain,
                ));
            }
            Step::Grant { budget, id, amount, lasts } => {
                let expires = lasts.map(|ticks| pace.time_before(tick + ticks, tick));
                let found = client(budget).grant(&id.to_string(), amount, expires).await;
                let state = &mut model.budgets[budget];
                let can_pay = budget == PLAN || state.windows().iter().any(|it| it.0 == MONTH);
                let expires = lasts.map_or(u64::MAX, |ticks| (tick + ticks).into());
                let expected = can_pay.then(|| state.credit.grant(id, amount, expires));
                assert_eq!(found.ok(), expected, "{}", so_far());
            }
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
            Step::Unblock(budget) => {
                let has_room = model.has_room(budget);
                let state = &mut model.budgets[budget];
                // A client whose windows are full is spared blocks for a time that the model does not know.
                if !state.is_blocked || has_room {
                    client(budget).unblock().await.unwrap();
                    (state.is_blocked, state.is_blocked_by_hand) = (false, false);
                }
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
                model.budgets[budget].reset(model.now);
            }
            Step::CompareUsage => {
                for (budget, namespace) in NAMESPACES.iter().enumerate() {
                    let usage = client(budget).usage().await.unwrap();
                    let used: Vec<_> = usage.windows.iter().map(|window| window.used).collect();
                    let Budget { is_blocked, is_blocked_by_hand, .. } = model.budgets[budget];
                    let expected = (model.used(budget), is_blocked || is_blocked_by_hand);
                    let found = (used, usage.blocked_for.is_some());
                    assert_eq!(found, expected, "{namespace} in {}", so_far());
                    let is_long = usage.blocked_for > Some(FOREVER);
                    assert_eq!(
                        is_long,
                        is_blocked && model.budgets[budget].blocks > 1,
                        "{namespace} in {}",
                        so_far()
                    );
                    if budget == PLAN {
                        let stored = registry
                            .client(namespace, &key(budget, id))
                            .unwrap()
                            .usage()
                            .await
                            .unwrap();
                        let counts = |usage: &Usage| {
                            Vec::from_iter(
                                usage
                                    .windows
                                    .iter()
                                    .filter(|it| it.used > 0)
                                    .map(|it| (it.window, it.used)),
                            )
                        };
                        let is_listed =
                            counts(&usage).iter().all(|it| counts(&stored).contains(it));
                        assert!(is_listed, "{stored:?} in {}", so_far());
                    }
                    let (state, credit) = (&model.budgets[budget], &model.budgets[budget].credit);
                    assert_eq!(
                        credit.spent + usage.credit + credit.expired,
                        credit.granted,
                        "{namespace} in {}",
                        so_far()
                    );
                    if let Some(previous) = usage.windows.iter().find_map(|window| window.previous)
                    {
                        assert_eq!(
                            previous,
                            state.previous(model.now),
                            "{namespace} in {}",
                            so_far()
                        );
                    }
                }
            }
            Step::Tick => {
                if pace.has_overrun(tick) {
                    return false;
                }
                if pace.advance_to(tick + 1).await {
                    ticks.set(tick + 1);
                    model.tick();
                }
            }
        }
    }
    if is_metered {
        let expected = model.budgets.each_ref().map(|budget| budget.billed);
        let what = format!("{expected:?} is billed in history {id}: {steps:?}");
        within(10, &what, async || *billed.lock().unwrap() == expected).await;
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
        run_with(backend.clone(), &Pace::Still, &Cell::new(0), id, steps, || {
            Some(fixture.refuse_writes())
        })
        .await;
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

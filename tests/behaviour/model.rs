//! Random histories, against one model for every backend.

use std::{cell::RefCell, collections::HashMap};

use actix_trypema::{Client, rate_limit, trypema::WindowSize};
use actix_trypema_suite::{Fixture, Reply, TestApp, address, from, on_every_backend, sleep_ms};
use actix_web::{HttpResponse, get, http::StatusCode, web};
use futures_channel::oneshot;
use futures_util::future::{Either, join_all, select};
use proptest::{collection::vec, prelude::*};

use crate::exact::{ENTRY_POINTS, EntryPoints, spend};

on_every_backend!(
    decisions_match_a_running_total,
    windows_holds_blocks_and_overrides_match_the_model
);

async fn decisions_match_a_running_total(fixture: impl Fixture) {
    let app = EntryPoints::on(&fixture).await.app().await;
    for (client, steps) in crate::samples(vec((1..60_u64, 0..12_u64), 1..30), 40).iter().enumerate()
    {
        for entry in ENTRY_POINTS {
            let mut used = 0;
            for &(limit, cost) in steps {
                let fits = cost == 0 || used + cost <= limit;
                used += if fits { cost } else { 0 };

                let reply = spend(&app, entry, client, limit, cost).await;
                assert_eq!(reply.status, if fits { 200 } else { 429 }, "{entry} {steps:?}");
                assert_eq!(reply.limit(), (cost > 0).then_some(limit));
                if entry.starts_with("/attribute") && fits && cost > 0 {
                    assert_eq!(reply.number("x-ratelimit-remaining"), Some(limit - used));
                }
            }
        }
    }
}

/// In seconds. The first empties between the phases of a history.
const WINDOWS: [u64; 2] = [3, 3600];

#[derive(Clone, Copy, Debug)]
enum Step {
    Start {
        limits: [u64; 2],
        cost: u64,
        blocks: bool,
    },
    /// Ends the oldest running request.
    End {
        fails: bool,
    },
    Override {
        window: usize,
        limit: u64,
    },
    ClearOverrides,
    Reset,
}

fn step() -> impl Strategy<Value = Step> {
    let start = (4..14_u64, 15..40_u64, 1..6_u64, proptest::bool::weighted(0.2));
    prop_oneof![
        10 => start.prop_map(|(short, long, cost, blocks)| Step::Start { limits: [short, long], cost, blocks }),
        9 => proptest::bool::weighted(0.7).prop_map(|fails| Step::End { fails }),
        1 => (0..2_usize, 0..30_u64).prop_map(|(window, limit)| Step::Override { window, limit }),
        1 => Just(Step::ClearOverrides),
        1 => Just(Step::Reset),
    ]
}

#[derive(Default)]
struct Model {
    settled: [u64; 2],
    held: u64,
    overrides: [Option<u64>; 2],
    is_blocked: bool,
}

impl Model {
    /// The range of the wait if the request is refused, in which 0 stands for none.
    fn start(&mut self, limits: [u64; 2], cost: u64, blocks: bool) -> Option<(u64, u64)> {
        let limits = [0, 1].map(|window| self.overrides[window].unwrap_or(limits[window]));
        let longest_over = |held| (0..2).rfind(|&it| self.settled[it] + held + cost > limits[it]);
        if limits.iter().any(|&limit| cost > limit) {
            return Some((0, 0));
        }
        self.is_blocked |= blocks && longest_over(0).is_some();
        match (longest_over(0), longest_over(self.held)) {
            _ if blocks && self.is_blocked => Some((7100, 7200)),
            (Some(window), _) => {
                Some((WINDOWS[window].saturating_sub(100).max(1), WINDOWS[window]))
            }
            (None, Some(_)) => Some((1, 1)),
            (None, None) => {
                self.held += cost;
                None
            }
        }
    }
}

/// For each client, how its next handler says that it has started, and hears its status.
type Controls = HashMap<u32, (oneshot::Sender<()>, oneshot::Receiver<StatusCode>)>;

thread_local! {
    static CONTROLS: RefCell<Controls> = RefCell::default();
}

async fn controlled(client: u32) -> HttpResponse {
    let (started, status) = CONTROLS.with_borrow_mut(|controls| controls.remove(&client)).unwrap();
    started.send(()).unwrap();
    HttpResponse::new(status.await.unwrap())
}

macro_rules! handlers {
    ($($name:ident: $path:literal $(, $option:ident = $value:expr)?;)*) => {$(
        #[rate_limit(
            namespace = "model", limit = arg(path.0), window = "3s", per_hour = arg(path.1),
            cost = arg(path.2), count = failures, backend_timeout = "5s" $(, $option = $value)?
        )]
        #[get($path)]
        async fn $name(path: web::Path<(u64, u64, u64, u32)>) -> HttpResponse {
            controlled(path.3).await
        }
    )*};
}

handlers! {
    lenient: "/false/{short}/{long}/{cost}/{client}";
    blocking: "/true/{short}/{long}/{cost}/{client}", block_for = "2h";
}

async fn run_phase(app: &TestApp, id: u32, client: &Client, model: &mut Model, steps: &[Step]) {
    let mut running = std::collections::VecDeque::new();
    let ends = std::iter::repeat_n(&Step::End { fails: true }, steps.len());
    for (index, &step) in steps.iter().chain(ends).enumerate() {
        match step {
            Step::Start { limits: limits @ [short, long], cost, blocks } => {
                let ((started, has_started), (end, status)) =
                    (oneshot::channel(), oneshot::channel());
                CONTROLS.with_borrow_mut(|controls| controls.insert(id, (started, status)));
                let path = format!("/{blocks}/{short}/{long}/{cost}/{id}");
                let reply = Box::pin(app.send(from(&address(id), &path)));
                match (select(reply, has_started).await, model.start(limits, cost, blocks)) {
                    (Either::Right((_, reply)), None) => {
                        running.push_back((reply, end, cost, cost))
                    }
                    (Either::Left((reply @ Reply { status: 429, .. }, _)), Some((least, most))) => {
                        let wait = reply.retry_after().unwrap_or(0);
                        assert!((least..=most).contains(&wait), "{wait} at {index} of {steps:?}");
                    }
                    (_, expected) => panic!("expected {expected:?} at {index} of {steps:?}"),
                }
            }
            Step::End { fails } => {
                let Some((reply, end, cost, held)) = running.pop_front() else { continue };
                end.send(if fails { StatusCode::FORBIDDEN } else { StatusCode::OK }).unwrap();
                reply.await;
                model.held -= held;
                model.settled = model.settled.map(|used| used + cost * u64::from(fails));
            }
            Step::Override { window, limit } => {
                client
                    .set_limit(WindowSize::seconds_or_panic(WINDOWS[window]), limit)
                    .await
                    .unwrap();
                model.overrides[window] = Some(limit);
            }
            Step::ClearOverrides => {
                client.clear_limit().await.unwrap();
                model.overrides = [None; 2];
            }
            Step::Reset => {
                client.reset().await.unwrap();
                *model = Model { overrides: model.overrides, ..Model::default() };
                running.iter_mut().for_each(|(.., held)| *held = 0);
            }
        }
    }
    let usage = client.usage().await.unwrap();
    let used: Vec<_> = usage.windows.iter().map(|window| window.used).collect();
    assert_eq!((&used[..], usage.blocked_for.is_some()), (&model.settled[..], model.is_blocked));
}

async fn windows_holds_blocks_and_overrides_match_the_model(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let app = TestApp::with(&registry, (lenient, blocking)).await;
    let run = async |(id, phases): (u32, Vec<Vec<Step>>)| {
        let (client, mut model) =
            (registry.client("model", &address(id)).unwrap(), Model::default());
        run_phase(&app, id, &client, &mut model, &phases[0]).await;
        sleep_ms(WINDOWS[0] * 1000 + 50).await;
        model.settled[0] = 0;
        run_phase(&app, id, &client, &mut model, &phases[1]).await;
    };
    join_all((0..).zip(crate::samples(vec(vec(step(), 10..40), 2), 60)).map(run)).await;
}

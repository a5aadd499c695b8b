//! The time that each limiter adds, through actix's test service.

use std::{
    sync::Barrier,
    time::{Duration, Instant},
};

use actix_trypema_benches::{
    load::{Load, Options, Store},
    subject::{Setup, Subject},
};
use actix_web::{App, rt::System, test};

const ROUNDS: usize = 61;
/// The requests between two pauses.
const BURST: u64 = 12_000;

pub struct Cell {
    pub subject: Subject,
    pub setup: Setup,
}

/// For each cell, the median over the rounds of its nanoseconds a request, less those of the first
/// cell, which is `Bare`. Every round visits every cell, so that noise falls on all alike.
pub async fn added(cells: &[Cell], load: Load) -> Vec<f64> {
    let threads = load.threads;
    let barrier = Barrier::new(threads);
    let runs: Vec<_> = if threads == 1 {
        // On this thread, which has the peer's Redis connection.
        vec![rounds(cells, &load, &barrier).await]
    } else {
        std::thread::scope(|scope| {
            let run = || System::new().block_on(rounds(cells, &load, &barrier));
            let threads: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    };
    let added =
        |cell: usize| median(runs.iter().flatten().map(|round| round[cell] - round[0]).collect());
    (0..cells.len()).map(added).collect()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

async fn rounds(cells: &[Cell], load: &Load, barrier: &Barrier) -> Vec<Vec<f64>> {
    let mut apps = Vec::new();
    for Cell { setup, .. } in cells {
        let app = test::init_service(App::new().configure(|app| setup(app))).await;
        // Makes every client known, and spends the budget of those to be refused or opens the breaker.
        let all = Load { is_zipf: false, in_flight: 64, ..*load };
        all.send(&app, (0..u64::from(load.clients).max(5)).map(|turn| all.request(turn))).await;
        apps.push((app, 0));
    }

    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let mut times = Vec::new();
        for (Cell { subject, .. }, (app, turn)) in cells.iter().zip(&mut apps) {
            // Requests are built outside the clock, in batches that fit actix's pool of heads unless
            // many must be in flight.
            let size = if load.in_flight > 1 { 1000 } else { 100 };
            let slice =
                Duration::from_millis(if matches!(load.store, Store::Local | Store::Stalled) {
                    5
                } else {
                    20
                });
            let (mut elapsed, mut sent, mut refused) = (Duration::ZERO, 0, 0);
            // What lapsed since the last round, as it would not under a steady load, is renewed.
            let lead_in = match load.store {
                _ if load.has_pauses => 0,
                Store::Local => 5000,
                Store::Hybrid => 20_000,
                _ => load.in_flight as u64,
            };
            let is_ours = !matches!(
                subject,
                Subject::Governor | Subject::Extensible | Subject::Upsert | Subject::Bare
            );
            let lead_in =
                if is_ours || load.options != Options::Refused && load.store == Store::Local {
                    lead_in
                } else {
                    64
                };
            load.send(&*app, (0..lead_in).map(|n| load.request(*turn + n))).await;
            *turn += lead_in;
            if load.has_pauses {
                actix_web::rt::time::sleep(Duration::from_millis(fastrand::u64(100..=300))).await;
            }
            barrier.wait();
            while if load.has_pauses { sent < BURST } else { elapsed < slice } {
                let requests: Vec<_> = (0..size).map(|n| load.request(*turn + sent + n)).collect();
                let start = Instant::now();
                refused += load.send(&*app, requests).await;
                elapsed += start.elapsed();
                sent += size;
            }
            *turn += sent;
            let all_refused = load.options == Options::Refused && *subject != Subject::Bare;
            assert_eq!(refused, if all_refused { sent } else { 0 }, "{subject:?}");
            times.push(elapsed.as_secs_f64() * 1e9 / sent as f64);
        }
        rounds.push(times);
    }
    rounds
}

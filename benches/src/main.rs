//! Prints the table of docs/performance.md. With a word, only the timed rows whose names hold it.
//! With `ROW SUBJECT REQUESTS`, it just sends that cell's requests, for callgrind.

mod databases;
mod fleet;
mod http;
mod rows;
mod scale;
mod timing;

use std::{process::Command, time::Duration};

use actix_trypema_benches::{
    load::{Load, Store},
    subject::Subject,
};
use actix_trypema_suite::{Cluster, RedisServer};
use actix_web::{App, test};

use self::{
    rows::{BUSY, ONE, REDIS, ROWS},
    timing::Cell,
};

#[actix_web::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    #[cfg(feature = "metrics")]
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let redis = RedisServer::default();
    if let [row, subject, requests] = &arguments[..] {
        let load = ROWS[row.parse::<usize>().unwrap()].1;
        let subject = subjects().find(|known| format!("{known:?}") == *subject).unwrap();
        let setup = subject.setup(load, &redis.url()).await.unwrap();
        let app = test::init_service(App::new().configure(|app| setup(app))).await;
        load.send(&app, (0..requests.parse().unwrap()).map(|turn| load.request(turn))).await;
        return;
    }
    if cfg!(feature = "metrics") {
        return print_times(&redis, &[("Metrics on", ONE)]).await;
    }

    println!(
        "| Load | Attribute | Middleware | `spend` | actix-governor | actix-extensible-rate-limit |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let is_picked = |name: &str| {
        arguments.first().is_none_or(|words| words.split('|').any(|it| name.contains(it)))
    };
    let rows: Vec<_> = ROWS.iter().copied().filter(|(name, _)| is_picked(name)).collect();
    print_times(&redis, &rows).await;
    if is_picked("Redis's CPU") {
        print_cpu().await;
    }
    if is_picked("Distant") {
        print_distant().await;
    }
    if is_picked("HTTP") {
        print_http().await;
    }
    if is_picked("Memory") {
        print_memory().await;
    }
    databases::print(is_picked).await;
    if is_picked("Scale") {
        scale::print().await;
    }
}

fn subjects() -> impl Iterator<Item = Subject> {
    [Subject::Bare].into_iter().chain(Subject::LIMITERS)
}

fn print_row(name: &str, cell: impl Fn(Subject) -> Option<String>) {
    let cells = Subject::LIMITERS.map(|subject| cell(subject).unwrap_or("–".into()));
    println!("| {name} | {} |", cells.join(" | "));
}

fn time(nanoseconds: f64) -> String {
    if nanoseconds < 2000.0 {
        format!("{nanoseconds:.0} ns")
    } else {
        format!("{:.1} µs", nanoseconds / 1e3)
    }
}

/// One row at a time, so that the process has one registry and one row's tables, as an app does.
async fn print_times(redis: &RedisServer, rows: &[(&str, Load)]) {
    for &(name, load) in rows {
        let stalled = (load.store == Store::Stalled).then(RedisServer::default);
        let cluster =
            if load.store == Store::Cluster { Some(Cluster::start().await) } else { None };
        let url = cluster.as_ref().map_or(stalled.as_ref().unwrap_or(redis).url(), Cluster::url);
        let mut cells = Vec::new();
        for subject in subjects() {
            cells.extend(subject.setup(load, &url).await.map(|setup| Cell { subject, setup }));
        }
        stalled.iter().for_each(RedisServer::pause);
        let added = timing::added(&cells, load).await;
        print_row(name, |subject| {
            cells.iter().position(|cell| cell.subject == subject).map(|cell| time(added[cell]))
        });
        redis.run::<()>("FLUSHALL");
    }
}

const ON_REDIS: [Subject; 2] = [Subject::Middleware, Subject::Extensible];

fn print_pair(name: &str, cells: &[String]) {
    print_row(name, |subject| cells.get(ON_REDIS.iter().position(|&it| it == subject)?).cloned());
}

async fn print_cpu() {
    for (name, load) in [("1 in flight", REDIS), ("64 in flight", BUSY)] {
        let times = fleet::cpu_in_redis(&ON_REDIS, load).await;
        print_pair(
            &format!("Redis's own CPU a decision, {name}"),
            &times.into_iter().map(time).collect::<Vec<_>>(),
        );
    }
}

async fn print_distant() {
    let subjects = [Subject::Attribute, Subject::Middleware, Subject::Spend, Subject::Extensible];
    for milliseconds in [1, 20, 30] {
        let times = fleet::latency(&subjects, REDIS, Duration::from_millis(milliseconds)).await;
        print_row(&format!("Redis {milliseconds} ms away, 24 callers"), |subject| {
            Some(format!("{:.1} ms", times[subjects.iter().position(|&it| it == subject)?] / 1e6))
        });
    }
}

async fn print_http() {
    for (name, store) in [("Redis", Store::Redis), ("Hybrid", Store::Hybrid)] {
        let results = http::measure(&ON_REDIS, Load { store, ..ONE }).await;
        let cells = results
            .iter()
            .map(|(throughput, tail)| format!("{:.0}k, {:.1} ms", throughput / 1e3, tail / 1e3));
        print_pair(&format!("HTTP on {name}: requests a second, p99"), &cells.collect::<Vec<_>>());
    }
}

async fn print_memory() {
    for (kind, clients) in [("window", "100,000"), ("window", "1,000,000"), ("bucket", "100,000")] {
        print_row(&format!("Heap a client with a {kind}, at {clients}"), |subject| {
            let program = std::env::current_exe().unwrap().with_file_name("memory");
            let arguments = [format!("{subject:?}"), clients.replace(',', ""), kind.into()];
            let output = (subject != Subject::Spend)
                .then(|| Command::new(program).args(arguments).output().unwrap())?;
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Some(format!("{} B", String::from_utf8(output.stdout).unwrap().trim()))
        });
    }
    let mut cells = Vec::new();
    for subject in ON_REDIS {
        cells.push(format!("{:.0} B", fleet::bytes_in_redis(subject, BUSY).await));
    }
    print_pair("Memory in Redis a client, at 100,000", &cells);
}

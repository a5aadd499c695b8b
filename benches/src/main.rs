//! Prints the table of docs/performance.md. With a word, only the timed rows whose names hold it.
//! With `ROW SUBJECT REQUESTS`, it just sends that cell's requests, for callgrind.

mod fleet;
mod http;
mod timing;

use std::process::Command;

use actix_trypema_benches::{
    load::{Key, Load, Store},
    subject::Subject,
};
use actix_trypema_suite::RedisServer;
use actix_web::{App, test, web};

use self::timing::Cell;

const ONE: Load = Load::PLAIN;
const MANY: Load = Load { clients: 100_000, ..ONE };
const REDIS: Load = Load { store: Store::Redis, ..ONE };

const ROWS: [(&str, Load); 16] = [
    ("One client, IPv4", ONE),
    ("One client, IPv6", Load { key: Key::Ipv6, ..ONE }),
    ("One client, header key", Load { key: Key::Header, ..ONE }),
    ("One client, limit and remaining headers", Load { headers: true, ..ONE }),
    ("One client, refused", Load { refused: true, ..ONE }),
    ("100,000 clients, IPv4", MANY),
    ("100,000 clients, IPv6", Load { key: Key::Ipv6, ..MANY }),
    ("100,000 clients, header key", Load { key: Key::Header, ..MANY }),
    ("Two threads, one client", Load { threads: 2, ..ONE }),
    ("Two threads, 100,000 clients", Load { threads: 2, ..MANY }),
    ("Hybrid, warm client", Load { store: Store::Hybrid, ..ONE }),
    ("Redis stalled, breaker open", Load { store: Store::Stalled, ..ONE }),
    ("Redis, admitted, 1 in flight", REDIS),
    ("Redis, admitted, 64 in flight", Load { in_flight: 64, ..REDIS }),
    ("Redis, refused, 1 in flight", Load { refused: true, ..REDIS }),
    ("Redis, refused, 64 in flight", Load { refused: true, in_flight: 64, ..REDIS }),
];

#[actix_web::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let redis = RedisServer::default();
    if let [row, subject, requests] = &arguments[..] {
        let load = ROWS[row.parse::<usize>().unwrap()].1;
        let subject = subjects().find(|known| format!("{known:?}") == *subject).unwrap();
        let setup = subject.setup(load, &redis.url()).await.unwrap();
        let app = test::init_service(App::new().configure(|app| setup(app))).await;
        load.send(&app, (0..requests.parse().unwrap()).map(|turn| load.request(turn))).await;
        return;
    }

    println!(
        "| Load | Attribute | Middleware | actix-governor | actix-extensible-rate-limit | Floor |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    print_times(&redis, arguments.first().map_or("", String::as_str)).await;
    if arguments.is_empty() {
        print_http().await;
        print_memory(&redis);
        print_fleet().await;
    }
}

fn subjects() -> impl Iterator<Item = Subject> {
    [Subject::Bare].into_iter().chain(Subject::LIMITERS)
}

fn print_row(name: &str, cell: impl Fn(Subject) -> Option<String>) {
    let cells = Subject::LIMITERS.map(|subject| cell(subject).unwrap_or("–".into()));
    println!("| {name} | {} |", cells.join(" | "));
}

async fn print_times(redis: &RedisServer, word: &str) {
    let rows = || ROWS.iter().enumerate().filter(|(_, (name, _))| name.contains(word));
    let stalled = RedisServer::default();
    let mut times = Vec::new();
    for threads in [1, 2] {
        let mut cells = Vec::new();
        for (row, &(_, load)) in rows().filter(|(_, row)| row.1.threads == threads) {
            let url = if load.store == Store::Stalled { stalled.url() } else { redis.url() };
            for subject in subjects() {
                let setup = subject.setup(load, &url).await;
                cells.extend(setup.map(|setup| Cell { row, load, subject, setup }));
            }
        }
        stalled.pause();
        // This thread goes on driving the peer's Redis connection, as a server's main thread does.
        let measure = web::block(move || {
            let added = timing::added(&cells, threads);
            cells.iter().map(|cell| (cell.row, cell.subject)).zip(added).collect::<Vec<_>>()
        });
        times.extend(measure.await.unwrap());
    }
    for (row, (name, _)) in rows() {
        print_row(name, |subject| {
            let &(_, time) = times.iter().find(|(cell, _)| *cell == (row, subject))?;
            Some(if time < 2000.0 {
                format!("{time:.0} ns")
            } else {
                format!("{:.1} µs", time / 1e3)
            })
        });
    }
}

async fn print_http() {
    let subjects: Vec<_> = subjects().collect();
    let results = http::measure(&subjects).await;
    let of = |subject| Some(results[subjects.iter().position(|&known| known == subject)?]);
    let (throughput, tail) = results[0];
    print_row(&format!("HTTP, requests a second (bare: {:.0}k)", throughput / 1e3), |subject| {
        Some(format!("{:.0}k", of(subject)?.0 / 1e3))
    });
    print_row(&format!("HTTP, p99 (bare: {tail:.0} µs)"), |subject| {
        Some(format!("{:.0} µs", of(subject)?.1))
    });
}

fn print_memory(redis: &RedisServer) {
    let measure = |what: &str, argument: &str| -> Vec<f64> {
        let program = std::env::current_exe().unwrap().with_file_name("memory");
        let output = Command::new(program).args([what, argument]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout)
            .unwrap()
            .split_whitespace()
            .map(|n| n.parse().unwrap())
            .collect()
    };
    for clients in ["100,000", "1,000,000"] {
        print_row(&format!("Heap a client, at {clients}"), |subject| {
            Some(format!("{:.0} B", measure(&format!("{subject:?}"), &clients.replace(',', ""))[0]))
        });
    }
    let growth = measure("Hybrid", &redis.url());
    for (when, bytes) in ["at the peak", "once expired"].iter().zip(growth) {
        print_row(&format!("Hybrid, a million one-off clients: heap {when}"), |subject| {
            (subject == Subject::Middleware).then(|| format!("{:+.0} kB", bytes / 1e3))
        });
    }
}

async fn print_fleet() {
    let ours = |name: &str, cell: String| {
        print_row(name, |subject| (subject == Subject::Middleware).then(|| cell.clone()));
    };
    ours("Memory in Redis a client, at 100,000", format!("{:.0} B", fleet::bytes_in_redis().await));
    for instances in [2, 8] {
        let (burst, paced) = fleet::hybrid_admits(instances).await;
        let name = format!("Hybrid, {instances} instances, limit 1,000: admitted of");
        ours(&format!("{name} a burst"), burst.to_string());
        ours(&format!("{name} 500 a second"), paced.to_string());
    }
}

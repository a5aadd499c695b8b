//! Real HTTP on loopback, with `wrk`.

use std::process::Command;

use actix_trypema_benches::{load::Load, subject::Subject};
use actix_web::{App, HttpServer, web};

use crate::timing::median;

const ROUNDS: usize = 5;

/// For each subject, the medians of its requests a second and its 99th percentile in microseconds.
pub async fn measure(subjects: &[Subject], load: Load) -> Vec<(f64, f64)> {
    let redis = actix_trypema_suite::RedisServer::default();
    let mut servers = Vec::new();
    for subject in subjects {
        let setup = subject.setup(load, &redis.url()).await.unwrap();
        let server = HttpServer::new(move || App::new().configure(|app| setup(app)));
        let server = server.workers(1).disable_signals().bind("127.0.0.1:0").unwrap();
        servers.push((format!("http://{}/", server.addrs()[0]), Vec::new()));
        actix_web::rt::spawn(server.run());
    }
    for _ in 0..ROUNDS {
        for (url, results) in &mut servers {
            let url = url.clone();
            results.push(web::block(move || wrk(&url)).await.unwrap());
        }
    }
    let medians = |(_, results): (_, Vec<_>)| {
        let (throughputs, tails) = results.into_iter().unzip();
        (median(throughputs), median(tails))
    };
    servers.into_iter().map(medians).collect()
}

fn wrk(url: &str) -> (f64, f64) {
    let output = Command::new("wrk").args(["-t1", "-c64", "-d2s", "--latency", url]).output();
    let output = output.expect("this needs `wrk` on PATH; `benches/run` installs it");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(!text.contains("Non-2xx"), "{text}");
    let field = |name| text.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap().trim();
    let (tail, unit) = field("99%").split_at(field("99%").find(char::is_alphabetic).unwrap());
    let microseconds = match unit {
        "us" => 1.0,
        "ms" => 1e3,
        _ => 1e6,
    };
    (field("Requests/sec:").parse().unwrap(), tail.parse::<f64>().unwrap() * microseconds)
}

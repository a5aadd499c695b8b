//! Two processes under mixed load, through overload, a key flood, a stall, a failover and a restart.
//! It runs two cycles of those, or as many as fit in `SOAK_SECONDS`.

use std::{
    collections::HashMap,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use actix_trypema_suite::{RedisServer, Relay, Server};

const LONGEST_RUN: u64 = 900;
const ROUTES: [&str; 5] = ["/closed", "/login", "/open", "/fallback", "/hybrid"];
/// Of every route, in a second.
const LIMIT: usize = 20;

struct Sample {
    route: &'static str,
    /// `None` for a client that is never seen again.
    client: Option<usize>,
    time: Range<Instant>,
    status: u16,
    /// Whether a limit admitted it, and not `fail_open`.
    counted: bool,
}

#[derive(Default)]
struct History {
    up: Vec<Range<Instant>>,
    down: Vec<Range<Instant>>,
    /// The servers' heaps together, after each cycle.
    heaps: Vec<u64>,
}

#[test]
fn soak() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(0, |text| text.parse().unwrap());
    assert!(seconds <= LONGEST_RUN, "SOAK_SECONDS is at most {LONGEST_RUN}");
    let redis = RedisServer::default();
    let relay = Relay::to(redis.port, Duration::ZERO);
    let nodes =
        [(); 2].map(|()| Server::start(env!("CARGO_BIN_EXE_node"), &[("REDIS_URL", &relay.url)]));
    let (end, is_over) = (Instant::now() + Duration::from_secs(seconds), AtomicBool::new(false));

    let (samples, history) = scope(|scope| {
        let (nodes, is_over) = (&nodes, &is_over);
        let loads: Vec<_> =
            (0..8).map(|thread| scope.spawn(move || load(nodes, thread, is_over))).collect();
        let history = scope.spawn(|| disturb(redis, &relay, nodes, end)).join();
        is_over.store(true, Relaxed);
        (
            loads.into_iter().flat_map(|load| load.join().unwrap()).collect::<Vec<_>>(),
            history.unwrap(),
        )
    });
    println!("{} requests; heap after each cycle: {:?}", samples.len(), history.heaps);

    for node in &nodes {
        assert_eq!(node.stderr(), "");
    }
    for sample in &samples {
        let may_fail = ROUTES[..2].contains(&sample.route);
        assert!(matches!(sample.status, 200 | 429) || (sample.status == 503 && may_fail));
    }
    for period in &history.down {
        let closed = within(&samples, period).filter(|sample| ROUTES[..2].contains(&sample.route));
        let statuses: Vec<_> = closed.map(|sample| sample.status).collect();
        assert!(statuses.contains(&503) && !statuses.contains(&200), "fail_closed admitted");
    }
    for period in &history.up {
        assert!(
            within(&samples, period).all(|it| it.counted || it.status == 429),
            "a limit was off"
        );
        check_limits(within(&samples, period));
    }
    let (early, late) = history.heaps.split_at(history.heaps.len().div_ceil(3));
    let ceiling = early.iter().max().unwrap() * 3 / 2 + 1_000_000;
    assert!(late.iter().all(|&heap| heap <= ceiling), "the heap grew: {:?}", history.heaps);
}

/// A request that hangs fails the client's own timeout.
fn load(nodes: &[Server], thread: usize, is_over: &AtomicBool) -> Vec<Sample> {
    let turns = (0..5_000_000).take_while(|_| !is_over.load(Relaxed));
    let send = |turn: usize| {
        let route = ROUTES[(turn + thread) % ROUTES.len()];
        let client = (!turn.is_multiple_of(4)).then_some(turn % 3);
        let name = client.map_or(format!("once-{thread}-{turn}"), |client| client.to_string());
        sleep(Duration::from_millis(1));
        let start = Instant::now();
        let reply = nodes[thread % nodes.len()].get(route, &[("client", &name)]);
        let status = reply.status().as_u16();
        let counted = status == 200 && reply.headers().contains_key("x-ratelimit-limit");
        Sample { route, client, time: start..Instant::now(), status, counted }
    };
    turns.map(send).collect()
}

fn disturb(mut redis: RedisServer, relay: &Relay, nodes: &[Server], end: Instant) -> History {
    let mut history = History::default();
    let period = |milliseconds| {
        // A signal takes a moment to arrive.
        let start = Instant::now() + Duration::from_millis(50);
        sleep(Duration::from_millis(milliseconds));
        start..Instant::now()
    };
    for cycle in 0.. {
        if cycle >= 2 && Instant::now() >= end {
            break;
        }
        // Limiting is promised within a second of Redis's return.
        period(1000);
        let start = Instant::now();
        for namespace in ["overloaded", "flooded"] {
            assert_eq!(nodes[0].get(&format!("/flood/{namespace}/{cycle}"), &[]).body(), "0");
        }
        history.up.push(start..period(1500).end);
        let heap = |node: &Server| node.get("/heap", &[]).body().parse::<u64>().unwrap();
        history.heaps.push(nodes.iter().map(heap).sum());
        redis.pause();
        history.down.push(period(1000));
        redis.resume();

        let replica = actix_web::rt::System::new().block_on(redis.replica());
        redis.pause();
        history.down.push(period(700));
        replica.run::<()>("REPLICAOF NO ONE");
        relay.lead_to(replica.port);
        period(3000);
        history.up.push(period(1000));
        redis = replica;

        redis.kill();
        history.down.push(period(700));
        redis.start();
    }
    history
}

fn within<'a>(
    samples: &'a [Sample],
    period: &'a Range<Instant>,
) -> impl Iterator<Item = &'a Sample> {
    samples
        .iter()
        .filter(|sample| period.start <= sample.time.start && sample.time.end <= period.end)
}

fn check_limits<'a>(samples: impl Iterator<Item = &'a Sample>) {
    let mut admissions: HashMap<_, Vec<_>> = HashMap::new();
    for sample in samples.filter(|sample| sample.counted && sample.client.is_some()) {
        admissions.entry((sample.route, sample.client)).or_default().push(&sample.time);
    }
    assert!(admissions.keys().any(|(route, _)| *route == "/closed"), "limiting did not resume");
    for ((route, client), times) in admissions {
        for first in &times {
            // A request may leave the window a bucket early.
            let end = first.start + Duration::from_millis(985);
            let count =
                times.iter().filter(|time| first.start <= time.start && time.end <= end).count();
            assert!(count <= LIMIT, "{route} admitted {count} of client {client:?} in a second");
        }
    }
}

//! The timed rows of the table.

use actix_trypema_benches::load::{Key, Load, Options, Store};

pub const ONE: Load = Load::PLAIN;
const EVEN: Load = Load { clients: 100_000, ..ONE };
const ZIPF: Load = Load { is_zipf: true, ..EVEN };
pub const REDIS: Load = Load { store: Store::Redis, ..EVEN };
pub const BUSY: Load = Load { in_flight: 64, ..REDIS };
const HYBRID: Load = Load { store: Store::Hybrid, ..BUSY };

pub const ROWS: &[(&str, Load)] = &[
    ("One client", ONE),
    ("100 clients", Load { clients: 100, ..ONE }),
    ("Default headers", Load { options: Options::Default, ..ONE }),
    ("Limit and remaining headers", Load { options: Options::Remaining, ..ONE }),
    ("Two threads, one client", Load { threads: 2, ..ONE }),
    ("100,000 clients, Zipf", ZIPF),
    ("100,000 clients, evenly", EVEN),
    ("100,000 clients, a new bucket each time", Load { options: Options::Brief, ..EVEN }),
    ("A bucket, one client", Load { options: Options::Bucket, ..ONE }),
    ("A bucket, 100 clients", Load { options: Options::Bucket, clients: 100, ..ONE }),
    ("A bucket, 100,000 clients, Zipf", Load { options: Options::Bucket, ..ZIPF }),
    ("A bucket, 100,000 clients, evenly", Load { options: Options::Bucket, ..EVEN }),
    ("A plan as a value", Load { options: Options::Plan, ..ONE }),
    ("`max_delay`, with room", Load { options: Options::Queue, ..ONE }),
    ("Three stacked limits", Load { options: Options::Stack(3), ..ONE }),
    ("Four stacked limits", Load { options: Options::Stack(4), ..ONE }),
    ("100 clients, 10,000 bans", Load { clients: 100, bans: 10_000, ..ONE }),
    ("100 clients, 100,000 bans", Load { clients: 100, bans: 100_000, ..ONE }),
    ("Ten registries, 1,000 namespaces", Load { others: 1000, ..ONE }),
    ("Ten registries, 10,000 namespaces", Load { others: 10_000, ..ONE }),
    ("IPv6", Load { key: Key::Ipv6, ..ONE }),
    ("Header key", Load { key: Key::Header, ..ONE }),
    ("`RealIp`", Load { key: Key::Forwarded, ..ONE }),
    ("Three windows and a block", Load { options: Options::Windows, ..ONE }),
    ("Limit and cost from the request", Load { options: Options::Computed, ..ONE }),
    ("`count = failures`", Load { options: Options::Failures, ..ONE }),
    ("`reserve`", Load { options: Options::Reserve, ..ONE }),
    ("`concurrent`", Load { options: Options::Concurrent, ..ONE }),
    ("Refused", Load { options: Options::Refused, ..ONE }),
    ("Redis, 1 in flight", REDIS),
    ("Redis, 64 in flight, a window", BUSY),
    ("Redis, 64 in flight, one client", Load { clients: 1, ..BUSY }),
    ("Redis, 64 in flight, a bucket", Load { options: Options::Bucket, ..BUSY }),
    ("Redis, 1 in flight, three windows and a block", Load { options: Options::Windows, ..REDIS }),
    ("Redis, 64 in flight, three windows and a block", Load { options: Options::Windows, ..BUSY }),
    ("Redis, 1 in flight, three stacked limits", Load { options: Options::Stack(3), ..REDIS }),
    ("Redis, 64 in flight, three stacked limits", Load { options: Options::Stack(3), ..BUSY }),
    ("Redis, 64 in flight, `count = failures`", Load { options: Options::Failures, ..BUSY }),
    ("Redis, 64 in flight, `reserve`", Load { options: Options::Reserve, ..BUSY }),
    ("Redis, 64 in flight, `concurrent`", Load { options: Options::Concurrent, ..BUSY }),
    (
        "Redis, 64 in flight, one refused client",
        Load { options: Options::Refused, clients: 1, ..BUSY },
    ),
    ("Redis stalled, breaker open", Load { store: Store::Stalled, ..ONE }),
    ("Cluster of three, 64 in flight", Load { store: Store::Cluster, ..BUSY }),
    ("Hybrid, 64 in flight, 50 clients", Load { clients: 50, ..HYBRID }),
    (
        "Hybrid, 64 in flight, 50 clients in bursts",
        Load { clients: 50, has_pauses: true, ..HYBRID },
    ),
    ("Hybrid, 64 in flight, Zipf", Load { is_zipf: true, ..HYBRID }),
    ("Hybrid, 64 in flight, evenly", HYBRID),
];

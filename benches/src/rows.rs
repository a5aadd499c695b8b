//! The timed rows of the table.

use actix_trypema_benches::load::{Key, Load, Options, Store};

pub const ONE: Load = Load::PLAIN;
const FEW: Load = Load { clients: 100, ..ONE };
const MONTH: Load = Load { options: Options::Month, ..FEW };
const EVEN: Load = Load { clients: 100_000, ..ONE };
const ZIPF: Load = Load { is_zipf: true, ..EVEN };
pub const REDIS: Load = Load { store: Store::Redis, ..EVEN };
pub const BUSY: Load = Load { in_flight: 64, ..REDIS };
const HYBRID: Load = Load { store: Store::Hybrid, ..BUSY };

pub const ROWS: &[(&str, Load)] = &[
    ("100 clients, a window", FEW),
    ("100 clients, a bucket", Load { options: Options::Bucket, ..FEW }),
    ("100 clients, default headers", Load { options: Options::Default, ..FEW }),
    ("100 clients, two scopes", Load { has_two_scopes: true, ..FEW }),
    ("100 clients, `count = failures`", Load { options: Options::Failures, ..FEW }),
    ("100 clients, `reserve`", Load { options: Options::Reserve, ..FEW }),
    ("100 clients, `concurrent`", Load { options: Options::Concurrent, ..FEW }),
    ("100 clients, three stacked limits", Load { options: Options::Stack(3), ..FEW }),
    ("100,000 clients, a window", EVEN),
    ("100,000 clients, a bucket", Load { options: Options::Bucket, ..EVEN }),
    ("100,000 clients, default headers", Load { options: Options::Default, ..EVEN }),
    ("100,000 clients, two scopes", Load { has_two_scopes: true, ..EVEN }),
    ("100,000 clients, `count = failures`", Load { options: Options::Failures, ..EVEN }),
    ("100,000 clients, `reserve`", Load { options: Options::Reserve, ..EVEN }),
    ("100,000 clients, `concurrent`", Load { options: Options::Concurrent, ..EVEN }),
    ("100,000 clients, three stacked limits", Load { options: Options::Stack(3), ..EVEN }),
    ("100,000 clients, Zipf", ZIPF),
    ("100,000 clients, Zipf, a bucket", Load { options: Options::Bucket, ..ZIPF }),
    ("100,000 clients, a new time bucket each time", Load { options: Options::Brief, ..EVEN }),
    ("One client", ONE),
    ("Two threads, one client", Load { threads: 2, ..ONE }),
    ("Limit and remaining headers", Load { options: Options::Remaining, ..FEW }),
    ("A plan as a value", Load { options: Options::Plan, ..FEW }),
    ("`max_delay`, with room", Load { options: Options::Queue, ..FEW }),
    ("Four stacked limits", Load { options: Options::Stack(4), ..FEW }),
    ("10,000 bans", Load { bans: 10_000, ..FEW }),
    ("100,000 bans", Load { bans: 100_000, ..FEW }),
    ("Ten registries, 1,000 namespaces", Load { others: 1000, ..FEW }),
    ("Ten registries, 10,000 namespaces", Load { others: 10_000, ..FEW }),
    ("IPv6", Load { key: Key::Ipv6, ..FEW }),
    ("Header key", Load { key: Key::Header, ..FEW }),
    ("`RealIp`", Load { key: Key::Forwarded, ..FEW }),
    ("Three windows and a block", Load { options: Options::Windows, ..FEW }),
    ("Limit and cost from the request", Load { options: Options::Computed, ..FEW }),
    ("Refused", Load { options: Options::Refused, ..FEW }),
    ("`on_charge`", Load { has_hook: true, ..FEW }),
    ("`on_charge`, header key", Load { has_hook: true, key: Key::Header, ..FEW }),
    ("`on_charge`, `reserve`", Load { has_hook: true, options: Options::Reserve, ..FEW }),
    ("A month", MONTH),
    ("A month, `on_charge`", Load { has_hook: true, ..MONTH }),
    ("A month, on credit", Load { options: Options::Credit, ..FEW }),
    ("Redis, 1 in flight", REDIS),
    (
        "Redis, 1 in flight, 1,000 clients, a month",
        Load { store: Store::Redis, clients: 1000, ..MONTH },
    ),
    (
        "Redis, 1 in flight, 1,000 clients, on credit",
        Load { options: Options::Credit, clients: 1000, ..REDIS },
    ),
    ("Redis, 64 in flight, a window", BUSY),
    ("Redis, 64 in flight, 50 clients", Load { clients: 50, ..BUSY }),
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

//! Decisions a second on Postgres and SQLite, with their default durability.

use actix_trypema_benches::{
    load::{Load, Options, Store},
    subject::Subject,
};
use actix_trypema_suite::PostgresServer;

use crate::{
    rows::BUSY,
    timing::{self, Cell},
};

const POSTGRES: Load = Load { store: Store::Postgres, ..BUSY };
const SQLITE: Load = Load { store: Store::Sqlite, ..BUSY };
const ROWS: &[(&str, Load)] = &[
    ("Postgres, 64 in flight, a window", POSTGRES),
    ("Postgres, 64 in flight, one client", Load { clients: 1, ..POSTGRES }),
    ("Postgres, 64 in flight, `reserve`", Load { options: Options::Reserve, ..POSTGRES }),
    ("Postgres, 1 in flight", Load { in_flight: 1, ..POSTGRES }),
    ("SQLite, 64 in flight, a window", SQLITE),
    ("SQLite, 64 in flight, one client", Load { clients: 1, ..SQLITE }),
    ("SQLite, 1 in flight", Load { in_flight: 1, ..SQLITE }),
];
const SUBJECTS: [Subject; 4] =
    [Subject::Attribute, Subject::Middleware, Subject::Spend, Subject::Upsert];

pub async fn print(is_picked: impl Fn(&str) -> bool) {
    let rows: Vec<_> = ROWS.iter().filter(|(name, _)| is_picked(name)).collect();
    if !rows.is_empty() {
        println!("\n| Decisions a second | Attribute | Middleware | `spend` | An upsert each |");
        println!("|---|--:|--:|--:|--:|");
    }
    for &(name, load) in rows {
        let server = (load.store == Store::Postgres).then(|| PostgresServer::with(&[], &[]));
        let folder = tempfile::tempdir().unwrap();
        let url = match &server {
            Some(server) => server.url("postgres"),
            None => folder.path().display().to_string(),
        };
        let mut cells = Vec::new();
        for subject in [Subject::Bare].into_iter().chain(SUBJECTS) {
            cells.extend(subject.setup(load, &url).await.map(|setup| Cell { subject, setup }));
        }
        let added = timing::added(&cells, load).await;
        let rate = |subject| match cells.iter().position(|cell| cell.subject == subject) {
            Some(cell) => format!("{:.1}k", 1e6 / added[cell]),
            None => "–".into(),
        };
        println!("| {name} | {} |", SUBJECTS.map(rate).join(" | "));
    }
}

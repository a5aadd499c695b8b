//! Random costs and limits, against a sum.

use actix_trypema_suite::{Fixture, on_every_backend};
use proptest::collection::vec;

use crate::exact::{DOORS, Doors, spend};

on_every_backend!(decisions_match_a_running_total);

async fn decisions_match_a_running_total(fixture: impl Fixture) {
    let app = Doors::on(&fixture).await.app().await;
    for (client, steps) in crate::samples(vec((1..60_u64, 0..12_u64), 1..30), 40).iter().enumerate()
    {
        for door in DOORS {
            let mut used = 0;
            for &(limit, cost) in steps {
                let fits = cost == 0 || used + cost <= limit;
                used += if fits { cost } else { 0 };

                let reply = spend(&app, door, client, limit, cost).await;
                assert_eq!(reply.status, if fits { 200 } else { 429 }, "{door} {steps:?}");
                assert_eq!(reply.limit(), (cost > 0).then_some(limit));
                if door.starts_with("/attribute") && fits && cost > 0 {
                    assert_eq!(reply.number("x-ratelimit-remaining"), Some(limit - used));
                }
            }
        }
    }
}

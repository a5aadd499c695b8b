//! The attribute and the middleware's builder accept the same combinations of options.

use std::time::Duration;

use actix_trypema::{
    Count, Limit, Local, Strategy, TrypemaLimiter, TrypemaLimiterBuilder, extract::PeerIp,
};

type Builder = TrypemaLimiterBuilder<Local>;
/// An option of the attribute, and the call that means the same.
type Setting = (&'static str, fn(Builder) -> Builder);

const LIMITS: [Setting; 14] = [
    ("", |it| it),
    ("per_week = 5, align = utc", |it| it.limit("5/week utc".parse().unwrap())),
    ("per_minute = 5, burst = 9", |it| it.limit(Limit::per_minute(5).burst(9))),
    ("per_minute = 5, burst = 0", |it| it.limit(Limit::per_minute(5).burst(0))),
    ("per_month = 5, burst = 9", |it| it.limit(Limit::per_month(5).burst(9))),
    ("per_minute = 5", |it| it.limit("5/minute".parse().unwrap())),
    ("per_month = 5", |it| it.limit("5/month".parse().unwrap())),
    ("per_year = 5", |it| it.limit("5/year".parse().unwrap())),
    ("per_month = 0", |it| it.limit(Limit::per_month(0))),
    ("per_month = 0, per_year = 9", |it| it.limit(Limit::per_month(0).and(Limit::per_year(9)))),
    ("per_day = 5, align = utc", |it| it.limit("5/day utc".parse().unwrap())),
    ("limit = 5, window = \"1month\"", |it| it.limit("5/1month".parse().unwrap())),
    ("concurrent = 0", |it| it.concurrent(0)),
    ("concurrent = 50_001", |it| it.concurrent(50_001)),
];

const OPTIONS: [Setting; 8] = [
    ("max_delay = \"2s\"", |it| it.max_delay(Duration::from_secs(2))),
    ("concurrent = 2", |it| it.concurrent(2)),
    ("cost = reserve(2)", |it| it.reserve_fn(|_| 2)),
    ("count = failures", |it| it.count(Count::Failures)),
    ("block_for = [\"1m\", \"1h\"]", |it| it.block_for([60, 3600].map(Duration::from_secs))),
    ("strategy = suppressed", |it| it.strategy(Strategy::Suppressed)),
    ("remaining_header = true", |it| it.remaining_header(true)),
    ("permissive = true", |it| it.permissive(true)),
];

#[test]
fn every_combination_is_accepted_by_both_or_by_neither() {
    let mut accepted = 0;
    for (limit, chosen) in
        LIMITS.iter().flat_map(|it| (0..1 << OPTIONS.len()).map(move |n| (it, n)))
    {
        let options = (0..).zip(&OPTIONS).filter(|(index, _)| chosen >> index & 1 == 1);
        let mut text = String::from("namespace = \"test\"");
        let mut builder = TrypemaLimiter::builder(Local::default())
            .namespace("test")
            .extractor(PeerIp::default());
        for (option, set) in options.map(|(_, option)| option).chain([limit]) {
            text.extend([if option.is_empty() { "" } else { ", " }, option]);
            builder = set(builder);
        }
        let is_accepted = crate::parse::options(text.parse().unwrap()).is_ok();
        assert_eq!(is_accepted, builder.build().is_ok(), "{text}");
        accepted += usize::from(is_accepted);
    }
    assert!(accepted > 200, "{accepted}");
}

//! A `Limit` as text.

use actix_trypema::{Limit, trypema::WindowSize};
use proptest::prelude::*;

fn per(limit: u64, seconds: u64) -> Limit {
    Limit::per(limit, WindowSize::seconds_or_panic(seconds))
}

#[test]
fn it_takes_what_people_type() {
    let minute = Limit::per_minute(100);
    for (texts, limit) in [
        (
            &[
                "100/1m",
                "100/minute",
                "100 / MIN",
                "100 per minute",
                "100r/m",
                "100 requests per 60 seconds",
            ][..],
            minute.clone(),
        ),
        (
            &["\u{feff}100/m\r\n", " 100/m ;", "\"100/m\"", "100\u{a0}/\tm,\n", "100PER1MINUTE"],
            minute,
        ),
        (&["5 per 15m", "5/15 Minutes", "5/900s"], per(5, 900)),
        (&["7/1h 30m", "7/90min", "7/1.5h"], per(7, 5400)),
        (
            &["10/s, 1_000/hour", "1 000/H\n10/sec"],
            Limit::per_second(10).and(Limit::per_hour(1000)),
        ),
        (&["10 per Second; 50/day"], Limit::per_day(50).and(Limit::per_second(10))),
        (&["1000/month", "1000 per 1 Month", "1000/mo", "1000/month utc"], Limit::per_month(1000)),
        (&["1000/day utc", "1000/24h UTC"], Limit::per_day(1000).utc()),
        (&["3/week", "3/7 days"], per(3, 604_800)),
    ] {
        for text in texts {
            assert_eq!(text.parse(), Ok(limit.clone()), "{text:?}");
        }
    }
}

#[test]
fn an_error_names_the_part_that_is_wrong() {
    for (text, part, reason) in [
        ("10/s, 100/1M", "100/1M", "minutes, months"),
        ("1M/day", "1M/day", "millions"),
        ("10/s, 1,000/hour", "1", "without a comma"),
        ("1.000/hour", "1.000/hour", "whole number"),
        ("1 0/hour", "1 0/hour", "whole number"),
        ("-1/hour", "-1/hour", "whole number"),
        ("99999999999999999999/s", "99999999999999999999/s", "too large"),
        ("5/s; 9/fortnight", "9/fortnight", "not known"),
        ("5/60", "5/60", "not known"),
        ("5/500ms", "5/500ms", "whole number of seconds"),
        ("5/3 months", "5/3 months", "differ in length"),
        ("5/9999d", "5/9999d", "3650 days"),
        ("5/8d utc", "5/8d utc", "evenly"),
        ("5/m, 6/60s", "6/60s", "already limited"),
        ("5/s 9/m", "5/s 9/m", "put a comma"),
        ("100/minute 5000/day", "100/minute 5000/day", "put a comma"),
        ("10 per second 50 per day", "10 per second 50 per day", "put a comma"),
        ("10/s 2 at once", "10/s 2 at once", "put a comma"),
        (" ;", " ;", "write a number"),
        ("1/1s,1/2s,1/3s,1/4s,1/5s,1/6s,1/7s,1/8s,1/9s", "1/9s", "at most 8"),
    ] {
        let message = text.parse::<Limit>().unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("{part:?} is")) && message.contains(reason),
            "{message}"
        );
    }
}

#[cfg(feature = "serde")]
#[test]
fn serde_reads_and_writes_the_text() {
    let limit: Limit = serde_json::from_str(r#""10 per second; 50/month""#).unwrap();
    assert_eq!(serde_json::to_string(&limit).unwrap(), r#""10/1s, 50/month""#);
    let error = serde_json::from_str::<Limit>(r#""10/x""#).unwrap_err();
    assert!(error.to_string().contains(r#""10/x" is not a limit"#));
}

fn any_limit() -> impl Strategy<Value = Limit> {
    let count = || prop_oneof![0..3_u64, 0..100_000_u64, any::<u64>()];
    let seconds =
        prop_oneof![1..100_u64, Just(3600), Just(86_400), Just(604_800), 1..400_000_000_u64];
    let part = prop_oneof![
        6 => (count(), seconds).prop_map(|(limit, seconds)| per(limit, seconds)),
        2 => count().prop_map(Limit::per_month),
        1 => count().prop_map(Limit::per_year),
        1 => count().prop_map(Limit::at_once),
        1 => Just(Limit::unlimited()),
        1 => Just("unlimited/day".parse().unwrap()),
        2 => ("[+-](0[0-9]|1[0-3]):(00|30|45)", 1..=31).prop_map(|(offset, day)| {
            format!("9/month from 2027-01-{day:02}T00:30:00{offset}").parse().unwrap()
        }),
    ];
    let steps = proptest::collection::vec((part, 0..12, count(), 0..5_000_000_000_u64), 1..4);
    steps.prop_map(|steps| {
        steps.into_iter().fold(Limit::unlimited(), |limit, (part, change, burst, start)| {
            let limit = limit.and(part);
            match change {
                0 => limit.burst(burst),
                1 => limit.utc(),
                2 => limit.starting(std::time::UNIX_EPOCH + std::time::Duration::from_secs(start)),
                #[cfg(feature = "time-zones")]
                3 => limit.in_zone("Australia/Lord_Howe").unwrap(),
                _ => limit,
            }
        })
    })
}

/// As a plan, which may be 0.
fn usable(limit: &Limit) -> bool {
    let registry =
        actix_trypema::Registry::builder().limit("any", Limit::per_day(1)).build().unwrap();
    let client = registry.client("any", "192.0.2.1").unwrap();
    futures_executor::block_on(client.with_limit(limit.clone()).usage()).is_ok()
}

#[test]
fn a_limit_of_zero_reads_back_but_can_be_configured_only_as_a_prepaid_balance() {
    let configure = |text: &str| {
        let limit: Limit = text.parse().unwrap();
        assert_eq!(limit.to_string().parse(), Ok(limit.clone()));
        actix_trypema::Registry::builder().limit("zero", limit).build()
    };
    for text in ["0/hour", "0/day utc", "0/month, 9/year"] {
        assert!(configure(text).unwrap_err().to_string().contains("at least 1"), "{text}");
    }
    for text in ["0/month", "9/month, 0/year"] {
        configure(text).unwrap();
    }
}

#[actix_web::test]
async fn a_billing_day_keeps_its_offset() {
    let limit: Limit = "2/month from 2027-03-01T00:00:00+09:00".parse().unwrap();
    assert_eq!(limit.to_string(), "2/month from 2027-03-01T00:00:00+09:00");
    let backend =
        actix_trypema::Local::with_clock(actix_trypema::TestClock::at("2027-03-28T15:00:00Z"));
    let registry = actix_trypema::Registry::builder().backend("default", backend);
    let client =
        registry.limit("tokyo", limit).build().unwrap().client("tokyo", "192.0.2.1").unwrap();
    client.spend(2).await.unwrap();
    // That is 1 April at +09:00.
    let wait = client.spend(1).await.unwrap_err().retry_after();
    assert_eq!(wait, Some(std::time::Duration::from_hours(72)));
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn every_limit_reads_back_or_else_can_be_neither_read_nor_used(limit in any_limit()) {
        let can_be_used = usable(&limit);
        prop_assert_eq!(limit.to_string().parse::<Limit>().ok(), can_be_used.then_some(limit));
    }

    #[test]
    fn any_text_gives_a_limit_that_reads_back_or_an_error(text in "([0-9]{1,21}|[ /,._é]|per|utc|[smhdyM]|month|year){0,9}") {
        if let Ok(limit) = text.parse::<Limit>() {
            prop_assert_eq!(limit.to_string().parse(), Ok(limit));
        }
    }
}

#[test]
fn a_window_means_the_same_in_the_attribute_and_in_text() {
    macro_rules! check {
        ($($name:ident: $namespace:literal, $window:literal;)*) => {$(
            #[actix_trypema::rate_limit(namespace = $namespace, limit = 1000, window = $window)]
            #[expect(dead_code, reason = "it only needs to be linked")]
            async fn $name() -> &'static str {
                ""
            }
            let policies = actix_trypema::Registry::default().policies();
            let policy = policies.iter().find(|policy| policy.namespace == $namespace).unwrap();
            let limit: Limit = concat!("1000/", $window).parse().unwrap();
            assert_eq!(policy.limits[0].to_string(), limit.to_string());
        )*};
    }
    check! {
        month: "text-month", "1month";
        months: "text-months", "1 months";
        year: "text-year", "1year";
        twelve: "text-twelve", "12 months";
        days: "text-days", "30d";
        week: "text-week", "1week";
        mixed: "text-mixed", "1h 30m";
    }
}

#[test]
fn buckets_periods_slots_and_no_limit_are_read_and_written() {
    let start = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_801_386_000);
    let mut cases = vec![
        (Limit::per_minute(300).burst(50), ["300/1m burst 50", "300 per Minute  BURST=50"]),
        (Limit::per_year(9), ["9/year", "9 per 1 Year"]),
        (Limit::per_week(9), ["9/7days", "9/week"]),
        (Limit::per_week(9).utc(), ["9/7days utc", "9 per week UTC"]),
        (
            Limit::per_month(9).starting(start),
            ["9/month from 2027-01-31T09:00:00Z", "9/month utc from 2027-01-31 10:00:00+01:00"],
        ),
        (
            Limit::at_once(2).and(Limit::per_second(5)),
            ["5/1s, 2 at once", "2 requests at once; 5/s"],
        ),
        (Limit::unlimited(), ["unlimited", "\"Off\"\n"]),
    ];
    cases.push(("unlimited/month".parse().unwrap(), ["unlimited/month", "Unlimited per month"]));
    #[cfg(feature = "time-zones")]
    cases.push((
        Limit::per_day(9).in_zone("Australia/Perth").unwrap(),
        ["9/1day Australia/Perth", "9 per day australia/perth"],
    ));
    for (limit, texts) in cases {
        assert_eq!(limit.to_string(), texts[0]);
        assert_eq!(texts.map(|text| text.parse::<Limit>().unwrap()), [limit.clone(), limit]);
    }
    for (part, cause) in [
        ("5/minute burst 0", "burst of 0"),
        ("5/minute burst", "a burst is a whole number"),
        ("5/month burst 2", "calendar"),
        ("5/2 years", "differ in length"),
        ("unlimited/minute burst 2", "needs a rate"),
        ("700000000/s burst 2", "nanoseconds"),
        ("5/day Europe/Berlln", "time zone"),
        ("5/month from 2027-02-30T09:00:00Z", "not a time that exists"),
        ("5/month from 2027-02-03T09:00:00", "offset"),
        ("5/month from 1969-01-01", "1970"),
        ("60000 at once", "50,000"),
        ("off", "beside a limit"),
    ] {
        let message = format!("9/3h, {part}").parse::<Limit>().unwrap_err().to_string();
        assert!(message.starts_with(&format!("{part:?}")) && message.contains(cause), "{message}");
    }
}

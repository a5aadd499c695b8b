//! `verify` and `policies` see every attribute in the binary, so they have one of their own.
#![expect(dead_code, reason = "the handlers only need to be linked")]

use actix_trypema::{
    BackendErrorPolicy, ConfigError, Local, Registry, extract::Header, rate_limit,
};

#[rate_limit(namespace = "login", per_minute = 5, on_error = fail_open)]
async fn login() -> String {
    String::new()
}

#[rate_limit(namespace = "login", per_minute = 6, key = global)]
async fn reset() -> String {
    String::new()
}

#[rate_limit(namespace = "api", per_second = 2, limit = 9, window = "90m", key = header("A"))]
#[rate_limit(namespace = "quota", per_day = arg(name.len()), key = arg(name), backend = "shared")]
async fn list(name: String) -> String {
    name
}

#[rate_limit(namespace = "api", limit = 9, window = "1h 30m", per_second = 1 + 1, cost = 2, key = extractor(Header::new("a")?))]
async fn agrees() -> String {
    String::new()
}

#[rate_limit(namespace = "bad", per_hour = 1, key = extractor(Header::new("a b")?), backend = "x")]
async fn broken() -> String {
    String::new()
}

/// The line of the attribute that holds `text`.
fn line(text: &str) -> u32 {
    (1..).zip(include_str!("verify.rs").lines()).find(|(_, line)| line.contains(text)).unwrap().0
}

#[test]
fn every_fault_is_reported_with_its_place() {
    let error = Registry::default().verify().unwrap_err();
    let ConfigError::Faults(faults) = &error else { panic!("{error}") };
    let found: Vec<_> =
        faults.iter().map(|fault| (fault.location.handler, fault.location.line)).collect();
    let broken = ("verify::broken", line("\"bad\""));
    assert_eq!(
        found,
        [
            ("verify::reset", line("per_minute = 6")),
            ("verify::list", line("\"quota\"")),
            broken,
            broken
        ]
    );
    assert!(matches!(&faults[1].error, ConfigError::UnknownBackend(name) if name == "shared"));
    assert!(matches!(faults[3].error, ConfigError::InvalidHeaderName(_)));

    let conflict = format!(
        "verify::reset (tests/verify.rs:{}), namespace \"login\": it differs in its limits and key \
         from verify::login (tests/verify.rs:{})",
        line("per_minute = 6"),
        line("per_minute = 5"),
    );
    assert!(format!("{error:?}").contains(&conflict), "{error}");
}

#[test]
fn registering_a_backend_mends_its_fault() {
    let registry = Registry::builder().backend("shared", Local::default()).build().unwrap();
    let message = registry.verify().unwrap_err().to_string();
    assert!(!message.contains("verify::list") && message.contains("verify::reset"), "{message}");
}

#[test]
fn policies_are_data_and_a_table() {
    let registry = Registry::builder().on_backend_error(BackendErrorPolicy::FailClosed);
    let policies = registry.build().unwrap().policies();
    assert_eq!(
        (policies[0].limits[0].limit, policies[0].limits[0].window.as_secs()),
        (Some(5), 60)
    );
    assert_eq!(
        policies.to_string(),
        r#"HANDLER         NAMESPACE  LIMITS          KEY                             BACKEND  ON ERROR
verify::login   login      5/1m            ip                              default  fail_open
verify::reset   login      6/1m            global                          default  fail_closed
verify::list    api        2/1s, 9/1h 30m  header("A")                     default  fail_closed
verify::list    quota      arg/1day        arg(name)                       shared   fail_closed
verify::agrees  api        2/1s, 9/1h 30m  extractor(Header::new("a")?)    default  fail_closed
verify::broken  bad        1/1h            extractor(Header::new("a b")?)  x        fail_closed
"#
    );
}

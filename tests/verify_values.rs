//! The faults that `verify` finds in values which are known only at run time.
#![expect(dead_code, reason = "the handlers only need to be linked")]

use actix_trypema::{ConfigError, Registry, rate_limit};

fn configured(value: u64) -> u64 {
    value
}

#[rate_limit(namespace = "zero", per_minute = configured(0))]
async fn zero() -> String {
    String::new()
}

#[rate_limit(namespace = "dear", per_minute = 5, cost = configured(6))]
async fn dear() -> String {
    String::new()
}

#[test]
fn a_limit_that_would_refuse_every_request_is_a_fault() {
    let Err(ConfigError::Faults(faults)) = Registry::default().verify() else {
        panic!("no faults")
    };
    let errors: Vec<_> = faults.iter().map(|fault| &fault.error).collect();
    assert!(
        matches!(errors[..], [ConfigError::ZeroLimit, ConfigError::CostAboveLimit]),
        "{errors:?}"
    );
}

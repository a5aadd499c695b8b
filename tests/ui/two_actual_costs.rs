use actix_trypema::{ActualCost, rate_limit};

#[rate_limit(namespace = "tokens", per_minute = 1000, cost = reserve(100))]
#[rate_limit(namespace = "cents", per_month = 5000, cost = reserve(10))]
async fn complete(tokens: ActualCost, cents: Option<actix_trypema::ActualCost>) -> &'static str {
    tokens.set(1);
    drop(cents);
    ""
}

fn main() {}

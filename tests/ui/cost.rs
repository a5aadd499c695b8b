use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, cost = 6)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, cost = -1)]
async fn handler_2() -> String {
    String::new()
}

fn main() {}

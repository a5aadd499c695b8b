use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 0)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = -5)]
async fn handler_2() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_second = 0.5)]
async fn handler_3() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_hour = 2.0)]
async fn handler_4() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_day = "5")]
async fn handler_5() -> String {
    String::new()
}

fn main() {}

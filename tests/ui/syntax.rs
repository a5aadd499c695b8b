use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, permissive)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a" per_minute = 5)]
async fn handler_2() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, "loose")]
async fn handler_3() -> String {
    String::new()
}

fn main() {}

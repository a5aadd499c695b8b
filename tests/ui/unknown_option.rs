use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minut = 5)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespce = "a", per_minute = 5)]
async fn handler_2() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, zzz = 1)]
async fn handler_3() -> String {
    String::new()
}

fn main() {}

use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, cost = reserve)]
async fn no_estimate() -> String {
    String::new()
}

#[rate_limit(namespace = "b", per_minute = 5, cost = reserve(6))]
async fn above_the_limit() -> String {
    String::new()
}

#[rate_limit(namespace = "c", per_minute = reserve(5), cost = arg(reserve(text.len())))]
async fn misplaced(text: String) -> String {
    text
}

#[rate_limit(namespace = "d", per_minute = 5, cost = reserve(1), strategy = suppressed)]
async fn shed() -> String {
    String::new()
}

fn main() {}

use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", limit = 5, window = "7d", align = utc)]
async fn nothing_to_align() -> String {
    String::new()
}

#[rate_limit(namespace = "b", per_day = 5, align = local)]
async fn another_zone() -> String {
    String::new()
}

#[rate_limit(namespace = "c", per_month = 5, strategy = suppressed)]
async fn shed() -> String {
    String::new()
}

#[rate_limit(namespace = "d", per_month = 5, limit = 9, window = "30d")]
async fn two_months() -> String {
    String::new()
}

fn main() {}

use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, burst = 0)]
async fn empty_bucket() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_month = 5, burst = 9)]
async fn calendar_bucket() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 500, burst = 5, cost = 6)]
async fn cost_above_the_burst() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, burst = arg(9))]
async fn burst_from_an_argument() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, burst = 9, max_delay = "1s", strategy = suppressed)]
async fn shedding() -> String {
    String::new()
}

#[rate_limit(namespace = "a", limit = arg(5_u64))]
async fn number_as_a_plan() -> String {
    String::new()
}

#[rate_limit(namespace = "a", limit = arg(actix_trypema::Limit::unlimited()), per_minute = 5)]
async fn window_beside_a_plan() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, max_delay = "1s", block_for = "1m")]
async fn waiting_into_a_block() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, max_delay = "1s")]
#[rate_limit(namespace = "b", per_minute = 5, max_delay = "1s")]
async fn two_queues() -> String {
    String::new()
}

fn main() {}

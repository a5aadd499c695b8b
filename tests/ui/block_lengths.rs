use actix_trypema::rate_limit;

#[rate_limit(namespace = "empty", per_minute = 5, block_for = [])]
async fn empty() -> &'static str {
    ""
}

#[rate_limit(namespace = "typo", per_minute = 5, block_for = ["1m", "15M"])]
async fn typo() -> &'static str {
    ""
}

fn main() {}

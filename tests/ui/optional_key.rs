use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, key = arg(user))]
async fn optional(user: Option<String>) -> String {
    user.unwrap_or_default()
}

#[rate_limit(namespace = "b", per_minute = 5, key = arg_or_ip(user))]
async fn required(user: String) -> String {
    user
}

fn main() {}

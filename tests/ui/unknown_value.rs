use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5, headers = itef)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, on_error = "fail_closed")]
async fn handler_2() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, key = api_key)]
async fn handler_3() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, count = when)]
async fn handler_4() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, permissive = yes)]
async fn handler_5() -> String {
    String::new()
}

#[rate_limit(namespace = "a", per_minute = 5, exclude = "is_probe")]
async fn handler_6() -> String {
    String::new()
}

fn main() {}

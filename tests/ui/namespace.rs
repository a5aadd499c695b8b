use actix_trypema::rate_limit;

#[rate_limit(per_minute = 5)]
async fn handler_1() -> String {
    String::new()
}

#[rate_limit(namespace = "User_Login v2", per_minute = 5)]
async fn handler_2() -> String {
    String::new()
}

#[rate_limit(namespace = "", per_minute = 5)]
async fn handler_3() -> String {
    String::new()
}

#[rate_limit(namespace = login, per_minute = 5)]
async fn handler_4() -> String {
    String::new()
}

fn main() {}

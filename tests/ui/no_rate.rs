use actix_trypema::rate_limit;

#[rate_limit(namespace = "a")]
async fn handler_1() -> String {
    String::new()
}

fn main() {}

use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_day = 5, align = "Europe/Berlln")]
async fn misspelt() -> String {
    String::new()
}

fn main() {}

use actix_trypema::rate_limit;

struct Api;

impl Api {
    const LIMIT: u64 = 5;

    #[rate_limit(namespace = "a", per_minute = Self::LIMIT)]
    async fn handler() -> String {
        String::new()
    }
}

fn main() {}

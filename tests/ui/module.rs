use actix_trypema::rate_limit;

#[rate_limit(namespace = "a", per_minute = 5)]
mod no_routes {
    pub async fn helper() {}
}

#[rate_limit(namespace = "b", per_minte = 5)]
mod reported_once {
    #[actix_web::get("/a")]
    async fn first() -> String {
        String::new()
    }

    #[actix_web::get("/b")]
    #[rate_limit(skip)]
    #[actix_trypema::rate_limit(namespace = "c", per_minute = 9)]
    async fn skipped_and_limited() -> String {
        String::new()
    }
}

#[rate_limit(skip)]
async fn outside_a_module() -> String {
    String::new()
}

fn main() {}

use actix_trypema::rate_limit;
use actix_web::web::Path;

#[rate_limit(namespace = "a", per_minute = quota.into_inner(), cost = *quota)]
async fn handler(quota: Path<u64>) -> String {
    quota.to_string()
}

fn main() {}

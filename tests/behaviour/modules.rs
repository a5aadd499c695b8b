//! The attribute on a module.

use actix_trypema::rate_limit;
use actix_trypema_suite::{Fixture, TestApp, on_every_backend};

on_every_backend!(a_module_gives_its_routes_a_default);

#[rate_limit(namespace = "module", per_minute = LIMIT)]
mod api {
    use actix_trypema::rate_limit;
    use actix_web::get;

    const LIMIT: u64 = 3;

    fn body() -> &'static str {
        ""
    }

    #[get("/plain")]
    pub async fn plain() -> &'static str {
        body()
    }

    #[get("/looser")]
    #[rate_limit(namespace = "module-looser", per_minute = 7)]
    pub async fn looser() -> &'static str {
        body()
    }

    #[rate_limit(skip)]
    #[get("/health")]
    pub async fn health() -> &'static str {
        body()
    }

    pub mod nested {
        use actix_trypema::rate_limit;

        use super::LIMIT;

        #[actix_web::route("/nested", method = "GET")]
        pub async fn inherits() -> &'static str {
            ""
        }

        #[actix_web::get("/exempt")]
        #[rate_limit(skip)]
        pub async fn exempt() -> &'static str {
            ""
        }
    }
}

async fn a_module_gives_its_routes_a_default(fixture: impl Fixture) {
    let registry = fixture.registry().await;
    let routes = (api::plain, api::looser, api::health, api::nested::inherits, api::nested::exempt);
    let app = TestApp::with(&registry, routes).await;
    assert_eq!(app.get("/nested").await.limit(), Some(3));
    for (path, admitted) in [("/plain", 2), ("/looser", 7), ("/health", 9), ("/exempt", 9)] {
        assert_eq!(app.admitted(path, 9).await, admitted, "{path}");
    }
    assert_eq!(registry.policies().iter().filter(|it| it.namespace == "module").count(), 2);
}

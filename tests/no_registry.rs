//! Requests that find no registry. That depends on every registry of the process, so this is one test.

use actix_trypema::{Local, Registry, rate_limit};
use actix_trypema_suite::{Logs, TestApp};
use actix_web::{App, get};

#[rate_limit(namespace = "unregistered", per_minute = 4)]
#[get("/")]
async fn handler() -> &'static str {
    ""
}

#[rate_limit(namespace = "elsewhere", per_minute = 4, backend = "other")]
#[get("/elsewhere")]
async fn elsewhere() -> &'static str {
    ""
}

#[actix_web::test]
async fn they_are_counted_in_process_unless_a_registry_on_redis_was_forgotten() {
    let logs = Logs::capture();
    let bare = TestApp::new(App::new().service((handler, elsewhere))).await;
    assert_eq!(bare.get("/").await.status, 200);
    let named = Registry::builder().backend("other", Local::default()).build().unwrap();
    assert_eq!(TestApp::with(&named, handler).await.get("/").await.status, 200);
    assert_eq!(TestApp::new(App::new().service(handler)).await.get("/").await.status, 200);

    #[cfg(feature = "redis")]
    {
        let fixture = actix_trypema_suite::OnRedis::default();
        let _forgotten = actix_trypema_suite::Fixture::registry(&fixture).await;
        assert_eq!(bare.statuses("/", 2).await, [500; 2]);
        let line = logs.lines().remove(0);
        assert!(line.contains("no_registry::handler") && line.contains(".app_data("), "{line}");
    }
    assert_eq!(logs.lines().len(), usize::from(cfg!(feature = "redis")));
    assert_eq!(TestApp::with(&Registry::default(), handler).await.admitted("/", 3).await, 1);
}

//! Whatever the page says after an action, the next request bears it out.

use std::time::Duration;

use actix_trypema::{ClientError, FleetError, Limit, Registry, rate_limit, trypema::WindowSize};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, from, on_every_backend, within};
use actix_web::{App, HttpRequest, HttpResponse, get, web};

use crate::operator::Operator;

on_every_backend!(every_action_on_every_kind_of_namespace_does_what_the_page_says);

const CLIENT: &str = "198.51.100.7";
const ALLOWED: &str = "192.0.2.1";

#[rate_limit(namespace = "constant", per_hour = 3, per_year = 900, backend_timeout = "9s")]
#[get("/constant")]
async fn constant() -> &'static str {
    ""
}

#[rate_limit(namespace = "number", per_year = arg(3_u32), backend_timeout = "9s")]
#[get("/number")]
async fn number() -> &'static str {
    ""
}

#[rate_limit(namespace = "planned", limit = arg(Limit::per_year(3)), backend_timeout = "9s")]
#[get("/planned")]
async fn planned() -> &'static str {
    ""
}

#[rate_limit(namespace = "shadow", per_hour = 3, permissive = true, backend_timeout = "9s")]
#[get("/shadow")]
async fn shadow() -> &'static str {
    ""
}

async fn start(fixture: &impl Fixture) -> (Registry, TestApp) {
    start_on(fixture.backend(60).await).await
}

async fn start_on(backend: impl actix_trypema::Backend) -> (Registry, TestApp) {
    let mut registry = Registry::builder().backend("default", backend).allow([ALLOWED]);
    for (namespace, limit) in [
        ("configured", "3/hour, 20/day utc"),
        ("bucket", "6/day burst 3"),
        ("routes", "3/hour"),
        ("lookup", "50/minute"),
    ] {
        registry = registry.limit(namespace, limit.parse().unwrap());
    }
    let registry = registry.build().unwrap();
    let builder = |namespace| {
        registry.middleware_builder(namespace).unwrap().backend_timeout(Duration::from_secs(9))
    };
    let lookup =
        async |request: HttpRequest| Ok((request.peer_addr().unwrap().ip(), Limit::per_year(3)));
    let mut app =
        App::new().app_data(registry.clone()).service(registry.admin("/limits", |_| true));
    for (path, limiter) in [
        ("/configured", builder("configured").build()),
        ("/bucket", builder("bucket").build()),
        ("/routes", builder("routes").per_route(true).build()),
        ("/lookup", builder("lookup").lookup(lookup).build()),
    ] {
        app = app.service(web::resource(path).wrap(limiter.unwrap()).to(HttpResponse::Ok));
    }
    let app = TestApp::new(app.service((constant, number, planned, shadow))).await;
    (registry, app)
}

/// How many of ten requests are admitted.
async fn admitted(app: &TestApp, namespace: &str) -> usize {
    let mut admitted = 0;
    for _ in 0..10 {
        admitted +=
            usize::from(app.send(from(CLIENT, &format!("/{namespace}"))).await.status == 200);
    }
    admitted
}

/// Submits the form, and goes ahead if the page asks.
async fn act(operator: &mut Operator<'_>, action: &str, typed: &[(&str, &str)]) -> String {
    operator.submit(action, typed).await;
    if operator.page.status == 409 {
        operator.submit(action, &[]).await;
    }
    operator.notice().unwrap_or_else(|| panic!("{action}: {}", operator.text())).into()
}

async fn every_action_on_every_kind_of_namespace_does_what_the_page_says(fixture: impl Fixture) {
    let (_, app) = start(&fixture).await;
    // Whether credit pays for its limit of 3, and whether a limit can be published.
    for (namespace, takes_credit, can_publish) in [
        ("constant", false, true),
        ("configured", false, true),
        ("bucket", false, true),
        ("routes", false, true),
        ("number", true, true),
        ("planned", true, false),
        ("lookup", true, false),
    ] {
        let key =
            if namespace == "routes" { format!("GET /routes|{CLIENT}") } else { CLIENT.into() };
        let mut operator = Operator::look_up(&app, namespace, &key).await;
        assert!(operator.text().contains("Nothing is stored for this key"), "{namespace}");
        assert!(!operator.actions().contains(&"reset") && !operator.actions().contains(&"unblock"));
        assert_eq!(admitted(&app, namespace).await, 3, "{namespace}");
        operator.reload().await;
        let text = operator.text();
        assert!(
            text.contains(if takes_credit {
                "3 used"
            } else {
                "it has reached the limit, for another"
            }),
            "{text}"
        );

        assert!(
            act(&mut operator, "override", &[("limit", "5")]).await.contains("own limit is 5 in")
        );
        assert_eq!(admitted(&app, namespace).await, 2, "{namespace}");
        operator.reload().await;
        assert!(operator.text().contains("it has reached its own limit"), "{}", operator.text());
        assert!(act(&mut operator, "clear", &[]).await.contains("no limit of its own"));
        assert!(act(&mut operator, "reset", &[]).await.contains("has used 0"));
        assert_eq!(app.send(from(CLIENT, &format!("/{namespace}"))).await.status, 200);

        assert!(
            act(&mut operator, "block", &[("length", "2h")])
                .await
                .contains("is blocked for another")
        );
        assert!(!act(&mut operator, "block", &[("length", "1m")]).await.contains("for another 1m"));
        assert_eq!(admitted(&app, namespace).await, 0, "{namespace}");
        assert_eq!(act(&mut operator, "unblock", &[]).await, "The client is not blocked.");
        assert_eq!(admitted(&app, namespace).await, 2, "{namespace}");

        if takes_credit {
            let fields = operator.fields("grant");
            for _ in 0..2 {
                assert!(
                    act(&mut operator, "grant", &[("amount", "4"), ("id", &fields["id"])])
                        .await
                        .contains("credit of 4.")
                );
            }
            assert_eq!(admitted(&app, namespace).await, 4, "{namespace}");
        }

        let mut limits = Operator::open(&app, &format!("namespace={namespace}")).await;
        assert_eq!(limits.actions().contains(&"publish"), can_publish, "{namespace}");
        act(&mut operator, "reset", &[]).await;
        if can_publish {
            let notice = act(&mut limits, "publish", &[("limit", "1/week")]).await;
            assert!(notice.contains("the published limit 1/7days"), "{notice}");
            assert_eq!(admitted(&app, namespace).await, 1, "{namespace}");
            let mut limits = Operator::open(&app, &format!("namespace={namespace}")).await;
            assert!(act(&mut limits, "withdraw", &[]).await.contains("its own limit"));
            assert!(admitted(&app, namespace).await >= 2, "{namespace}");
        }
    }

    assert_eq!(admitted(&app, "shadow").await, 10);
    let mut operator = Operator::look_up(&app, "shadow", CLIENT).await;
    assert!(
        operator.text().contains("Would be refused")
            && operator.text().contains("is in shadow mode")
    );
    assert_eq!(operator.actions(), ["reset", "override"]);
    act(&mut operator, "override", &[("limit", "1,000")]).await;
    assert!(operator.text().contains("3 of 1,000") && operator.text().contains("Has room"));
}

#[actix_web::test]
async fn what_could_have_no_effect_is_refused_on_the_page_and_in_code() {
    let (registry, app) = start(&OnLocal).await;
    app.send(from(CLIENT, "/planned")).await;
    let mut operator = Operator::look_up(&app, "constant", ALLOWED).await;
    assert!(operator.actions().is_empty() && operator.text().contains("in the allow list"));
    let on = |action, namespace, client| {
        vec![
            ("action", action),
            ("namespace", namespace),
            ("client", client),
            ("length", "1h"),
            ("limit", "9"),
        ]
    };
    let window = |length| [on("override", "planned", CLIENT), vec![("window", length)]].concat();
    for (fields, cause) in [
        (on("block", "constant", ALLOWED), "in the allow list"),
        (on("block", "shadow", CLIENT), "in shadow mode"),
        (on("reset", "routes", CLIENT), "put the route before the client"),
        (
            vec![("action", "look-up"), ("namespace", "routes"), ("key", CLIENT)],
            "put the route before the client",
        ),
        (window("1month"), "has no window of"),
        (window("31d"), "has no window of"),
        (window("1h"), "has no window of"),
        (vec![("action", "ban"), ("range", ALLOWED), ("length", "1h")], "in the allow list"),
        (
            vec![("action", "publish"), ("namespace", "lookup"), ("limit", "9/s")],
            "comes with each request",
        ),
    ] {
        operator.post(&fields).await;
        assert!(
            operator.page.status == 422 && operator.text().contains(cause),
            "{fields:?}: {}",
            operator.text()
        );
    }

    let hour = Duration::from_hours(1);
    let client = |namespace| registry.client(namespace, CLIENT);
    assert!(matches!(client("shadow").unwrap().block(hour).await, Err(ClientError::Exempt(_))));
    assert!(matches!(client("routes"), Err(ClientError::MissingRoute)));
    assert!(matches!(registry.ban(ALLOWED, hour).await, Err(FleetError::Allowed)));
    assert!(registry.publish_limit("lookup", Limit::per_day(1)).await.is_err());
    let (on_plan, window) = (client("planned").unwrap(), WindowSize::hours_or_panic(1));
    assert!(matches!(on_plan.set_limit(window, 9).await, Err(ClientError::UnknownWindow(_))));
    on_plan.with_limit(Limit::per_hour(1)).set_limit(window, 9).await.unwrap();
    let windows = on_plan.usage().await.unwrap().windows;
    assert_eq!(
        windows.iter().map(|it| (it.used, it.limit)).collect::<Vec<_>>(),
        [(0, Some(9)), (1, None)]
    );
}

#[actix_web::test]
async fn a_wider_ban_is_found_and_named_and_a_notice_is_shown_once() {
    let (_, app) = start(&OnLocal).await;
    app.send(from(CLIENT, "/constant")).await;
    let mut operator = Operator::open(&app, "").await;
    for (typed, range) in [("198.51.100.9/24", "198.51.100.0/24"), (CLIENT, CLIENT)] {
        assert!(
            act(&mut operator, "ban", &[("range", typed)])
                .await
                .starts_with(&format!("{range} is banned for"))
        );
    }
    operator.reload().await;
    assert_eq!(operator.notice(), None);
    for wanted in ["198.51.100.200", "::ffff:c633:64c8", "198.0.0.0/8", "198.51."] {
        assert!(
            Operator::open(&app, &format!("find={wanted}"))
                .await
                .page
                .body
                .contains("Unban 198.51.100.0/24"),
            "{wanted}"
        );
    }

    assert!(
        act(&mut operator, "unban", &[("range", CLIENT)])
            .await
            .ends_with("by the ban on 198.51.100.0/24.")
    );
    let mut client = Operator::look_up(&app, "constant", CLIENT).await;
    assert!(act(&mut client, "reset", &[]).await.contains("Its requests are refused"));
    assert!(client.text().contains("The range 198.51.100.0/24 is banned for another"));
    assert_eq!(app.send(from(CLIENT, "/constant")).await.status, 403);

    let unban = operator.fields("unban");
    for _ in 0..2 {
        operator.post(&unban).await;
        assert_eq!(operator.notice(), Some("198.51.100.0/24 is no longer banned."));
    }
    assert_eq!(admitted(&app, "constant").await, 3);
}

#[actix_web::test]
async fn the_page_asks_before_a_cap_goes_a_count_restarts_or_a_refill_changes() {
    let (registry, app) = start(&OnLocal).await;
    for (limit, question) in [
        ("100/hour", "The limit of 20/1day utc would go."),
        (
            "3/hour, 25/day",
            "What is counted under 20/1day utc would start from zero under 25/1day.",
        ),
    ] {
        let mut operator = Operator::open(&app, "namespace=configured").await;
        assert_eq!(operator.fields("publish")["limit"], "3/1h, 20/1day utc");
        operator.submit("publish", &[("limit", limit)]).await;
        assert!(operator.text().contains(question), "{}", operator.text());
        assert!(registry.published_limits().is_empty());
    }
    let mut operator = Operator::open(&app, "namespace=configured").await;
    operator.submit("publish", &[("limit", "1,000/hour,2,000/day utc")]).await;
    assert!(operator.notice().unwrap().ends_with("1000/1h, 2000/1day utc."));

    let mut operator = Operator::look_up(&app, "bucket", CLIENT).await;
    operator.submit("override", &[("limit", "4")]).await;
    assert!(
        operator.text().contains("would hold 4 in place of 3, and refill 4 in 1d in place of 6.")
    );
    assert_eq!(admitted(&app, "bucket").await, 3);
}

mod fleet {
    use actix_trypema_suite::{on_databases, on_redis, tests_on};

    use super::each_namespace_has_a_chart_of_all_instances_refusals;

    on_redis!(each_namespace_has_a_chart_of_all_instances_refusals);
    on_databases!(each_namespace_has_a_chart_of_all_instances_refusals);
    tests_on!(custom, OnCustom: each_namespace_has_a_chart_of_all_instances_refusals);
}

async fn each_namespace_has_a_chart_of_all_instances_refusals(fixture: impl Fixture) {
    assert_shows_both([start(&fixture).await.1, start(&fixture).await.1]).await;
}

async fn assert_shows_both(apps: [TestApp; 2]) {
    for app in &apps {
        admitted(app, "constant").await;
        admitted(app, "shadow").await;
    }
    within(10, "the page has both instances' refusals", async || {
        let text = Operator::open(&apps[0], "").await.text();
        text.contains("17 refused") && text.contains("17 would be refused")
    })
    .await;
    let page = Operator::open(&apps[0], "namespace=shadow").await;
    assert!(page.text().contains(&format!(
        "Would have been refused Client Namespace Refusals in ten minutes {CLIENT} shadow 17"
    )));
    assert_eq!(page.page.body.matches("<rect").count(), 10);
}

#[cfg(feature = "redis")]
#[actix_web::test]
async fn it_works_on_a_cluster() {
    let cluster = actix_trypema_suite::Cluster::start().await;
    let connect =
        async || start_on(actix_trypema::Redis::connect(cluster.url()).await.unwrap()).await.1;
    assert_shows_both([connect().await, connect().await]).await;
    let (one, other) = (connect().await, connect().await);
    let mut operator = Operator::look_up(&one, "constant", CLIENT).await;
    act(&mut operator, "reset", &[]).await;
    assert_eq!(admitted(&other, "constant").await, 3);
    act(&mut Operator::open(&one, "").await, "ban", &[("range", CLIENT)]).await;
    within(10, "the ban holds", async || other.send(from(CLIENT, "/constant")).await.status == 403)
        .await;
}

#[actix_web::test]
async fn the_chart_has_each_minutes_refusals_even_in_a_flood_of_keys() {
    let clock = actix_trypema::TestClock::at("2027-01-02T12:00:00Z");
    let (registry, app) = start_on(actix_trypema::Local::with_clock(clock.clone())).await;
    admitted(&app, "constant").await;
    clock.advance(Duration::from_mins(2));
    for key in (0..20_000).map(actix_trypema_suite::address) {
        registry.client("constant", &key).unwrap().spend(4).await.unwrap_err();
    }
    let page = Operator::open(&app, "namespace=constant").await.page.body;
    assert!(page.contains("the latest last: 0, 0, 0, 0, 0, 0, 0, 7, 0, 20000"));
}

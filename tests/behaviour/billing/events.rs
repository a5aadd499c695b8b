//! `on_charge`.

use std::time::Duration;

use actix_trypema::{ActualCost, Charge, Limit, Registry, rate_limit};
use actix_trypema_suite::{
    Fixture, TestApp, get, on_databases, on_every_backend, on_redis, tests_on,
};
use actix_web::{App, HttpResponse, get, web};
use futures_util::future::join_all;

use super::{Charges, at_months_end, customer, instance};

on_every_backend!(
    an_estimate_that_is_only_held_crosses_nothing,
    shadow_mode_reports_what_it_serves_and_a_budget_met_twice_is_reported_once,
);

mod fleet {
    use super::*;

    on_redis!(one_charge_in_the_fleet_crosses_each_share, what_a_failure_policy_serves_is_reported);
    on_databases!(
        one_charge_in_the_fleet_crosses_each_share,
        what_a_failure_policy_serves_is_reported
    );
    tests_on!(custom, OnCustom: one_charge_in_the_fleet_crosses_each_share, what_a_failure_policy_serves_is_reported);
}

fn crossings(charges: &[Charge], share: f64) -> usize {
    charges.iter().filter(|charge| charge.crossed(share)).count()
}

async fn one_charge_in_the_fleet_crosses_each_share(fixture: impl Fixture) {
    let (charges, mut clients) = (Charges::default(), Vec::new());
    for _ in 0..3 {
        clients.push(customer(&charges.hear(instance(&fixture).await), "3000/year"));
    }
    let work = (0..30).map(async |worker| {
        let client = &clients[worker % 3];
        for _ in 0..30 {
            match worker / 10 {
                0 => drop(client.spend(3).await.unwrap()),
                1 => client.charge(3).await.unwrap(),
                _ => client.reserve(20).await.unwrap().set(3),
            }
        }
    });
    join_all(work).await;
    let charges = charges.take(900).await;
    for percent in 1..=100 {
        assert_eq!(
            crossings(&charges, f64::from(percent) / 100.0),
            usize::from(percent <= 90),
            "{percent}"
        );
    }
}

async fn an_estimate_that_is_only_held_crosses_nothing(fixture: impl Fixture) {
    let charges = Charges::default();
    let client = customer(&charges.hear(instance(&fixture).await), "100/year");
    client.spend(70).await.unwrap();
    let job = client.reserve(20).await.unwrap();
    client.spend(9).await.unwrap();
    assert_eq!(crossings(&charges.take(2).await, 0.8), 0);
    job.set(1);
    drop(job);
    let charge = charges.take(1).await.remove(0);
    assert_eq!((charge.namespace(), charge.key(), charge.cost()), ("customers", "acme", 1));
    assert!(charge.crossed(0.8) && !charge.crossed(0.79) && !charge.crossed(0.81));
    assert!(!format!("{charge:?}").contains("acme"));
}

#[actix_web::test]
async fn each_period_is_crossed_anew_and_not_by_what_the_last_one_counted() {
    let ((registry, clock), charges) = (at_months_end(), Charges::default());
    let client = customer(&charges.hear(registry), "100/month");
    client.spend(80).await.unwrap();
    let job = client.reserve(20).await.unwrap();
    clock.advance(Duration::from_secs(60));
    client.spend(80).await.unwrap();
    job.set(25);
    drop(job);
    let charges = charges.take(3).await;
    assert_eq!(charges.iter().map(|it| it.crossed(0.8)).collect::<Vec<_>>(), [true, true, false]);
    assert!(charges[2].crossed(0.85));
}

#[actix_web::test]
async fn any_calendar_window_is_crossed_under_the_limit_in_force() {
    let charges = Charges::default();
    let registry = charges.hear(at_months_end().0);
    for (plan, own_limit, expected) in [
        ("10/minute, 20/month", None, &[16][..]),
        ("10/day utc, 20/month", None, &[8, 16]),
        ("5/hour utc, 10/day utc, 20/month", None, &[4, 8, 16]),
        ("20/month", Some(10), &[8]),
    ] {
        let client = customer(&registry, plan);
        client.reset().await.unwrap();
        if let Some(limit) = own_limit {
            client
                .set_limit(actix_trypema::trypema::WindowSize::days_or_panic(30), limit)
                .await
                .unwrap();
        }
        for _ in 0..20 {
            if client.spend(1).await.is_err() {
                client.charge(1).await.unwrap();
            }
        }
        let numbered = (1..).zip(charges.take(20).await);
        let crossing: Vec<_> = numbered.filter(|(_, it)| it.crossed(0.8)).map(|it| it.0).collect();
        assert_eq!(crossing, expected, "{plan}");
    }
}

#[rate_limit(namespace = "bill-open", key = header("user"), per_year = 1000, cost = 2)]
#[get("/open")]
async fn open() -> &'static str {
    ""
}

#[rate_limit(namespace = "bill-held", key = header("user"), per_year = 1000, cost = reserve(9))]
#[get("/held")]
async fn held(cost: ActualCost) -> &'static str {
    cost.set(3);
    ""
}

#[rate_limit(namespace = "bill-fallback", key = header("user"), per_year = 5, cost = reserve(4), on_error = fallback)]
#[get("/fallback")]
async fn fallback() -> &'static str {
    ""
}

#[rate_limit(namespace = "bill-closed", key = header("user"), per_year = 1000, on_error = fail_closed)]
#[get("/closed")]
async fn closed() -> &'static str {
    ""
}

async fn what_a_failure_policy_serves_is_reported(fixture: impl Fixture) {
    let charges = Charges::default();
    let app =
        TestApp::with(&charges.hear(instance(&fixture).await), (open, held, fallback, closed))
            .await;
    let _outage = fixture.refuse_writes();
    for (path, status) in
        [("/open", 200), ("/held", 200), ("/fallback", 200), ("/fallback", 429), ("/closed", 503)]
    {
        assert_eq!(
            app.send(get(path).insert_header(("user", "Ann"))).await.status,
            status,
            "{path}"
        );
    }
    let mut charges = charges.take(3).await;
    charges.sort_by_key(Charge::cost);
    let told: Vec<_> = charges.iter().map(|it| (it.key(), it.cost(), it.crossed(0.8))).collect();
    assert_eq!(told, [("Ann", 2, false), ("Ann", 3, false), ("Ann", 4, false)]);
}

#[rate_limit(namespace = "bill-twice", per_year = 1000, cost = reserve(9), backend_timeout = "9s")]
#[get("/twice")]
async fn twice(cost: ActualCost) -> &'static str {
    cost.set(5);
    ""
}

async fn shadow_mode_reports_what_it_serves_and_a_budget_met_twice_is_reported_once(
    fixture: impl Fixture,
) {
    let charges = Charges::default();
    let registry = charges.hear(instance(&fixture).await);
    let shadow = registry.middleware_builder("bill-twice").unwrap().limit(Limit::per_year(2));
    let shadow = shadow.permissive(true).cost_fn(|_| 2).build().unwrap();
    let app = App::new().app_data(registry).wrap(shadow).service(twice);
    let app = TestApp::new(app.default_service(web::to(HttpResponse::Ok))).await;
    assert_eq!(app.admitted("/", 3).await, 3);
    assert_eq!(charges.costs(3).await, [2, 2, 2]);
    assert_eq!(app.get("/twice").await.status, 200);
    assert_eq!(charges.costs(2).await, [2, 3]);
}

#[actix_web::test]
async fn a_hook_that_panics_fails_neither_the_request_nor_the_next_hook() {
    let charges = Charges::default();
    let registry = charges.hear(at_months_end().0.on_charge(|_| panic!("on purpose")));
    let app = TestApp::with(&registry, (open, held)).await;
    for path in ["/open", "/held"] {
        assert_eq!(app.send(get(path).insert_header(("user", "Ann"))).await.status, 200);
    }
    assert_eq!(charges.costs(2).await, [2, 3]);
}

#[actix_web::test]
async fn the_key_of_a_charge_names_its_client_and_stays_out_of_the_refused_list() {
    let charges = Charges::default();
    let registry: Registry =
        charges.hear(at_months_end().0.limit("bill-routes", Limit::per_month(1)));
    let by_route =
        registry.middleware_builder("bill-routes").unwrap().per_route(true).build().unwrap();
    let app = TestApp::with(
        &registry,
        web::resource("/items/{id}").wrap(by_route.clone()).to(HttpResponse::Ok),
    )
    .await;
    assert_eq!(app.statuses("/items/1", 2).await, [200, 429]);
    let charge = charges.take(1).await.remove(0);
    assert_eq!(charge.key(), "GET /items/{id}|203.0.113.7");
    assert_eq!(actix_trypema_suite::used(&by_route.client(charge.key()).unwrap()).await, 1);

    let client = customer(&registry, "1/month");
    assert!(client.spend(2).await.is_err());
    let listed = registry.limited().await.unwrap();
    assert!(
        listed.len() == 2 && listed.iter().all(|it| it.key.starts_with(&it.namespace)),
        "{listed:?}"
    );
}

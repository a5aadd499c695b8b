//! Bans, on one instance.

use std::{net::Ipv4Addr, time::Duration};

use actix_trypema::{
    FleetError, Limit, Local, Registry, RegistryBuilder,
    extract::{PeerIp, RealIp, TrustedProxies},
    rate_limit,
};
use actix_trypema_suite::{
    Fixture, TestApp, address, from, get, on_every_backend, on_every_clock, used,
};
use actix_web::{App, FromRequest, HttpRequest, HttpResponse, ResponseError, get, web};
use proptest::{collection::vec, prelude::*};

const HOUR: Duration = Duration::from_hours(1);

on_every_clock!(a_ban_ends_by_itself);
on_every_backend!(every_limiter_refuses_before_the_request_is_read);

fn site() -> RegistryBuilder {
    Registry::builder().backend("default", Local::default()).limit("site", Limit::per_day(100_000))
}

async fn start(builder: RegistryBuilder) -> (Registry, TestApp) {
    let registry = builder.build().unwrap();
    let app = TestApp::behind(&registry.middleware("site").unwrap()).await;
    (registry, app)
}

async fn a_ban_ends_by_itself(fixture: impl Fixture) {
    let builder = Registry::builder().backend("default", fixture.backend(60).await);
    let (registry, app) = start(builder.limit("site", Limit::per_day(9))).await;
    registry.ban("203.0.113.0/24", Duration::from_secs(2)).await.unwrap();
    registry.ban("198.51.100.7", HOUR).await.unwrap();
    let ranges =
        async || Vec::from_iter(registry.bans().await.unwrap().into_iter().map(|it| it.range));
    assert_eq!(ranges().await, ["198.51.100.7", "203.0.113.0/24"]);
    assert_eq!(app.get("/").await.status, 403);
    fixture.pass_ms(2100).await;
    assert_eq!((app.get("/").await.status, ranges().await.len()), (200, 1));
    assert_eq!(used(&registry.client("site", "203.0.113.7").unwrap()).await, 1);
    assert!(!registry.unban("203.0.113.0/24").await.unwrap());
    assert!(registry.unban("198.51.100.7/32").await.unwrap());
    assert_eq!(app.send(from("198.51.100.7", "/")).await.status, 200);
}

struct Untouched;

impl FromRequest for Untouched {
    type Error = actix_web::Error;
    type Future = std::future::Ready<Result<Self, Self::Error>>;

    fn from_request(_: &HttpRequest, _: &mut actix_web::dev::Payload) -> Self::Future {
        panic!("the request was read");
    }
}

async fn every_limiter_refuses_before_the_request_is_read(fixture: impl Fixture) {
    #[rate_limit(namespace = "ban-late", per_day = 9, key = arg("alice"))]
    #[get("/late")]
    async fn late(_: Untouched) -> &'static str {
        ""
    }
    #[rate_limit(namespace = "ban-token", per_day = 9, key = bearer, permissive = true)]
    #[get("/token")]
    async fn token(_: Untouched) -> &'static str {
        ""
    }
    let registry = Registry::builder().backend("default", fixture.backend(60).await);
    let registry = registry.limit("site", Limit::unlimited()).build().unwrap();
    let builder = || registry.middleware_builder("site").unwrap();
    let lookup = async |_| -> actix_web::Result<(u8, Limit)> { panic!("it was looked up") };
    let scope = |path, limiter: Result<_, _>| {
        web::scope(path)
            .default_service(web::to(HttpResponse::Ok))
            .wrap::<actix_trypema::TrypemaLimiter, _>(limiter.unwrap())
    };
    let app = (App::new().app_data(registry.clone()).service((late, token)))
        .service(scope("/off", builder().exclude(|it| it.path() == "/off/health").build()))
        .service(scope("/lookup", builder().lookup(lookup).build()));
    let app = TestApp::new(app).await;
    registry.ban("203.0.113.7", HOUR).await.unwrap();
    for path in ["/late", "/token", "/off", "/lookup"] {
        assert_eq!(app.get(path).await.status, 403, "{path}");
    }
    assert_eq!(app.get("/off/health").await.status, 200);
    let refused = registry.client("site", "203.0.113.7").unwrap().spend(1).await.unwrap_err();
    assert!(refused.status_code() == 403 && refused.retry_after() > Some(HOUR / 2));
}

#[actix_web::test]
async fn a_ban_covers_each_spelling_of_its_addresses() {
    let (registry, app) = start(site()).await;
    let peers = ["198.51.100.7", "::ffff:198.51.100.7", "64:ff9b::c633:6407", "2002:c633:6407::1"];
    for range in [
        "198.51.100.0/24",
        " \"198.51.100.99 / 24\"\n",
        "::FFFF:198.51.100.0/120",
        "64:ff9b::198.51.100.0/120",
        "2002:c633:6400::/40",
    ] {
        registry.ban(range, HOUR).await.unwrap();
        for peer in peers {
            assert_eq!(app.send(from(peer, "/")).await.status, 403, "{peer} in {range}");
        }
        assert_eq!(app.send(from("198.51.101.7", "/")).await.status, 200);
        assert!(registry.unban("198.51.100.0/24").await.unwrap(), "{range}");
    }
    for range in ["0.0.0.0/0", "::/0", "::ffff:0:0/96", "2002::/16", "10.0.0.0/0"] {
        assert!(
            matches!(registry.ban(range, HOUR).await, Err(FleetError::EveryAddress)),
            "{range}"
        );
    }
    for range in ["example.com", "10.0.0.0/33", "10.0.0", "010.0.0.0/8", "10.0.0.1-10.0.0.9"] {
        assert!(
            matches!(registry.ban(range, HOUR).await, Err(FleetError::InvalidRange(_))),
            "{range}"
        );
    }
    assert!(registry.ban("10.0.0.1", Duration::ZERO).await.is_err());
}

#[actix_web::test]
async fn a_ban_on_an_ipv6_address_is_a_ban_on_its_client() {
    for (prefix, neighbour) in [(128, 200), (64, 403), (48, 403)] {
        let (registry, app) =
            start(site().client_ip(PeerIp::default().ipv6_prefix_len(prefix).unwrap())).await;
        registry.ban("[2001:db8:1:2::9]:443", HOUR).await.unwrap();
        registry.ban("2001:db8:7::/50", HOUR).await.unwrap();
        registry.ban("::/8", HOUR).await.unwrap();
        let expected =
            [("2001:db8:1:2::9", 403), ("2001:db8:1:2::a", neighbour), ("2001:db8:7:1::1", 403)];
        for (peer, status) in expected.into_iter().chain([("2001:db8:2::9", 200), ("0.0.0.9", 200)])
        {
            assert_eq!(app.send(from(peer, "/")).await.status, status, "{peer} by /{prefix}");
        }
    }
}

#[actix_web::test]
async fn a_ban_follows_client_ip_and_allow_wins() {
    let client_ip = RealIp::xff(TrustedProxies::new(["203.0.113.7"]).unwrap());
    let (registry, app) = start(site().client_ip(client_ip).allow(["198.51.100.9"])).await;
    for range in ["198.51.100.0/24", "203.0.113.7"] {
        registry.ban(range, HOUR).await.unwrap();
    }
    // Its namespace counts by any text, which here spells an address.
    let spend = async |key| registry.client("ban-late", key).unwrap().spend(1).await.is_ok();
    assert_eq!([spend("198.51.100.7").await, spend("198.51.100.9").await], [false, true]);
    for (chain, status) in [
        ("198.51.100.7", 403),
        ("192.0.2.1, 198.51.100.7", 403),
        ("198.51.100.9", 200),
        ("192.0.2.1", 200),
    ] {
        assert_eq!(
            app.send(get("/").insert_header(("x-forwarded-for", chain))).await.status,
            status,
            "{chain}"
        );
    }
}

#[actix_web::test]
async fn overlapping_bans_match_a_plain_list() {
    let range = (0..4096_u32, 18..=32_u32)
        .prop_map(|(host, len)| ((0xC612_0000 + host * 7) >> (32 - len) << (32 - len), len));
    for steps in crate::samples(vec((range, any::<bool>(), 0..28_672_u32), 300), 6) {
        let ((registry, app), mut list) = (start(site()).await, Vec::new());
        for (range @ (start, len), lifts, peer) in steps {
            let text = |(start, len)| format!("{}/{len}", Ipv4Addr::from(start));
            if lifts && !list.is_empty() {
                let lifted = list.swap_remove(peer as usize % list.len());
                assert!(registry.unban(&text(lifted)).await.unwrap());
            } else if !list.contains(&range) {
                registry.ban(&text(range), HOUR).await.unwrap();
                list.push(range);
            }
            for peer in [0xC612_0000 + peer, start, start - 1, start + (1 << (32 - len))] {
                let is_banned = list.iter().any(|(start, len)| (peer ^ start) >> (32 - len) == 0);
                let reply = app.send(from(&Ipv4Addr::from(peer).to_string(), "/")).await;
                assert_eq!(reply.status == 403, is_banned, "{peer:x} in {list:x?}");
            }
        }
    }
}

#[actix_web::test]
async fn bans_past_the_bound_are_refused_until_some_end() {
    let clock = actix_trypema::TestClock::new();
    let registry =
        Registry::builder().backend("default", Local::with_clock(clock.clone())).build().unwrap();
    for number in 0..100_000 {
        registry.ban(&address(number), if number == 5 { HOUR } else { 2 * HOUR }).await.unwrap();
    }
    let error = registry.ban("192.0.2.1", HOUR).await.unwrap_err();
    assert!(matches!(error, FleetError::TooManyBans) && error.to_string().contains("100,000"));
    registry.ban(&address(9), 3 * HOUR).await.unwrap();
    clock.advance(HOUR);
    registry.ban("192.0.2.1", HOUR).await.unwrap();
}

#[actix_web::test]
async fn every_list_of_ranges_is_read_in_one_way() {
    use actix_trypema::extract::{RealIp, TrustedProxies};
    let list = "\u{feff}198.51.100.0/24\r\n\r\n \"192.0.2.0 / 25\",\n\u{feff}\n".lines();
    let (_, allowed) = start(site().allow(list.clone())).await;
    let (_, proxied) =
        start(site().client_ip(RealIp::xff(TrustedProxies::new(list.clone()).unwrap()))).await;
    let (registry, banned) = start(site()).await;
    for line in list {
        registry.ban(line, HOUR).await.unwrap();
    }
    assert_eq!(registry.known_bans().len(), 2);
    for peer in ["198.51.100.9", "192.0.2.9"] {
        assert_eq!(allowed.send(from(peer, "/")).await.limit(), None);
        assert_eq!(banned.send(from(peer, "/")).await.status, 403);
        let garbled = from(peer, "/").insert_header(("x-forwarded-for", "nobody"));
        assert_eq!(proxied.send(garbled).await.status, 400);
    }
    for unclear in ["010.0.0.0/8", "10.0.0.1 10.0.0.2"] {
        assert!(
            site().allow([unclear]).build().is_err() && TrustedProxies::new([unclear]).is_err()
        );
        assert!(registry.ban(unclear, HOUR).await.is_err());
    }
}

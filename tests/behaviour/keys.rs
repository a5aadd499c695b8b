//! Who is counted, apart from forwarding headers.

use actix_trypema::{
    ConfigError, KeyError, KeyExtractor, Local, Registry, derived_key,
    extract::{Composite, Header, PeerIp},
    rate_limit,
};
use actix_trypema_suite::{TestApp, from, get};
use actix_web::{dev::ServiceRequest, get, http::header::HeaderValue, test::TestRequest};
use proptest::prelude::*;

pub fn key(extractor: &impl KeyExtractor, request: TestRequest) -> Result<String, KeyError> {
    extractor.extract(&request.to_srv_request()).map(|key| key.to_string())
}

#[rate_limit(namespace = "peer", per_minute = 1)]
#[get("/")]
async fn by_peer() -> &'static str {
    ""
}

#[actix_web::test]
async fn addresses_are_one_client_in_any_form() {
    let app = TestApp::fresh(by_peer).await;
    for (peer, status) in [
        ("::ffff:192.0.2.1", 200),
        ("192.0.2.1", 429),
        ("::ffff:192.0.2.2", 200),
        ("2001:db8::1", 200),
        ("2001:db8::2", 429),
        ("2001:db8:0:1::1", 200),
    ] {
        let request = from(peer, "/").insert_header(("x-forwarded-for", "198.51.100.1"));
        assert_eq!(app.send(request).await.status, status, "{peer}");
    }
}

#[test]
fn the_ipv6_prefix_can_be_chosen() {
    for (len, client) in [(48, "2001:db8:1::/48"), (128, "2001:db8:1:2::3")] {
        let extractor = PeerIp::default().ipv6_prefix_len(len).unwrap();
        assert_eq!(key(&extractor, from("2001:db8:1:2::3", "/")).unwrap(), client);
    }
    for len in [0, 129] {
        let result = PeerIp::default().ipv6_prefix_len(len);
        assert!(matches!(result, Err(ConfigError::InvalidIpv6Prefix(_))));
    }
}

#[rate_limit(namespace = "token", per_minute = 1, key = header("X-Api-Key"))]
#[get("/reject")]
async fn reject() -> &'static str {
    ""
}

#[rate_limit(namespace = "token", per_minute = 1, key = header("x-api-key"), on_key_error = bypass)]
#[get("/bypass")]
async fn bypass() -> &'static str {
    ""
}

#[rate_limit(namespace = "token", per_minute = 1, key = header("x-api-key"), on_key_error = global)]
#[get("/pooled")]
async fn pooled() -> &'static str {
    ""
}

#[actix_web::test]
async fn a_header_key_is_stored_as_a_digest() {
    let backend = Local::default();
    let registry = Registry::builder().backend("default", backend.clone()).build().unwrap();
    let app = TestApp::with(&registry, reject).await;
    let long = "s".repeat(10_000);
    for (token, status) in [(&*long, 200), (&format!(" {long} "), 429), (&format!("{long}2"), 200)]
    {
        assert_eq!(
            app.send(get("/reject").insert_header(("x-api-key", token))).await.status,
            status
        );
    }
    let stored = derived_key("token", &long);
    assert!(stored.len() == 39 && !stored.contains("ss"), "{stored}");
    assert_eq!(backend.provider().absolute().get(&stored), 1);
}

#[actix_web::test]
async fn a_key_error_names_its_cause_and_echoes_nothing() {
    let app = TestApp::fresh(reject).await;
    for (values, body) in [
        (vec![], "the x-api-key header is missing or empty"),
        (vec![&b" "[..]], "the x-api-key header is missing or empty"),
        (vec![b"<b>\xff"], "the x-api-key header is not valid text"),
        (vec![b"<b>", b"<i>"], "the x-api-key header has several different values"),
    ] {
        let add = |request: TestRequest, value: &[u8]| {
            request.append_header(("x-api-key", HeaderValue::from_bytes(value).unwrap()))
        };
        let reply = app.send(values.into_iter().fold(get("/reject"), add)).await;
        assert_eq!((reply.status, &*reply.body, reply.limiter_headers()), (400, body, vec![]));
    }
}

#[actix_web::test]
async fn requests_without_a_key_can_bypass_or_share_a_budget() {
    let app = TestApp::fresh((bypass, pooled)).await;
    assert_eq!(app.admitted("/bypass", 3).await, 3);
    assert_eq!(app.admitted("/pooled", 3).await, 1);
    assert_eq!(app.send(get("/pooled").insert_header(("x-api-key", "global"))).await.status, 200);
}

fn query(request: &ServiceRequest) -> Result<String, KeyError> {
    match request.query_string() {
        "" => Err(KeyError::Custom("the query is empty")),
        query => Ok(query.to_owned()),
    }
}

#[actix_web::test]
async fn global_and_custom_keys() {
    #[rate_limit(namespace = "everyone", per_minute = 1, key = global)]
    #[get("/global")]
    async fn everyone() -> &'static str {
        ""
    }
    #[rate_limit(namespace = "custom", per_minute = 1, key = extractor(Composite::new(PeerIp::default().ipv6_prefix_len(56)?, query)))]
    #[get("/custom")]
    async fn custom() -> &'static str {
        ""
    }
    let app = TestApp::fresh((everyone, custom)).await;
    for (peer, path, status) in [
        ("192.0.2.1", "/global", 200),
        ("192.0.2.2", "/global", 429),
        ("192.0.2.1", "/custom?a", 200),
        ("192.0.2.1", "/custom?a", 429),
        ("192.0.2.1", "/custom?b", 200),
        ("192.0.2.2", "/custom?a", 200),
    ] {
        assert_eq!(app.send(from(peer, path)).await.status, status, "{peer} {path}");
    }
    assert_eq!(app.get("/custom").await.body, "the query is empty");
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn different_pairs_never_collide(parts in proptest::collection::vec("(a|\\||%|%7C|%25){1,2}", 4)) {
        let both = Composite::new(Header::new("a").unwrap(), Header::new("b").unwrap());
        let pair = |pair: &[String]| {
            key(&both, get("/").insert_header(("a", &*pair[0])).insert_header(("b", &*pair[1]))).unwrap()
        };
        let (first, second) = parts.split_at(2);
        prop_assert_eq!(pair(first) == pair(second), first == second);
        prop_assert_eq!(both.parse(&pair(first)).unwrap().to_string(), pair(first));
    }

    #[test]
    fn runs_of_zeros_are_shortened_as_the_standard_library_does(
        groups in proptest::array::uniform8(prop_oneof![Just(0_u16), 1..0x120_u16]),
    ) {
        let address = std::net::Ipv6Addr::from(groups).to_string();
        prop_assert_eq!(derived_key("n", &address), format!("n_{address}").replace(':', "-"));
    }

    #[test]
    fn addresses_stay_readable(v4: [u8; 4], v6: [u16; 8]) {
        let (v4, v6) = (std::net::Ipv4Addr::from(v4), std::net::Ipv6Addr::from(v6));
        let namespace = "n".repeat(32);
        prop_assert_eq!(derived_key(&namespace, &v4.to_string()), format!("{namespace}_{v4}"));
        let stored = format!("{namespace}_{v6}").replace(':', "-");
        prop_assert_eq!(derived_key(&namespace, &v6.to_string()), stored);
    }
}

#[actix_web::test]
async fn an_empty_allowed_key_names_nobody() {
    let limiter = actix_trypema::TrypemaLimiter::builder(actix_trypema::Local::default())
        .namespace("empty-allowed")
        .extractor(actix_trypema::extract::Header::new("key").unwrap())
        .on_key_error(actix_trypema::KeyErrorPolicy::UseGlobalKey)
        .allow_keys("a,".split(','))
        .limit(actix_trypema::Limit::per_hour(1));
    assert_eq!(TestApp::behind(&limiter.build().unwrap()).await.statuses("/", 2).await, [200, 429]);
}

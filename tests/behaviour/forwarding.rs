//! Clients behind proxies.

use actix_trypema::{
    ConfigError, KeyError, KeyExtractor, Local, Registry,
    extract::{PeerIp, RealIp, TrustedProxies},
    rate_limit,
};
use actix_trypema_suite::{Fixture, OnLocal, TestApp, from, per_minute};
use actix_web::{get, http::header::HeaderValue, test::TestRequest};
use proptest::prelude::*;

use crate::keys::key;

const XFF: &str = "x-forwarded-for";

fn trusted() -> TrustedProxies {
    TrustedProxies::new(["10.0.0.0/16", " fd00::1 "]).unwrap()
}

fn client(header: &'static str, lines: &[impl AsRef<[u8]>]) -> Result<String, KeyError> {
    let mut request = from("10.0.0.1", "/");
    for line in lines {
        request = request.append_header((header, HeaderValue::from_bytes(line.as_ref()).unwrap()));
    }
    match header {
        XFF => key(&RealIp::xff(trusted()), request),
        "forwarded" => key(&RealIp::forwarded(trusted()), request),
        name => key(&RealIp::header(name, trusted()).unwrap(), request),
    }
}

#[test]
fn spelling_never_makes_a_new_client() {
    for line in [
        "203.0.113.7:5001",
        "203.0.113.7:5002",
        " \t203.0.113.7 ",
        "\"203.0.113.7\"",
        "[::FFFF:203.0.113.7]:443",
        "::ffff:203.0.113.7:5001",
        "203.0.113.7,10.0.9.9:80 , [FD00::1],",
        "not an address, \"unclosed, 198.51.100.1, 203.0.113.7",
    ] {
        assert_eq!(client(XFF, &[line]).unwrap(), "203.0.113.7", "{line}");
    }
    for line in [
        "for=203.0.113.7",
        "For=\"203.0.113.7:5001\";Proto=https",
        "by=10.0.0.1 ; FOR = \"203.0.113.7:_hidden\" ;host=\"a,b;for=192.0.2.1\\\"\"",
        "for=\"unclosed, for=203.0.113.7, for=\"[fd00::1]\"",
    ] {
        assert_eq!(client("forwarded", &[line]).unwrap(), "203.0.113.7", "{line}");
    }
    for line in ["2001:db8::1", "[2001:DB8::2]", "[2001:db8:0::3]:80", "2001:db8::4%eth0"] {
        assert_eq!(client("x-real-ip", &[line]).unwrap(), "2001:db8::/64", "{line}");
    }
}

#[test]
fn several_lines_are_one_list() {
    assert_eq!(client(XFF, &["198.51.100.1", "203.0.113.7"]).unwrap(), "203.0.113.7");
    assert_eq!(client(XFF, &["198.51.100.1, 203.0.113.7", "10.0.0.2"]).unwrap(), "203.0.113.7");
}

#[test]
fn a_client_among_the_proxies_is_the_leftmost_hop() {
    assert_eq!(client(XFF, &["10.0.0.3, 10.0.0.2"]).unwrap(), "10.0.0.3");
    assert_eq!(client(XFF, &[""; 0]).unwrap(), "10.0.0.1");
}

#[test]
fn a_hop_that_is_no_address_is_an_error_and_never_the_proxy() {
    for line in
        ["unknown", "203.0.113.7, unknown, 10.0.0.2", "203.0.113", "203.0.113.07", "203.0.113.7:x"]
    {
        assert!(matches!(client(XFF, &[line]), Err(KeyError::InvalidAddress(_))), "{line}");
    }
    for line in ["for=_hidden", "for=203.0.113.7, proto=https", "for=192.0.2.1;for=192.0.2.2"] {
        assert!(matches!(client("forwarded", &[line]), Err(KeyError::InvalidAddress(_))), "{line}");
    }
    assert!(matches!(client(XFF, &[" , "]), Err(KeyError::MissingHeader(_))));
}

#[test]
fn more_than_64_trusted_hops_is_an_error() {
    let chain = |hops| client(XFF, &[format!("203.0.113.7{}", ", 10.0.0.2".repeat(hops))]);
    assert_eq!(chain(64).unwrap(), "203.0.113.7");
    assert!(matches!(chain(65), Err(KeyError::TooManyHops(_))));
}

#[test]
fn a_unix_socket_is_believed_only_when_trusted() {
    let request = || TestRequest::get().insert_header((XFF, "203.0.113.7"));
    assert_eq!(key(&RealIp::xff(trusted()), request()), Err(KeyError::NoPeerAddress));
    let socket = RealIp::xff(TrustedProxies::new(["unix"]).unwrap());
    assert_eq!(key(&socket, request()).unwrap(), "203.0.113.7");
    assert!(matches!(key(&socket, TestRequest::get()), Err(KeyError::MissingHeader(_))));
}

#[test]
fn bad_proxy_lists_are_refused() {
    for entries in
        [&["0.0.0.0/0"][..], &["::/0"], &["0.0.0.0/1", "128.0.0.0/1"], &["::ffff:0:0/96"]]
    {
        assert!(
            matches!(TrustedProxies::new(entries), Err(ConfigError::TrustsEveryone)),
            "{entries:?}"
        );
    }
    for entry in ["proxy.internal", "10.0.0.0/33"] {
        assert!(
            matches!(TrustedProxies::new([entry]), Err(ConfigError::InvalidProxy(_))),
            "{entry}"
        );
    }
    assert!(matches!(RealIp::header("a b", trusted()), Err(ConfigError::InvalidHeaderName(_))));
}

#[actix_web::test]
async fn the_registrys_client_ip_believes_only_trusted_peers() {
    #[rate_limit(namespace = "proxied", per_minute = 1)]
    #[get("/")]
    async fn handler() -> &'static str {
        ""
    }
    let registry = Registry::builder().backend("default", Local::default());
    let app =
        TestApp::with(&registry.client_ip(RealIp::xff(trusted())).build().unwrap(), handler).await;
    for (peer, forwarded, status) in [
        ("10.0.0.1", "203.0.113.7:5001", 200),
        ("::ffff:10.0.0.2", "203.0.113.7:5002", 429),
        ("10.0.0.1", "203.0.113.8", 200),
        ("192.0.2.1", "203.0.113.9", 200),
        ("192.0.2.1", "203.0.113.10", 429),
    ] {
        assert_eq!(app.send(from(peer, "/").insert_header((XFF, forwarded))).await.status, status);
    }
}

/// Bytes that a header value may hold, with plenty of those that the readers look for.
fn header_bytes() -> impl Strategy<Value = Vec<u8>> {
    let pieces = ["\"", "\\", ",", ";", "=", "for=", "[", "]", ":", "%", " ", "10.0.0.2", "::1"];
    let piece = prop_oneof![
        proptest::sample::select(pieces.to_vec()).prop_map(|piece| piece.as_bytes().to_vec()),
        prop_oneof![0x20..0x7f_u8, 0x80..=0xff_u8].prop_map(|byte| vec![byte]),
    ];
    proptest::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn any_bytes_give_an_address_or_an_error(bytes in header_bytes()) {
        for header in [XFF, "forwarded"] {
            if let Ok(key) = client(header, &[&bytes]) {
                prop_assert!(key.trim_end_matches("/64").parse::<std::net::IpAddr>().is_ok());
                prop_assert_ne!(key, "10.0.0.1");
            }
        }
    }

    #[test]
    fn nothing_a_client_sends_changes_what_the_proxy_appended(bytes in header_bytes()) {
        for (header, hop) in [(XFF, "203.0.113.7"), ("forwarded", "for=\"203.0.113.7:80\";proto=https")] {
            let appended = [&bytes[..], b", ", hop.as_bytes()].concat();
            prop_assert_eq!(client(header, &[appended]).unwrap(), "203.0.113.7");
            prop_assert_eq!(client(header, &[&bytes, hop.as_bytes()]).unwrap(), "203.0.113.7");
        }
    }
}

#[test]
fn an_address_that_embeds_an_ipv4_client_is_that_client() {
    for address in [
        "64:ff9b::192.0.2.1",
        "64:ff9b:1:fffe::c000:201",
        "2002:c000:201:7::9",
        "2001:0:4136:e378:8000:63bf:3fff:fdfe",
        "::ffff:0:192.0.2.1",
        "::192.0.2.1",
    ] {
        assert_eq!(client(XFF, &[address]).unwrap(), "192.0.2.1", "{address}");
        assert_eq!(key(&PeerIp::default(), from(address, "/")).unwrap(), "192.0.2.1");
        assert_eq!(PeerIp::default().parse(address).unwrap().to_string(), "192.0.2.1");
    }
    // The local-use prefix does not say where the IPv4 address is, so each address is one client.
    assert_eq!(client(XFF, &["64:ff9b:1:c000:2:100::"]).unwrap(), "64:ff9b:1:c000:2:100::");
    assert_eq!(client(XFF, &["::1"]).unwrap(), "::/64");
}

#[actix_web::test]
async fn an_embedded_private_address_is_neither_a_proxy_nor_allowed() {
    let limiter =
        OnLocal.limiter(60).await.rate(per_minute(1)).allow_keys(["10.0.0.1", "192.0.2.1"]);
    let app = TestApp::behind(&limiter.build().unwrap()).await;
    for peer in ["64:ff9b::10.0.0.1", "2002:a00:1::"] {
        let request = from(peer, "/").insert_header((XFF, "203.0.113.7"));
        assert_eq!(key(&RealIp::xff(trusted()), request).unwrap(), "10.0.0.1");
        assert_eq!(client(XFF, &[format!("203.0.113.7, {peer}")]).unwrap(), "10.0.0.1");
        assert_eq!(app.send(from(peer, "/")).await.limit(), Some(1));
    }
    assert_eq!(app.send(from("64:ff9b::192.0.2.1", "/")).await.limit(), None);
}

#[test]
fn cloudfronts_header_always_ends_in_a_port() {
    let header = "cloudfront-viewer-address";
    for line in
        ["2001:db8::5:6:7:8:4433", "2001:db8::5:6:7:8:44330", "[2001:db8::5]:1", "2001:db8:::80"]
    {
        assert_eq!(client(header, &[line]).unwrap(), "2001:db8::/64", "{line}");
    }
    assert_eq!(client(header, &["203.0.113.7:4433"]).unwrap(), "203.0.113.7");
}

#[test]
fn a_unix_hop_is_a_proxy_only_when_trusted() {
    for entry in ["unix", "unix:"] {
        let socket = RealIp::xff(TrustedProxies::new([entry]).unwrap());
        let behind = |line| key(&socket, TestRequest::get().insert_header((XFF, line)));
        for line in ["203.0.113.7, unix:", "203.0.113.7, unix:/run/a.sock, UNIX"] {
            assert_eq!(behind(line).unwrap(), "203.0.113.7");
        }
        assert!(matches!(behind("unix:"), Err(KeyError::InvalidAddress(_))));
    }
    assert!(matches!(client(XFF, &["203.0.113.7, unix:"]), Err(KeyError::InvalidAddress(_))));
}

#[test]
fn a_number_of_hops_finds_the_client_behind_unknown_proxies() {
    let google = RealIp::xff(TrustedProxies::hops(2).unwrap());
    let request = || from("35.191.0.9", "/");
    for line in ["203.0.113.7,34.1.2.3", "junk, 192.0.2.1, 203.0.113.7, 34.1.2.3", "203.0.113.7"] {
        assert_eq!(
            key(&google, request().insert_header((XFF, line))).unwrap(),
            "203.0.113.7",
            "{line}"
        );
    }
    assert_eq!(key(&google, request()).unwrap(), "35.191.0.9");
    let junk = request().insert_header((XFF, "203.0.113.7, junk, 34.1.2.3"));
    assert!(matches!(key(&google, junk), Err(KeyError::InvalidAddress(_))));
    for hops in [0, 65] {
        assert!(matches!(TrustedProxies::hops(hops), Err(ConfigError::InvalidHopCount(_))));
    }
}

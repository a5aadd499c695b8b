//! TLS as hosted Redis has it.

use actix_trypema::{
    ConfigError, Redis,
    redis::{ClientTlsConfig, TlsCertificates},
    trypema::WindowSize,
};
use actix_trypema_suite::{RedisServer, Server, TestApp, address, free_port, from, within};
use futures_util::future::join_all;

use crate::{authority::Authority, cluster::limiter};

impl Authority {
    fn certificates(&self, with_client: bool) -> TlsCertificates {
        let read = |name| self.read(name);
        let client = ClientTlsConfig { client_cert: read("cert"), client_key: read("key") };
        TlsCertificates { root_cert: Some(read("ca")), client_tls: with_client.then_some(client) }
    }

    /// A server, and its port with TLS.
    fn server(&self, options: &str) -> (RedisServer, u16) {
        let (port, [ca, cert, key]) = (free_port(), ["ca", "cert", "key"].map(|it| self.path(it)));
        let files = format!("--tls-ca-cert-file {ca} --tls-cert-file {cert} --tls-key-file {key}");
        let options = format!("{options} --tls-port {port} {files}");
        (RedisServer::with_options(&options.split_whitespace().collect::<Vec<_>>()), port)
    }
}

async fn connect(url: String, certificates: TlsCertificates) -> Result<Redis, ConfigError> {
    Redis::connect_with(url, WindowSize::minutes_or_panic(1), |it| it.certificates(certificates))
        .await
}

async fn assert_limits(backend: Result<Redis, ConfigError>) {
    let app = TestApp::behind(&limiter(backend.unwrap(), 1, 5000)).await;
    for status in [200, 429] {
        let replies = join_all((0..20).map(|client| app.send(from(&address(client), "/")))).await;
        assert!(replies.iter().all(|reply| reply.status == status), "{replies:?}");
    }
}

#[actix_web::test]
async fn a_private_ca_and_a_client_certificate_leave_rustlss_provider_to_the_app() {
    let authority = Authority::new();
    let (_server, port) = authority.server("");
    let url = || format!("rediss://localhost:{port}");
    assert_limits(connect(url(), authority.certificates(true)).await).await;
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());

    let stranger = Authority::new().certificates(true).client_tls;
    for client_tls in [None, stranger] {
        let error = connect(url(), TlsCertificates { client_tls, ..authority.certificates(false) });
        assert!(matches!(error.await, Err(ConfigError::RedisClientCertificate(_))));
    }
}

#[actix_web::test]
async fn an_unknown_certificate_is_refused_unless_the_url_says_insecure() {
    let authority = Authority::new();
    let (_server, port) = authority.server("--tls-auth-clients no");
    let by_address = connect(format!("rediss://127.0.0.1:{port}"), authority.certificates(false));
    for result in [by_address.await, Redis::connect(format!("rediss://localhost:{port}")).await] {
        assert!(matches!(result, Err(ConfigError::RedisCertificate(_))), "{result:?}");
    }
    assert_limits(Redis::connect(format!("rediss://127.0.0.1:{port}#insecure")).await).await;
}

#[test]
fn the_systems_roots_are_trusted() {
    let authority = Authority::new();
    let (_server, port) = authority.server("--tls-auth-clients no");
    let (url, roots) = (format!("rediss://localhost:{port}/"), authority.path("ca"));
    let node = Server::start(
        env!("CARGO_BIN_EXE_node"),
        &[("REDIS_URL", &url), ("SSL_CERT_FILE", &roots)],
    );
    assert_eq!(node.get("/closed", &[("client", "a")]).status(), 200);
}

#[actix_web::test]
async fn the_wrong_scheme_is_an_error_and_a_server_that_is_down_is_not() {
    let authority = Authority::new();
    let (server, port) = authority.server("--requirepass hunter2");
    let urls =
        [format!("redis://:hunter2@localhost:{port}"), server.url().replace("redis:", "rediss:")];
    for url in &urls {
        assert!(matches!(Redis::connect(url).await, Err(ConfigError::RedisScheme)), "{url}");
    }
    server.pause();
    join_all(urls.iter().map(async |url| Redis::connect(url).await.unwrap())).await;
    server.kill();
    join_all(urls.iter().map(async |url| Redis::connect(url).await.unwrap())).await;
}

#[actix_web::test]
async fn certificates_that_cannot_be_used_are_an_error() {
    let good = Authority::new().certificates(true);
    let no_pem = TlsCertificates { root_cert: Some(b"/etc/ca.pem".into()), client_tls: None };
    for (scheme, certificates) in [("redis", good), ("rediss", no_pem)] {
        let result = connect(format!("{scheme}://localhost:{}", free_port()), certificates).await;
        assert!(matches!(result, Err(ConfigError::InvalidCertificates(_))));
    }
}

#[actix_web::test]
async fn a_cluster_may_announce_addresses_under_a_host_names_certificate() {
    let authority = Authority::new();
    let nodes = ["0 8000", "8001 16383"].map(|slots| {
        let bus = free_port();
        let options = format!("--cluster-enabled yes --tls-cluster yes --cluster-port {bus}");
        let (node, port) = authority.server(&options);
        node.run::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        (node, port, bus)
    });
    nodes[0].0.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {}", nodes[1].1, nodes[1].2));
    let is_up = |node: &RedisServer| node.run::<String>("CLUSTER INFO").contains("state:ok");
    within(30, "the cluster is up", async || nodes.iter().all(|(node, ..)| is_up(node))).await;
    for scheme in ["rediss+cluster", "rediss"] {
        let url = format!("{scheme}://localhost:{}", nodes[0].1);
        assert_limits(connect(url, authority.certificates(true)).await).await;
        for (node, ..) in &nodes {
            assert!(node.keys().iter().any(|key| key.contains("test_")));
            node.run::<()>("FLUSHALL");
        }
    }
}

#[actix_web::test]
async fn sentinels_take_the_same_certificates() {
    let authority = Authority::new();
    let (_primary, port) = authority.server("");
    let (sentinel, sentinel_port) = authority.server("--sentinel --tls-replication yes");
    sentinel.run::<()>(&format!("SENTINEL MONITOR service 127.0.0.1 {port} 1"));
    let url = format!("rediss+sentinel://localhost:{sentinel_port}/service");
    assert_limits(connect(url, authority.certificates(true)).await).await;
}

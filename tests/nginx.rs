//! An app behind a real nginx, set up as the manual says.

use std::process::Command;

use actix_trypema::{
    Local, Registry,
    extract::{RealIp, TrustedProxies},
    rate_limit,
};
use actix_trypema_suite::{Nginx, free_port, within};
use actix_web::{App, HttpServer, web};

#[rate_limit(namespace = "proxied", per_minute = 2)]
async fn handler() -> &'static str {
    ""
}

/// The status that a client at a loopback address gets, who claims to be forwarded for `claim`.
async fn status(port: u16, client: &'static str, claim: u8) -> String {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--max-time", "9", "--output", "/dev/null"]);
    curl.args(["--write-out", "%{http_code}", "--interface", client, "--header"]);
    curl.args([
        format!("x-forwarded-for: 198.51.100.{claim}"),
        format!("http://127.0.0.1:{port}/"),
    ]);
    String::from_utf8(web::block(move || curl.output()).await.unwrap().unwrap().stdout).unwrap()
}

#[actix_web::test]
async fn each_client_has_its_own_budget_over_tcp_and_through_unix_sockets() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name).display().to_string();
    let proxies = TrustedProxies::new(["127.0.0.1", "unix"]).unwrap();
    let registry = Registry::builder().backend("default", Local::default());
    let registry = registry.client_ip(RealIp::xff(proxies)).build().unwrap();
    let server = HttpServer::new(move || {
        App::new().app_data(registry.clone()).default_service(web::to(handler))
    });
    let server = server.workers(2).disable_signals().bind("127.0.0.1:0").unwrap();
    let (app, direct, chained) = (server.addrs()[0], free_port(), free_port());
    actix_web::rt::spawn(server.bind_uds(path("app.sock")).unwrap().run());

    let forward =
        include_str!("../docs/keys.md").lines().find(|it| it.starts_with("proxy_set_header"));
    let site = |listen: String, to: String| {
        format!(
            "server {{ listen {listen}; location / {{ {} proxy_pass http://{to}; }} }}",
            forward.unwrap()
        )
    };
    let sites = [
        site(format!("127.0.0.1:{direct}"), app.to_string()),
        site(format!("127.0.0.1:{chained}"), format!("unix:{}", path("inner.sock"))),
        site(format!("unix:{}", path("inner.sock")), format!("unix:{}", path("app.sock"))),
    ];
    let _nginx = Nginx::start(folder.path(), &sites.concat(), direct);
    within(9, "nginx listens", async || status(chained, "127.0.0.9", 0).await != "000").await;

    for (port, first, second) in
        [(direct, "127.0.0.2", "127.0.0.3"), (chained, "127.0.0.4", "127.0.0.5")]
    {
        for (claim, expected) in (1..).zip(["200", "200", "429"]) {
            assert_eq!(status(port, first, claim).await, expected);
        }
        assert_eq!(status(port, second, 1).await, "200");
    }
}

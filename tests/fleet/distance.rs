//! A Redis that is far away.

use std::time::Duration;

use actix_trypema::Redis;
use actix_trypema_suite::{RedisServer, Relay, TestApp, address, from, sleep_ms, within};
use futures_util::future::{join, join_all};

use crate::cluster::limiter;

#[actix_web::test]
async fn a_request_does_not_wait_for_the_answers_to_earlier_ones() {
    let server = RedisServer::default();
    let relay = Relay::to(server.port, Duration::from_millis(30));
    let app = TestApp::behind(&limiter(Redis::connect(&relay.url).await.unwrap(), 9, 9000)).await;
    let send = async |client: u32| {
        sleep_ms(5 * u64::from(client)).await;
        app.send(from(&address(client), "/")).await.status
    };
    let answers = relay.hold_answers();
    let watch = async {
        let counted = || server.keys().iter().filter(|key| key.contains("test_")).count();
        within(5, "all reach Redis before any is answered", async || counted() == 24).await;
        drop(answers);
    };
    assert_eq!(join(join_all((0..24).map(send)), watch).await.0, [200; 24]);
}

//! Keeps asking Sentinels for the primary.
//!
//! After a planned failover, the old primary goes on taking writes for about ten seconds, so no error
//! would show that it has been replaced.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use redis::{ErrorKind, RedisConnectionInfo, RedisError, RedisResult, cmd};
use tokio::{sync::watch, time::sleep};

use super::{
    connection::{Connection, in_time},
    server::Server,
};
use crate::error::redis_code;

pub const SENTINEL_RIGHTS: &str = "+sentinel|masters +sentinel|get-master-addr-by-name";
const PAUSE: Duration = Duration::from_millis(100);

pub struct Sentinels {
    pub servers: Vec<Server>,
    /// Tried in order.
    logins: Vec<RedisConnectionInfo>,
    service: String,
    /// All but its address.
    pub primary: Server,
    known: watch::Sender<Known>,
}

struct Known {
    /// Each Sentinel's latest answer.
    answers: Vec<Option<RedisResult<Answer>>>,
    /// The primary's address in the newest configuration that any of them has.
    address: Option<(String, u16)>,
    moves: u64,
    failover: Failover,
}

#[derive(Clone, Copy)]
pub struct Failover {
    /// Whether a replica may have been promoted that is yet to be named.
    pub is_under_way: bool,
    /// None had begun by then.
    pub calm_at: Instant,
}

#[derive(Clone)]
struct Answer {
    /// It grows with each failover.
    epoch: u64,
    address: (String, u16),
    /// Whether it is failing over from that address.
    is_leaving: bool,
}

impl Sentinels {
    pub fn new(
        servers: Vec<Server>,
        logins: Vec<RedisConnectionInfo>,
        service: String,
        primary: Server,
    ) -> Self {
        let failover = Failover { is_under_way: false, calm_at: Instant::now() };
        let known = Known { answers: vec![None; servers.len()], address: None, moves: 0, failover };
        Self { servers, logins, service, primary, known: watch::Sender::new(known) }
    }

    pub fn moves(&self) -> u64 {
        self.known.borrow().moves
    }

    pub fn failover(&self) -> Failover {
        self.known.borrow().failover
    }

    /// While no Sentinel answers, it is the last that was named.
    pub async fn primary(&self) -> RedisResult<Server> {
        let mut known = self.known.subscribe();
        let has_heard = |it: &Known| it.address.is_some() || it.answers.iter().all(Option::is_some);
        let _ = known.wait_for(has_heard).await;
        let known = known.borrow();
        let primary = known.address.as_ref().and_then(|(host, port)| self.primary.at(host, *port));
        primary.ok_or_else(|| {
            let errors = known.answers.iter().flatten().filter_map(|it| it.as_ref().err());
            // A Sentinel that is merely down must not hide what another has to say.
            errors.min_by_key(|error| error.is_io_error()).cloned().unwrap_or_else(unknown_service)
        })
    }

    /// Each is asked on its own, so one that is stopped delays nothing.
    pub async fn watch(&self) {
        join_all((0..self.servers.len()).map(async |index| {
            let mut connection = None;
            loop {
                let answer = in_time(self.ask(&self.servers[index], &mut connection)).await;
                self.known.send_modify(|known| known.note(index, answer));
                sleep(PAUSE).await;
            }
        }))
        .await;
    }

    /// `kept` holds the connection for as long as it works.
    async fn ask(&self, sentinel: &Server, kept: &mut Option<Connection>) -> RedisResult<Answer> {
        let mut answer = Err(unknown_service());
        for login in &self.logins {
            let mut connection = if let Some(connection) = kept.take() {
                connection
            } else {
                let info = sentinel.info.clone().set_redis_settings(login.clone());
                Server { info, ..sentinel.clone() }.connect().await?
            };
            answer = self.query(&mut connection).await;
            if !answer.as_ref().is_err_and(|error| redis_code(error) == Some("NOAUTH")) {
                *kept = answer.is_ok().then_some(connection);
                break;
            }
        }
        answer
    }

    async fn query(&self, connection: &mut Connection) -> RedisResult<Answer> {
        let services: Vec<HashMap<String, String>> =
            connection.query(cmd("SENTINEL").arg("MASTERS")).await?;
        let service = services.iter().find(|it| it.get("name") == Some(&self.service));
        let field = |name| service?.get(name);
        let epoch = field("config-epoch").and_then(|it| it.parse().ok());
        let listed = || Some((field("ip")?.clone(), field("port")?.parse().ok()?));
        // The Sentinel that runs a failover lists the old address until the last replica has moved.
        let mut promoted = cmd("SENTINEL");
        let promoted = connection.query(promoted.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.service));
        let answer = epoch.zip(promoted.await.ok().or_else(listed));
        let (epoch, address) = answer.ok_or_else(unknown_service)?;
        let is_failing_over = field("flags").is_some_and(|it| it.contains("failover_in_progress"));
        let is_leaving = is_failing_over && listed().as_ref() == Some(&address);
        Ok(Answer { epoch, address, is_leaving })
    }
}

impl Known {
    fn note(&mut self, sentinel: usize, answer: RedisResult<Answer>) {
        self.answers[sentinel] = Some(answer);
        let newest = self.answers.iter().flatten().flatten().max_by_key(|answer| answer.epoch);
        if let Some(newest) = newest.filter(|it| Some(&it.address) != self.address.as_ref()) {
            self.moves += u64::from(self.address.is_some());
            self.address = Some(newest.address.clone());
        }
        let is_leaving = |it: &Answer| it.is_leaving && Some(&it.address) == self.address.as_ref();
        self.failover.is_under_way = self.answers.iter().flatten().flatten().any(is_leaving);
        if !self.failover.is_under_way && self.answers[sentinel].as_ref().is_some_and(Result::is_ok)
        {
            self.failover.calm_at = Instant::now();
        }
    }
}

fn unknown_service() -> RedisError {
    (ErrorKind::InvalidClientConfig, "the Sentinels do not know this service").into()
}

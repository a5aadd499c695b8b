//! The checks at start-up and for `health`: the real script, on the real prefix.

use std::{collections::HashSet, time::Duration};

use futures_util::future::try_join_all;
use redis::{ErrorKind, RedisError};
use tokio::time::{sleep, timeout};

use super::{
    connect::SENTINEL_RIGHTS, controls::SharedControls, import::Import, transport::Router,
};
use crate::{
    error::{BackendFailure, ConfigError, redis_code},
    key::{Key, Namespace, StoredKey},
    store::remote::{Class, Job, Order},
};

/// For a cluster's map and for the import, neither of which a decision needs.
const SETTLE_WAIT: Duration = Duration::from_millis(500);

/// To find one on each node of a cluster.
const KEYS_TO_TRY: usize = 512;
const KEYS_BEHIND_A_PROXY: usize = 64;

/// The texts of `ERR` replies that waiting may mend, as when a proxy cannot reach its server.
const PASSING_ERRORS: [&str; 5] =
    ["max number of clients", "Connection re", "timed out", "Broken pipe", "No route to host"];

/// Returns whether Redis is up. Only what waiting will not mend is an error.
pub(super) async fn check_server(
    router: &Router,
    shared: &SharedControls,
    import: &Import,
) -> Result<bool, ConfigError> {
    let _ = router.first_connector().fetch_credentials().await;
    let has_map = async {
        while router.lacks_map() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    let _ = timeout(SETTLE_WAIT, has_map).await;

    let Err(failure) = touch(router, StoredKey::of(&Key::GLOBAL)).await else {
        // So that bans and published limits hold from the first request.
        let _ = shared.refresh().await;
        if !router.is_sharded() {
            let _ = timeout(SETTLE_WAIT, import.settle()).await;
        }
        return Ok(true);
    };
    let (prefix, error) = (&import.prefix, failure.redis_error());
    if error.and_then(redis_code).is_none()
        && router.first_connector().has_wrong_scheme().await == Some(true)
    {
        return Err(ConfigError::RedisScheme);
    }
    if failure.code() == Some("ERR") && refuses_time(router).await {
        return Err(ConfigError::RedisWithoutTime);
    }
    error.and_then(|error| fault(error, prefix)).map_or(Ok(false), Err)
}

pub(super) async fn check_every_shard(router: &Router) -> Result<(), BackendFailure> {
    let keys = key_on_each_shard(router, KEYS_BEHIND_A_PROXY);
    try_join_all(keys.into_iter().map(|(key, _)| touch(router, key))).await.map(drop)
}

/// Keys of the library's own, with their texts. Behind a proxy, whose shards are not known, there are
/// `guesses` of them.
pub(super) fn key_on_each_shard(router: &Router, guesses: usize) -> Vec<(StoredKey, String)> {
    let mut shards = HashSet::new();
    let keys = (0..if router.is_sharded() { KEYS_TO_TRY } else { 1 }).filter_map(|number| {
        let key = StoredKey::of(&number.to_string().into());
        let text = [router.root(), Namespace::reserved().key_text(&key).as_str()].concat();
        shards.insert(router.shard(&text).unwrap_or(number % guesses)).then_some((key, text))
    });
    keys.collect()
}

/// Whether it runs scripts, but not `TIME` in them.
async fn refuses_time(router: &Router) -> bool {
    let (key, mut call) = (router.root(), redis::cmd("EVAL"));
    call.arg("return redis.pcall('TIME').err and 1 or 0").arg(1).arg(key);
    router.query(key, &call).await.unwrap_or(false)
}

/// Has the script save a record of the library's own.
async fn touch(router: &Router, key: StoredKey) -> Result<(), BackendFailure> {
    let (job, mut receipt) = Job::new([Order::touch(key)].into(), Class::Command);
    router.submit(job)?;
    receipt.delivery().await.into_result()
}

fn fault(error: &RedisError, prefix: &str) -> Option<ConfigError> {
    let text = error.to_string();
    Some(match redis_code(error) {
        Some("NOAUTH" | "WRONGPASS") => ConfigError::RedisCredentials,
        Some("NOPERM") if text.contains("sentinel") => {
            ConfigError::SentinelPermissions(SENTINEL_RIGHTS)
        }
        Some("NOPERM") => {
            let lacks = match text.to_lowercase() {
                text if text.contains("'eval") => "run scripts",
                text if text.contains("'select") => "select a database",
                text if text.contains("key") => "use the keys under this prefix",
                _ => "run all of TIME, MGET and SET",
            };
            ConfigError::RedisPermissions { lacks, prefix: prefix.into() }
        }
        Some("READONLY" | "MASTERDOWN") => ConfigError::RedisReplica,
        Some("ERR") if text.contains("unknown command") => ConfigError::RedisWithoutScripts,
        Some("ERR") if PASSING_ERRORS.iter().any(|it| text.contains(it)) => return None,
        Some("ERR" | "DENIED") => ConfigError::RedisUnusable(text),
        None if text.contains("invalid peer certificate") => ConfigError::RedisCertificate(text),
        None if text.contains("received fatal alert") => ConfigError::RedisClientCertificate(text),
        None if error.kind() == ErrorKind::InvalidClientConfig => ConfigError::RedisUnusable(text),
        _ => return None,
    })
}

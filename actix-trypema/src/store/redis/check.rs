//! The check at start-up: the real script, on the real prefix. Only what waiting will not mend is an
//! error.

use std::{sync::Arc, time::Duration};

use redis::{ErrorKind, RedisError};
use tokio::time::{sleep, timeout};

use super::{
    job::{Job, Outcome},
    script::{Operation, ScriptPolicy},
    store::RedisStore,
};
use crate::{
    error::{ConfigError, redis_code},
    key::{Key, StoredKey},
    store::counter::{Limits, Plan},
};

const ANSWER_WAIT: Duration = Duration::from_secs(2);
/// For a cluster's map and for the import, neither of which a decision needs.
const SETTLE_WAIT: Duration = Duration::from_millis(500);

pub(super) async fn check_server(store: Arc<RedisStore>) -> Result<(), ConfigError> {
    let has_map = async {
        while store.router.lacks_map() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    let _ = timeout(SETTLE_WAIT, has_map).await;

    // No limiter can have this namespace.
    let plan = Plan { namespace: "".into(), ..Plan::default() };
    let policy =
        Arc::new(ScriptPolicy::new(&plan, store.namespace(&plan.namespace).id, &store.settings)?);
    let key = StoredKey::of(&Key::GLOBAL);
    let (job, mut receiver) = Job::new(&policy, key, Limits::new(), Operation::Touch, ANSWER_WAIT);
    let answer = async {
        store.router.submit(job)?;
        Outcome::of(&mut receiver).await.into_result()
    };
    match answer.await {
        Ok(_) => drop(timeout(SETTLE_WAIT, store.import.first_scan()).await),
        Err(failure) => {
            if let Some(fault) =
                failure.redis_error().and_then(|it| fault(it, &store.settings.prefix))
            {
                return Err(fault);
            }
        }
    }
    Ok(())
}

fn fault(error: &RedisError, prefix: &str) -> Option<ConfigError> {
    let text = error.to_string();
    Some(match redis_code(error) {
        Some("NOAUTH" | "WRONGPASS") => ConfigError::RedisCredentials,
        Some("NOPERM") => {
            let lacks = match text.to_lowercase() {
                text if text.contains("'eval") => "run scripts",
                text if text.contains("key") => "use the keys under this prefix",
                _ => "run all of TIME, MGET and SET",
            };
            ConfigError::RedisPermissions { lacks, prefix: prefix.into() }
        }
        Some("READONLY" | "MASTERDOWN") => ConfigError::RedisReplica,
        Some("ERR") if text.contains("unknown command") => ConfigError::RedisWithoutScripts,
        Some("ERR") if text.contains("max number of clients") => return None,
        Some("ERR" | "DENIED") => ConfigError::RedisUnusable(text),
        None if error.kind() == ErrorKind::InvalidClientConfig || text.contains("certificate") => {
            ConfigError::RedisUnusable(text)
        }
        _ => return None,
    })
}

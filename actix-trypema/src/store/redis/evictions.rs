//! Notices a Redis that evicts keys, which silently gives their clients a new budget.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use futures_util::future::try_join_all;
use redis::cmd;

use super::{check::key_on_each_shard, transport::Router};
use crate::{error::BackendFailure, sync::lock, throttle::Throttle};

/// Proxies pass a script on to the shard of its key, where they would refuse `INFO` itself.
const SCRIPT: &str = "
local info = redis.call('INFO')
return { info:match('run_id:(%x+)') or '', tonumber(info:match('evicted_keys:(%d+)')) or 0 }";
const PAUSE: Duration = Duration::from_secs(10);
const KEYS_BEHIND_A_PROXY: usize = 16;

#[derive(Default)]
pub(super) struct Evictions {
    /// By each server's id: how many it has evicted since it was first asked, and its own count.
    servers: Mutex<HashMap<String, (u64, u64)>>,
    polls: Throttle,
    log: Throttle,
}

impl Evictions {
    pub async fn poll(&self, router: &Router) {
        if self.polls.allows_every(PAUSE)
            && let Err(failure) = self.count(router).await
            && failure.code() == Some("NOPERM")
            && self.log.allows_every(Duration::from_secs(24 * 3600))
        {
            tracing::warn!(
                "evictions will go unseen, as the Redis user may not run INFO; grant `+info`"
            );
        }
    }

    /// Since this instance first asked.
    pub async fn count(&self, router: &Router) -> Result<u64, BackendFailure> {
        let ask = async |(_, key): (_, String)| {
            router.query::<(String, u64)>(&key, cmd("EVAL").arg(SCRIPT).arg(1).arg(&key)).await
        };
        let keys = key_on_each_shard(router, KEYS_BEHIND_A_PROXY);
        let answers = try_join_all(keys.into_iter().map(ask)).await?;
        let (mut servers, mut new) = (lock(&self.servers), 0);
        for (server, evicted) in answers {
            let (total, last) = servers.entry(server).or_insert((0, evicted));
            let more = evicted.saturating_sub(std::mem::replace(last, evicted));
            *total += more;
            new += more;
        }
        #[cfg(feature = "metrics")]
        metrics::counter!("ratelimit_redis_evictions_total").increment(new);
        if new > 0 && self.log.allows_every(Duration::from_secs(60)) {
            tracing::warn!(
                keys = new,
                "Redis is full and has evicted keys, so clients may have lost their counts and blocks; \
                 give it more memory, or set `maxmemory-policy` to `noeviction`"
            );
        }
        Ok(servers.values().map(|(total, _)| total).sum())
    }
}

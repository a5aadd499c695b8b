//! Tells other instances whom this one has refused, and reads whom they have.
//!
//! Each minute has a hash, in which an instance keeps its own list. Writing a list again counts nothing
//! twice, so a call that fails is simply repeated.

use std::{fmt::Write as _, sync::Arc, time::Duration};

use futures_util::future::{try_join, try_join_all};
use redis::cmd;
use tokio::time::sleep;

use super::{controls::SharedControls, transport::Router};
use crate::{
    error::BackendFailure,
    store::controls::{MINUTE, MINUTES, RefusedClient},
};

const PAUSE: Duration = Duration::from_secs(1);
/// How many clients an instance lists for a minute.
const LISTED: usize = 256;

pub(super) struct RefusedLists {
    pub router: Arc<Router>,
    pub shared: Arc<SharedControls>,
    pub instance: u32,
}

impl RefusedLists {
    pub async fn share(&self) {
        loop {
            sleep(PAUSE).await;
            let counts = &self.shared.controls.refused;
            for minute in counts.take_unsent() {
                if self.write_list(minute).await.is_err() {
                    counts.mark_unsent(minute);
                    break;
                }
            }
        }
    }

    async fn write_list(&self, minute: u64) -> Result<(), BackendFailure> {
        let mut list = String::new();
        for client in self.shared.controls.refused.most_refused(minute, LISTED) {
            let RefusedClient { key, refusals, plain } = client;
            let _ = writeln!(list, "{refusals} {key} {}", plain.unwrap_or_default());
        }
        if list.is_empty() {
            return Ok(());
        }
        let (key, mut set, mut expire) = (self.minute_key(minute), cmd("HSET"), cmd("PEXPIRE"));
        set.arg(&key).arg(self.instance).arg(list);
        expire.arg(&key).arg(MINUTES * MINUTE / 1_000_000);
        let [set, expire] = [&set, &expire].map(|it| self.router.query::<()>(&key, it));
        try_join(set, expire).await.map(drop)
    }

    pub async fn read(&self) -> Result<Vec<RefusedClient>, BackendFailure> {
        let read = async |minute| {
            let key = self.minute_key(minute);
            self.router.query::<Vec<(u32, String)>>(&key, cmd("HGETALL").arg(&key)).await
        };
        // Another instance may be in the next minute already.
        let (first, last) = self.shared.controls.refused.minutes().into_inner();
        let lists = try_join_all((first..=last + 1).map(read)).await?.into_iter().flatten();
        let others: Vec<_> = lists.filter(|(instance, _)| *instance != self.instance).collect();
        Ok(others.iter().flat_map(|(_, list)| list.lines()).filter_map(parse).collect())
    }

    /// Minutes are named by Redis's clock, so that instances whose own clocks differ agree.
    fn minute_key(&self, minute: u64) -> String {
        let skew = (self.shared.skew_in_milliseconds() + 30_000).div_euclid(60_000);
        format!("{}refused.{}", self.router.root(), minute.saturating_add_signed(skew))
    }
}

fn parse(line: &str) -> Option<RefusedClient> {
    let mut words = line.splitn(3, ' ');
    let (refusals, key) = (words.next()?.parse().ok()?, words.next()?.to_owned());
    let plain = words.next().filter(|plain| !plain.is_empty()).map(Into::into);
    Some(RefusedClient { key, refusals, plain })
}

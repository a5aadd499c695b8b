//! Tells other instances whom this one has refused, and reads whom they have.
//!
//! Each minute has a hash, in which an instance keeps its own list. Writing a list again counts nothing
//! twice, so a call that fails is simply repeated.

use std::{sync::Arc, time::Duration};

use futures_util::future::{try_join, try_join_all};
use redis::cmd;
use tokio::time::sleep;

use super::{controls::SharedControls, transport::Router};
use crate::{
    error::BackendFailure,
    store::controls::{LIST_LIFETIME, RefusedClient},
};

const PAUSE: Duration = Duration::from_secs(1);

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
        let list = self.shared.controls.refused.list(minute);
        if list.is_empty() {
            return Ok(());
        }
        let (key, mut set, mut expire) = (self.minute_key(minute), cmd("HSET"), cmd("PEXPIRE"));
        set.arg(&key).arg(self.instance).arg(list);
        expire.arg(&key).arg(LIST_LIFETIME.as_secs() * 1000);
        let [set, expire] = [&set, &expire].map(|it| self.router.query::<()>(&key, it));
        try_join(set, expire).await.map(drop)
    }

    pub async fn read(&self) -> Result<Vec<RefusedClient>, BackendFailure> {
        let read = async |minute| {
            let key = self.minute_key(minute);
            self.router.query::<Vec<(u32, String)>>(&key, cmd("HGETALL").arg(&key)).await
        };
        let minutes = self.shared.controls.refused.minutes_elsewhere();
        let mut all = Vec::new();
        for (minute, lists) in minutes.clone().zip(try_join_all(minutes.map(read)).await?) {
            let others = lists.iter().filter(|(instance, _)| *instance != self.instance);
            let lines = others.flat_map(|(_, list)| list.lines());
            all.extend(lines.filter_map(|line| RefusedClient::parse(minute, line)));
        }
        Ok(all)
    }

    fn minute_key(&self, minute: u64) -> String {
        self.shared.controls.refused.key(self.router.root(), minute)
    }
}

//! The lists of refused clients in a storage. Each minute has a few keys, which the instances share out. A
//! line is an instance's id, and a line of its list.

use std::{fmt::Write as _, sync::Arc};

use super::{
    keyspace::{Keyspace, Values, expiry, text},
    update::Write,
};
use crate::{
    clock::nanos,
    error::BackendFailure,
    store::{
        controls::{Controls, LIST_LIFETIME, RefusedClient},
        remote::COMMAND_TIMEOUT,
    },
};

const KEYS_A_MINUTE: u32 = 8;

pub(super) struct RefusedLists {
    pub keyspace: Arc<Keyspace>,
    pub controls: Arc<Controls>,
    pub instance: u32,
}

impl RefusedLists {
    /// Stores this instance's lists that have changed. The same update reads the key `head`, which sorts
    /// before theirs, and this returns its value.
    pub async fn share(&self, head: String) -> Result<Option<Vec<u8>>, BackendFailure> {
        let (counts, own) = (&self.controls.refused, format!("{} ", self.instance));
        let unsent = counts.take_unsent();
        let lists =
            unsent.clone().map(|minute| (self.key(minute, self.instance), counts.list(minute)));
        let (keys, lists): (Vec<_>, Vec<_>) = lists.filter(|(_, list)| !list.is_empty()).unzip();
        let step = move |keys: &[String], now, values: Values<'_>| {
            let write = |((key, before), list): ((&String, &Option<_>), &String)| {
                let others = text(before.as_ref())
                    .split_inclusive('\n')
                    .filter(|line| !line.starts_with(&own));
                let mut value: String = others.collect();
                for line in list.lines() {
                    let _ = writeln!(value, "{own}{line}");
                }
                Write {
                    key: key.clone(),
                    value: value.into(),
                    expires: Some(expiry(now + nanos(LIST_LIFETIME))),
                }
            };
            let writes = keys.iter().zip(values).skip(1).zip(&lists).map(write);
            (writes.collect(), (now, values[0].clone()))
        };
        let result = self.keyspace.run([vec![head], keys].concat(), COMMAND_TIMEOUT, step).await;
        let (now, head) = result.inspect_err(|_| counts.mark_unsent(*unsent.start()))?;
        counts.note_stores_time(now / 1_000_000);
        Ok(head)
    }

    pub async fn read(&self) -> Result<Vec<RefusedClient>, BackendFailure> {
        let minutes = self.controls.refused.minutes_elsewhere();
        let first = *minutes.start();
        let keys =
            minutes.flat_map(|minute| (0..KEYS_A_MINUTE).map(move |part| self.key(minute, part)));
        let own = self.instance.to_string();
        let step = move |_: &[String], _, values: Values<'_>| {
            let mut all = Vec::new();
            for (minute, values) in (first..).zip(values.chunks(KEYS_A_MINUTE as usize)) {
                let lines = values.iter().flat_map(|value| text(value.as_ref()).lines());
                let others = lines
                    .filter_map(|line| line.split_once(' '))
                    .filter(|(instance, _)| *instance != own);
                all.extend(others.filter_map(|(_, line)| RefusedClient::parse(minute, line)));
            }
            (Vec::new(), all)
        };
        Ok(self.keyspace.run(keys.collect(), COMMAND_TIMEOUT, step).await?)
    }

    fn key(&self, minute: u64, instance: u32) -> String {
        format!(
            "{}.{}",
            self.controls.refused.key(&self.keyspace.root, minute),
            instance % KEYS_A_MINUTE
        )
    }
}

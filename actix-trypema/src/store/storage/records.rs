//! A batch of jobs, decided on the records that a storage has read.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{
    keyspace::{Values, expiry},
    update::Write,
};
use crate::{
    clock::Nanos,
    record::{Action, Config, Moment, OpenRecord, Operation, Record, Records, bytes, decide},
    store::remote::{ClientId, Order, Reply},
};

pub(super) type Replies = SmallVec<[Reply; 1]>;

pub(super) struct Batch {
    /// Each job's.
    orders: Vec<Arc<[Order]>>,
    /// The index of each client's key.
    places: HashMap<ClientId, usize>,
    config: Config,
}

struct Stored {
    record: Record,
    now: Moment,
    was_damaged: bool,
    must_save: bool,
}

/// The records of one job.
struct Opened<'a> {
    batch: &'a Batch,
    orders: &'a [Order],
    records: &'a mut [Stored],
}

impl Batch {
    /// Returns it with its keys, sorted.
    pub fn new(root: &str, config: Config, orders: Vec<Arc<[Order]>>) -> (Self, Vec<String>) {
        let mut places: HashMap<_, _> =
            orders.iter().flat_map(|it| &**it).map(|it| (it.client(), 0)).collect();
        let key = |(namespace, key): &ClientId| [root, namespace.key_text(key).as_str()].concat();
        let mut keys: Vec<_> = places.keys().map(|client| (key(client), *client)).collect();
        keys.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        places.extend(keys.iter().map(|(_, client)| *client).zip(0..));
        (Self { orders, places, config }, keys.into_iter().map(|(key, _)| key).collect())
    }

    /// Decides the jobs in their order.
    pub fn apply(
        &self,
        keys: &[String],
        unix: Nanos,
        values: Values<'_>,
    ) -> (Vec<Write>, Vec<Replies>) {
        let mut records: Vec<_> =
            values.iter().map(|value| Stored::read(value.as_deref(), unix)).collect();
        let replies = self
            .orders
            .iter()
            .map(|orders| Opened { batch: self, orders, records: &mut records }.decide());
        let replies = replies.collect();
        let changed = records.into_iter().zip(values).zip(keys);
        let writes =
            changed.filter_map(|((stored, before), key)| stored.write(key, before.as_deref()));
        (writes.collect(), replies)
    }
}

impl Stored {
    fn read(value: Option<&[u8]>, unix: Nanos) -> Self {
        let decoded = value.map(|value| bytes::decode(value, unix));
        let was_damaged = matches!(decoded, Some(None));
        let (record, now) =
            decoded.flatten().unwrap_or((Record::default(), Moment { steady: unix, unix }));
        Self { record, now, was_damaged, must_save: was_damaged }
    }

    /// `None` if nothing has changed.
    fn write(mut self, key: &str, before: Option<&[u8]>) -> Option<Write> {
        let value = bytes::encode(&mut self.record, self.now);
        let has_changed =
            before.map_or(!self.record.is_empty(), |before| bytes::differ(before, &value));
        let expires = bytes::expiry(&self.record, self.now).map(expiry);
        (has_changed || self.must_save).then(|| Write { key: key.into(), value, expires })
    }
}

impl Opened<'_> {
    fn decide(mut self) -> Replies {
        let mut replies: Replies = self.orders.iter().map(|_| Reply::default()).collect();
        let mut operations = SmallVec::<[Operation<'_>; 1]>::new();
        for (order, reply) in self.orders.iter().zip(&mut replies) {
            operations.push(order.operation(&mut reply.outcome));
        }
        decide(&mut self, &mut operations);
        drop(operations);
        for (index, reply) in replies.iter_mut().enumerate() {
            reply.time = self.with(index, |open| open.ticket());
            let is_touched = self.orders[index].action == Action::Touch;
            let stored = self.stored(index);
            stored.must_save |= is_touched;
            reply.was_damaged = std::mem::take(&mut stored.was_damaged);
        }
        replies
    }

    fn stored(&mut self, index: usize) -> &mut Stored {
        &mut self.records[self.batch.places[&self.orders[index].client()]]
    }
}

impl Records for Opened<'_> {
    fn with<T>(&mut self, index: usize, step: impl FnOnce(&mut OpenRecord<'_>) -> T) -> T {
        let config = &self.batch.config;
        let Stored { record, now, .. } = self.stored(index);
        step(&mut OpenRecord { record, now: *now, config, archive: None })
    }
}

//! Applies a request's operations in this process, all or nothing.

use std::sync::{
    Arc, Mutex, MutexGuard,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use smallvec::SmallVec;
use trypema::local::LocalRateLimiterProvider;

use super::{
    client::Client,
    series::Providers,
    sweeper,
    table::{Stripe, Table},
};
use crate::{
    key::{Namespace, StoredKey},
    limit::{RuleKind, Strategy},
    store::{
        controls::Controls,
        decision::Standing,
        operation::{Action, Moment, Operation, Pending, RulesId, Store},
        settings::Settings,
    },
    sync::{OnceArray, lock},
};

pub(in crate::store) struct LocalStore {
    pub(super) settings: Settings,
    controls: Arc<Controls>,
    /// By the namespace's index.
    pub(super) tables: OnceArray<Table>,
    pub(super) providers: Providers,
    /// Whether a provider has been handed out, and so must be told of each cost at once.
    pub(super) is_watched: AtomicBool,
}

impl LocalStore {
    pub fn new(settings: Settings) -> Arc<Self> {
        let (tables, providers, is_watched) = Default::default();
        let controls = Controls::new(&settings.clock);
        let store = Arc::new(Self { settings, controls, tables, providers, is_watched });
        if store.settings.cleanup {
            sweeper::register(&store);
        }
        store
    }

    /// The provider of the backend's own window, which is up to date from now on.
    pub(super) fn watch(&self) -> &Arc<LocalRateLimiterProvider> {
        if !self.is_watched.swap(true, SeqCst) {
            self.tables.values().for_each(|table| table.flush(self));
        }
        self.providers
            .get(&self.settings, RuleKind::sliding(self.settings.window.as_seconds()).seconds())
    }

    #[inline]
    pub(super) fn moment(&self, with_calendar: bool) -> Moment {
        let clock = &self.settings.clock;
        Moment { steady: clock.now(), unix: if with_calendar { clock.unix_time() } else { 0 } }
    }

    #[inline]
    fn table(&self, operation: &Operation) -> &Table {
        let namespace = operation.terms.namespace;
        self.tables.cell(namespace.index()).get_or_init(|| Table::new(namespace, &self.settings))
    }

    /// With no other operation to wait for, both steps of a spend take one look at the record.
    #[inline]
    fn apply_one(&self, operation: &mut Operation) {
        let table = self.table(operation);
        let mut stripe = lock(table.stripe(&operation.key));
        let now = self.moment(has_calendar(operation));
        table.visit(self, &mut stripe, now, operation, |client, operation| {
            let Action::Spend(spend) = operation.action else { return client.manage(operation) };
            let offered = client.judge(operation, spend.cost);
            if operation.decision.is_undecided() {
                client.charge(operation, spend, offered);
                client.grant_lease(operation);
            }
        });
    }

    #[inline(never)]
    fn apply_together(&self, operations: &mut [Operation]) {
        let mut locked = Locked::new(self, operations);
        let mut offered: SmallVec<[Option<usize>; 4]> = smallvec::smallvec![None; operations.len()];
        let mut is_vetoed = false;
        // A request that a hard limit refuses must not add to the load that others are shed by.
        for strategy in [Strategy::Absolute, Strategy::Suppressed] {
            for (operation, offered) in operations.iter_mut().zip(&mut offered) {
                if operation.terms.strategy != strategy
                    || (is_vetoed && strategy == Strategy::Suppressed)
                {
                    continue;
                }
                locked.visit(operation, |client, operation| match operation.action {
                    Action::Spend(spend) => *offered = client.judge(operation, spend.cost),
                    _ => client.manage(operation),
                });
                is_vetoed |= operation.vetoes();
            }
        }
        for (operation, offered) in operations.iter_mut().zip(offered) {
            match (operation.action, offered) {
                (Action::Spend(spend), _) if !is_vetoed && operation.decision.is_undecided() => {
                    locked.visit(operation, |client, it| client.charge(it, spend, offered));
                }
                (Action::Spend(spend), Some(index)) => {
                    locked.visit(operation, |client, it| {
                        client.uncount(&it.decision.quotas[index], spend.cost);
                    });
                }
                _ => {}
            }
        }
    }
}

impl Store for LocalStore {
    fn apply(&self, operations: &mut [Operation]) -> Vec<Pending> {
        match operations {
            [operation] => self.apply_one(operation),
            _ => self.apply_together(operations),
        }
        Vec::new()
    }

    fn spend_leased(
        &self,
        namespace: Namespace,
        key: &StoredKey,
        rules: RulesId,
        cost: u64,
    ) -> Option<Standing> {
        let stripe = self.tables.get(namespace.index())?.stripe(key);
        let now = self.settings.clock.now();
        lock(stripe).known(key)?.spend_leased(rules, cost, now)
    }

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn controls(&self) -> &Arc<Controls> {
        &self.controls
    }
}

/// The stripes of all of a request's clients.
struct Locked<'a> {
    store: &'a LocalStore,
    stripes: SmallVec<[(&'a Mutex<Stripe>, MutexGuard<'a, Stripe>); 4]>,
    now: Moment,
}

impl<'a> Locked<'a> {
    fn new(store: &'a LocalStore, operations: &[Operation]) -> Self {
        let mut stripes: SmallVec<[&Mutex<Stripe>; 4]> =
            operations.iter().map(|it| store.table(it).stripe(&it.key)).collect();
        // All threads lock in one order, so no two wait for each other.
        stripes.sort_unstable_by_key(|stripe| std::ptr::from_ref(*stripe));
        stripes.dedup_by_key(|stripe| std::ptr::from_ref(*stripe));
        let stripes = stripes.into_iter().map(|stripe| (stripe, lock(stripe))).collect();
        Self { store, stripes, now: store.moment(operations.iter().any(has_calendar)) }
    }

    fn visit(
        &mut self,
        operation: &mut Operation,
        action: impl FnOnce(&mut Client<'_>, &mut Operation),
    ) {
        let table = self.store.table(operation);
        let wanted = table.stripe(&operation.key);
        if let Some((_, stripe)) = self.stripes.iter_mut().find(|(it, _)| std::ptr::eq(*it, wanted))
        {
            table.visit(self.store, stripe, self.now, operation, action);
        }
    }
}

#[inline]
fn has_calendar(operation: &Operation) -> bool {
    operation.decision.quotas.iter().any(|quota| quota.rule.kind.is_calendar())
}

//! The jobs that wait for one server.
//!
//! Amendments go first, so that a decision sees all that was given back before it was asked for. For
//! the other jobs, namespaces take turns, and each keeps its order.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::job::{Class, Job};
use crate::key::Namespace;

/// How many jobs of one namespace may wait.
const MAX_WAITING: usize = 10_000;
/// Amendments have more room, as they are of requests that have already been admitted.
const MAX_AMENDMENTS: usize = 100_000;

#[derive(Default)]
pub struct Queue {
    amendments: VecDeque<Job>,
    lanes: HashMap<Namespace, VecDeque<Job>>,
    /// The namespaces that have jobs in their lane, the next in turn first.
    turns: VecDeque<Namespace>,
    len: usize,
}

/// The jobs that stay in the queue for now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pause {
    None,
    Amendments,
    /// Amendments, and the namespaces whose next job is billed.
    Billed,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn has_room_for(&self, job: &Job) -> bool {
        if goes_first(job) {
            return self.amendments.len() < MAX_AMENDMENTS;
        }
        self.len < MAX_WAITING
            || self.lanes.get(&job.namespace()).map_or(0, VecDeque::len) < MAX_WAITING
    }

    pub fn push(&mut self, job: Job) {
        self.len += 1;
        if goes_first(&job) {
            self.amendments.push_back(job);
            return;
        }
        let lane = self.lanes.entry(job.namespace()).or_default();
        if lane.is_empty() {
            self.turns.push_back(job.namespace());
        }
        lane.push_back(job);
    }

    /// For an amendment that has to be sent again.
    pub fn put_back(&mut self, job: Job) {
        self.len += 1;
        self.amendments.push_front(job);
    }

    pub fn is_ready(&self, pause: Pause) -> bool {
        (pause == Pause::None && !self.amendments.is_empty()) || self.next_turn(pause).is_some()
    }

    pub fn pop(&mut self, pause: Pause) -> Option<Job> {
        let amendment = if pause == Pause::None { self.amendments.pop_front() } else { None };
        let job = amendment.or_else(|| {
            let namespace = self.turns.remove(self.next_turn(pause)?)?;
            let lane = self.lanes.get_mut(&namespace)?;
            if lane.len() > 1 {
                self.turns.push_back(namespace);
            }
            lane.pop_front()
        })?;
        self.len -= 1;
        Some(job)
    }

    fn next_turn(&self, pause: Pause) -> Option<usize> {
        let is_billed = |namespace| self.lanes[namespace].front().is_some_and(Job::is_billed);
        self.turns.iter().position(|namespace| pause != Pause::Billed || !is_billed(namespace))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.amendments.iter().chain(self.turns.iter().flat_map(|it| &self.lanes[it]))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.amendments.iter_mut().chain(self.lanes.values_mut().flatten())
    }

    /// Takes out the jobs that `keep` does not hand back.
    pub fn retain(&mut self, keep: impl FnMut(Job) -> Option<Job>) {
        let mut before = std::mem::take(self);
        std::iter::from_fn(|| before.pop(Pause::None))
            .filter_map(keep)
            .for_each(|job| self.push(job));
    }
}

fn goes_first(job: &Job) -> bool {
    matches!(job.class, Class::Amendment | Class::Upkeep)
}

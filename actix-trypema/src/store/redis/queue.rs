//! The jobs that wait for one Redis server. Namespaces take turns, and each keeps its order.

use std::collections::VecDeque;

use super::job::Job;

/// How many jobs of one namespace may wait.
const MAX_WAITING: usize = 10_000;

#[derive(Default)]
pub(super) struct Queue {
    /// By namespace id.
    namespaces: Vec<VecDeque<Job>>,
    next_turn: usize,
    len: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Amendments have more room, as they are of requests that have already been admitted.
    pub fn has_room_for(&mut self, job: &Job) -> bool {
        self.jobs_like(job).len() < if job.is_amendment() { 2 * MAX_WAITING } else { MAX_WAITING }
    }

    pub fn push(&mut self, job: Job) {
        self.len += 1;
        self.jobs_like(&job).push_back(job);
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.len = self.len.checked_sub(1)?;
        loop {
            self.next_turn = (self.next_turn + 1) % self.namespaces.len();
            if let Some(job) = self.namespaces[self.next_turn].pop_front() {
                return Some(job);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Job> {
        self.namespaces.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.namespaces.iter_mut().flatten()
    }

    /// Takes out the jobs that `keep` does not hand back.
    pub fn retain(&mut self, mut keep: impl FnMut(Job) -> Option<Job>) {
        for jobs in &mut self.namespaces {
            *jobs = std::mem::take(jobs).into_iter().filter_map(&mut keep).collect();
        }
        self.len = self.iter().count();
    }

    fn jobs_like(&mut self, job: &Job) -> &mut VecDeque<Job> {
        let id = job.policy.namespace_id;
        if id >= self.namespaces.len() {
            self.namespaces.resize_with(id + 1, VecDeque::new);
        }
        &mut self.namespaces[id]
    }
}

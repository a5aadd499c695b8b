use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::backend::block::Block;

/// The blocked clients of one stripe.
#[derive(Default)]
pub(super) struct Blocks {
    /// Each block as it was when it started.
    started: HashMap<Box<str>, (Instant, Block)>,
    swept: Option<Instant>,
}

impl Blocks {
    pub fn get(&self, key: &str) -> Option<Block> {
        let (start, block) = self.started.get(key)?;
        Some(Block { wait: block.wait.checked_sub(start.elapsed())?, ..*block })
    }

    pub fn start(&mut self, key: &str, block: Block) {
        self.started.insert(key.into(), (Instant::now(), block));
    }

    pub fn remove(&mut self, key: &str) {
        self.started.remove(key);
    }

    /// Frees the blocks that have ended, at most once a second.
    pub fn sweep(&mut self) {
        let is_due = |swept: Instant| swept.elapsed() >= Duration::from_secs(1);
        if self.started.capacity() > 0 && self.swept.is_none_or(is_due) {
            let now = Instant::now();
            self.started.retain(|_, (start, block)| now < *start + block.wait);
            self.started.shrink_to(self.started.len() * 2);
            self.swept = Some(now);
        }
    }
}

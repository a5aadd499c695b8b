//! A client's credit, as the manual describes it.

use std::collections::BTreeSet;

/// The tick at which each unit of credit expires, soonest first.
pub type Units = Vec<u64>;

#[derive(Default)]
pub struct Credit {
    units: Units,
    ids: BTreeSet<u8>,
    pub granted: u64,
    pub spent: u64,
    pub expired: u64,
}

impl Credit {
    /// Returns whether the id is new.
    pub fn grant(&mut self, id: u8, amount: u64, expires: u64) -> bool {
        let is_new = self.ids.insert(id);
        if is_new {
            self.granted += amount;
            self.units.extend((0..amount).map(|_| expires));
            self.units.sort_unstable();
        }
        is_new
    }

    pub fn left(&self) -> u64 {
        self.units.len() as u64
    }

    pub fn draw(&mut self, amount: u64) -> Units {
        let amount = amount.min(self.left());
        self.spent += amount;
        self.units.drain(..amount as usize).collect()
    }

    pub fn give_back(&mut self, units: Units, now: u64) {
        self.spent -= units.len() as u64;
        self.units.extend(units);
        self.units.sort_unstable();
        self.expire(now);
    }

    pub fn expire(&mut self, now: u64) {
        self.expired += self.units.extract_if(.., |expires| *expires <= now).count() as u64;
    }
}

//! Which seat has which stored response. This only spares a search: one that is not known here is asked for at each seat.

use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;

use super::generations::Generations;
use crate::slots::SeatId;

const RESPONSES: usize = 50_000;

pub struct Stored {
    salt: RandomState,
    /// Each with its model.
    seats: Mutex<Generations<u64, (SeatId, String)>>,
}

impl Default for Stored {
    fn default() -> Self {
        Self { salt: RandomState::new(), seats: Mutex::new(Generations::new(RESPONSES)) }
    }
}

impl Stored {
    pub fn note(&self, project: &str, id: &str, seat: SeatId, model: &str) {
        self.seats.lock().extend([(self.salt.hash_one((project, id)), (seat, model.to_owned()))].into_iter());
    }

    pub fn find(&self, project: &str, id: &str) -> Option<(SeatId, String)> {
        self.seats.lock().get(&self.salt.hash_one((project, id))).cloned()
    }
}

//! Steps and checks that tests of several subjects share. There are no tests here.

pub mod by_hand;
pub mod changes;
pub mod conditions;
pub mod keys;
pub mod life_cycle;
pub mod waits;

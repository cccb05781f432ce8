//! Roles and the lock change hands promptly and without loss, and a stop that could not hand over says so.

mod failovers;
mod in_a_move;
mod stops;

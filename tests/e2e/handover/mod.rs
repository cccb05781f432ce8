//! A live primary gives up its role with no loss, on a stop or on request.

mod failovers;
mod in_a_move;
mod planned_stops;
mod reporting;
mod stalls;

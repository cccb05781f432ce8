//! The operator's view: load, sizes and balance, and one message for one cause.

mod causes;
mod sizes;

use crate::cli::json;

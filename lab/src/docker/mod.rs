//! The local Docker engine, and the removal of all that one run has made in it.

mod engine;
mod image;

pub use self::engine::{Engine, docker};
pub use self::image::Image;

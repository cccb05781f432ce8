//! S3, as the standard `AWS_*` variables describe it.

mod bucket;
mod parts;
mod transport;

pub use bucket::Bucket;
pub use parts::Parts;

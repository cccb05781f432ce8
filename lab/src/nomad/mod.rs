//! A Nomad that runs without privileges and stays on this machine, and the shipped job on it.

mod agents;
pub(crate) mod config;
mod deploy;
mod images;
mod job;
mod programs;
mod user;
mod volumes;

pub use self::agents::{Acls, Nomad};
pub use self::config::{HOST, ZONE};
pub use self::images::valkey as valkey_image;
pub use self::job::{Allocation, Job, Task, healthy, job_file};
pub(crate) use self::programs::open_folder;
pub(crate) use self::user::unprivileged;
pub(crate) use self::volumes::host_volumes;
pub use self::volumes::{VOLUME, VOLUMES};

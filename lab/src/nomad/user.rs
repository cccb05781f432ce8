//! The user that Nomad runs as.

use nix::unistd::{Gid, Uid};

pub(super) const NOBODY: u32 = 65_534;

/// The user and group that Nomad runs as. As root, a client would take over the machine's cgroups.
pub(crate) fn unprivileged() -> (u32, u32) {
    if Uid::effective().is_root() { (NOBODY, NOBODY) } else { (Uid::effective().as_raw(), Gid::effective().as_raw()) }
}

//! The host volumes that the lab's clients offer, one for each allocation index.

use std::os::unix::fs::chown;
use std::path::Path;

use anyhow::Result;

use super::programs::open_folder;
use super::user::unprivileged;

/// The value for the job's variable `volume`.
pub const VOLUME: &str = "data";
/// How many indexes have a volume.
pub const VOLUMES: usize = 12;

/// Makes a folder in `folder` for each index, and returns the blocks for a client that sees `folder` as `seen_as`. Each
/// holds a `lost+found`, as a fresh ext4 volume does.
pub(crate) fn host_volumes(folder: &Path, seen_as: &Path, indexes: impl Iterator<Item = usize>) -> Result<String> {
    let (mut blocks, (uid, gid)) = (String::new(), unprivileged());
    open_folder(folder)?;
    for index in indexes.map(|index| index.to_string()) {
        open_folder(&folder.join(&index))?;
        open_folder(&folder.join(&index).join("lost+found"))?;
        chown(folder.join(&index), Some(uid), Some(gid))?;
        blocks += &format!("host_volume \"{VOLUME}[{index}]\" {{\n path = {:?}\n}}\n", seen_as.join(&index));
    }
    Ok(blocks)
}

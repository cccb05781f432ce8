//! Whether the nodes let in a client that does not log in. The secret says that, not the job, so closing restarts nothing.

use anyhow::Result;

use super::site::Site;
use super::users::{self, CONFIG_USER};
use super::variables::Variables;
use crate::credentials::users::{DEFAULT_USER, UserRules, UsersFile};
use crate::nomad::Items;

/// The nodes are to get their first users. Those that run already have none, so the new ones must stay open beside them.
pub fn must_stay_open(site: &Site, next: &Variables) -> bool {
    let gets_users = next.has_secret("redis_conf") && (site.is_new() || !site.variables.has_secret("redis_conf"));
    gets_users && (next.flag("insecure") || site.is_running())
}

pub fn keep_open(items: &mut Items) -> Result<()> {
    // Only as this user can the agents close it again.
    users::add(items, CONFIG_USER, None)?;
    users::store(items, users::file_in(items)?.opened());
    Ok(())
}

pub fn close(items: &mut Items) -> Result<()> {
    let file = UsersFile::parse(&users::file_in(items)?.closed())?;
    // It keeps its rights because Redis replays the append-only file with them.
    let off = UserRules::of("off ~* &* +@all");
    users::store(items, if file.is_open() { file.with_user(DEFAULT_USER, Some(&off)) } else { file.closed() });
    Ok(())
}

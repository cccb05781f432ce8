//! What a restore makes of an earlier one that has not ended.

use anyhow::{Result, bail};

use crate::model::{Restore, Scope};

/// What to do when `fresh` is asked for and `earlier`, recorded at `key`, has not ended.
pub fn resumed(earlier: Restore, fresh: Restore, key: &str) -> Result<Restore> {
    let is_same = (&earlier.location, &earlier.id) == (&fresh.location, &fresh.id)
        || (earlier.id.is_some() && earlier.id == fresh.id);
    match (&earlier.scope, &fresh.scope) {
        (Scope::Lost(_), Scope::Lost(more)) if is_same && more.is_empty() => {
            Ok(Restore { location: fresh.location, ..earlier })
        }
        // Slots that are lost now may have been filled before.
        (Scope::Lost(slots), Scope::Lost(more)) if is_same => {
            Ok(Restore { scope: Scope::Lost(slots.union(more)), ..fresh })
        }
        (before, now) if is_same && before == now => Ok(Restore { location: fresh.location, ..earlier }),
        (Scope::Fill | Scope::Lost(_), Scope::Missing) if is_same => Ok(fresh),
        (_, Scope::Replace) => Ok(fresh),
        _ => bail!(
            "an earlier restore has not ended. Go on with `{}`, or give it up by deleting {key}",
            earlier.command()
        ),
    }
}

//! Makes keys, and checks where they are.

use anyhow::{Result, ensure};
use lab::{Cluster, eventually_within};

use crate::scenario::waits::SOON;

/// Makes keys in a slot, each with its name for a value.
pub async fn fill_slot(cluster: &Cluster, slot: u16, count: usize) -> Result<Vec<String>> {
    let keys: Vec<_> = (0..count).map(|number| format!("{}{number}", lab::redis::tag_of(slot))).collect();
    let writes: Vec<_> = keys.iter().map(|key| (key, redis::Cmd::set(key, key))).collect();
    cluster.client().pipeline(&writes).await?;
    Ok(keys)
}

/// Waits until a replica has as many keys as its primary, and returns that number.
pub async fn replicated(cluster: &Cluster, primary: usize, replica: usize) -> Result<usize> {
    eventually_within(SOON, "the replica to have the keys", async || {
        let keys = cluster[primary].redis.key_count().await?;
        ensure!(cluster[replica].redis.key_count().await? == keys, "it lacks some");
        Ok(keys)
    })
    .await
}

/// Fails unless a client finds each of those keys.
pub async fn ensure_served(cluster: &Cluster, keys: &[String]) -> Result<()> {
    let (mut client, mut missing) = (cluster.client(), 0);
    for key in keys {
        missing += usize::from(client.call::<Option<String>>(&["GET", key]).await?.as_ref() != Some(key));
    }
    ensure!(missing == 0, "{missing} of {} keys are missing", keys.len());
    Ok(())
}

//! Events in which a hasty repair would do more harm than Redis alone: attache waits, and says what it sees.

mod by_hand;
mod handovers;
mod memory;
mod neighbours;
mod only_copy;
mod promotions;
mod stale;
mod strangers;
mod unfit;
mod upgrades;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lab::wait::PATIENCE;
use lab::{Cluster, Condition, Redis, Shape, eventually, eventually_within, throughout};

/// Well past the lab's grace period.
const A_WHILE: Duration = Duration::from_secs(4);

/// For what takes a few seconds if it happens at all.
const SOON: Duration = Duration::from_secs(30);

/// Waits for `goal`, for no longer than [`SOON`].
async fn soon<T>(what: &str, goal: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(SOON, goal).await.with_context(|| format!("waited {SOON:?} for {what}"))?
}

/// Has agents adopt a cluster that was made by hand, and waits until it has converged.
async fn adopt(cluster: &mut Cluster, leader: usize, primaries: usize, replicas: usize) -> Result<Shape> {
    eventually("the nodes to agree", async || cluster.shape().await?.check(primaries, replicas)).await?;
    cluster.set_spec(primaries, replicas).await?;
    cluster.start_agents_led_by(leader).await?;
    for node in cluster.running() {
        cluster[node].agent().ready().await?;
    }
    cluster.converged().await
}

/// Waits until a replica has as many keys as its primary, and returns that number.
async fn replicated(cluster: &Cluster, primary: usize, replica: usize) -> Result<usize> {
    eventually_within(SOON, "the replica to have the keys", async || {
        let keys = cluster[primary].redis.key_count().await?;
        ensure!(cluster[replica].redis.key_count().await? == keys, "it lacks some");
        Ok(keys)
    })
    .await
}

async fn set_slot(node: &Redis, slot: u16, how: &[&str]) -> Result<()> {
    node.run(&[&["CLUSTER", "SETSLOT", &slot.to_string()], how].concat()).await
}

/// Marks a slot on both ends of a move.
async fn open_slot(source: &Redis, target: &Redis, slot: u16) -> Result<()> {
    set_slot(target, slot, &["IMPORTING", &source.id().await?]).await?;
    set_slot(source, slot, &["MIGRATING", &target.id().await?]).await
}

/// Makes keys in a slot, each with its name for a value.
async fn fill_slot(cluster: &Cluster, slot: u16, count: usize) -> Result<Vec<String>> {
    let keys: Vec<_> = (0..count).map(|number| format!("{}{number}", lab::redis::tag_of(slot))).collect();
    let writes: Vec<_> = keys.iter().map(|key| (key, redis::Cmd::set(key, key))).collect();
    cluster.client().pipeline(&writes).await?;
    Ok(keys)
}

/// Fails unless a client finds each of those keys.
async fn ensure_served(cluster: &Cluster, keys: &[String]) -> Result<()> {
    let (mut client, mut missing) = (cluster.client(), 0);
    for key in keys {
        missing += usize::from(client.call::<Option<String>>(&["GET", key]).await?.as_ref() != Some(key));
    }
    ensure!(missing == 0, "{missing} of {} keys are missing", keys.len());
    Ok(())
}

async fn migrate(source: &Redis, target: &Redis, keys: &[String]) -> Result<()> {
    let (port, keys) = (target.addr().port.to_string(), keys.iter().map(String::as_str).collect::<Vec<_>>());
    source.run(&[&["MIGRATE", "127.0.0.1", &port, "", "0", "5000", "KEYS"], keys.as_slice()].concat()).await
}

/// Waits for `goal`, and fails as soon as `check` does.
async fn meanwhile<T>(
    goal: impl Future<Output = Result<T>>,
    what: &str,
    check: impl AsyncFnMut() -> Result<()>,
) -> Result<T> {
    tokio::select! {
        reached = goal => reached,
        held = throughout(2 * PATIENCE, what, check) => held.and_then(|()| bail!("the wait never ended")),
    }
}

/// Waits for a condition with one of these reasons that passes `check`.
async fn condition_where(cluster: &Cluster, reasons: &[&str], check: impl Fn(&Condition) -> bool) -> Result<Condition> {
    eventually(&format!("the right condition among {reasons:?}"), async || {
        let status = cluster.status().await?;
        let is_right = |condition: &Condition| reasons.contains(&condition.reason.as_str()) && check(condition);
        status.conditions().into_iter().find(is_right).with_context(|| format!("the status is {status}"))
    })
    .await
}

/// The command that makes a node the primary, as a remedy gives it.
fn failover_command(cluster: &Cluster, node: usize) -> String {
    format!("attache failover {}", cluster[node].redis.addr())
}

/// How often some nodes have run each command that changes a role, a slot or the membership.
struct Changes(Vec<(usize, &'static str, u64)>);

impl Changes {
    const COMMANDS: [&str; 7] = [
        "cluster|failover",
        "cluster|replicate",
        "cluster|reset",
        "cluster|forget",
        "cluster|setslot",
        "cluster|addslots",
        "cluster|delslots",
    ];

    async fn so_far(cluster: &Cluster, nodes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut counts = Vec::new();
        for node in nodes {
            let calls = cluster[node].redis.calls().await?;
            counts.extend(Self::COMMANDS.map(|command| (node, command, calls.get(command).copied().unwrap_or(0))));
        }
        Ok(Self(counts))
    }

    async fn ensure_no_more(&self, cluster: &Cluster) -> Result<()> {
        let nodes = self.0.iter().step_by(Self::COMMANDS.len()).map(|(node, ..)| *node);
        for (before, now) in self.0.iter().zip(Self::so_far(cluster, nodes).await?.0) {
            ensure!(*before == now, "node {} was sent {}", now.0, now.1);
        }
        Ok(())
    }

    /// Waits for `goal`, and fails if the nodes are changed first.
    async fn none_until<T>(&self, cluster: &Cluster, goal: impl Future<Output = Result<T>>) -> Result<T> {
        meanwhile(goal, "nothing is changed", async || self.ensure_no_more(cluster).await).await
    }

    async fn none_for(&self, cluster: &Cluster, span: Duration) -> Result<()> {
        throughout(span, "nothing is changed", async || self.ensure_no_more(cluster).await).await
    }
}

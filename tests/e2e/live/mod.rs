//! Settings, users and certificates that change while the nodes run.

mod certificates;
mod settings;
mod users;

use std::fs;

use anyhow::{Result, ensure};
use lab::servers::checkout;
use lab::{Access, Cluster, Login, Server};

use crate::ATTACHE;

/// The users of `attache up`, whose passwords are the words in capitals.
fn shipped_users() -> Result<String> {
    Ok(fs::read_to_string(checkout().join("nomad/users.conf"))?)
}

/// A cluster with no nodes yet, whose servers include the file `users.conf`, and whose agents follow it.
async fn with_users(server: Server) -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let users = cluster.workspace().write("users.conf", shipped_users()? + "# revision 1\n")?;
    let password = cluster.workspace().write("password", "AGENT_PASSWORD")?;
    let flags = cluster.defaults.flags.set("--redis-username", "attache").set("--redis-password-file", password);
    flags.set("--redis-users-file", &users).set("--redis-config-user", "attache-config").set("--log-level", "trace");
    let redis = &mut cluster.defaults.redis;
    (redis.server, redis.users) = (server, Some(format!("include {users:?}")));
    redis.access = login("admin", "ADMIN_PASSWORD");
    Ok(cluster)
}

fn login(user: &str, password: &str) -> Access {
    Access { tls: None, login: Some(Login { user: user.into(), password: password.into() }) }
}

/// Fails unless the status, the page and the metrics all show that so many nodes lack a change.
async fn shown_behind(cluster: &Cluster, change: &str, nodes: usize) -> Result<()> {
    let leader = cluster[cluster.leader().await?].agent();
    let metric = leader.metric("attache_cluster_nodes_behind", &format!("change=\"{change}\"")).await?;
    ensure!(metric == Some(nodes as f64), "the metric is {metric:?}");
    for text in [cluster.attache(&["status"]).await?.success()?, leader.ok("/").await?] {
        ensure!(text.contains(&format!("behind on {change}")) == (nodes > 0), "{text}");
    }
    Ok(())
}

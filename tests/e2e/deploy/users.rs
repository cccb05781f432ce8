//! The users that `attache up` makes, on every supported server.

use std::fs;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use lab::servers::checkout;
use lab::{Access, Cluster, Login, Server};
use serde_json::Value;

use crate::ATTACHE;

#[tokio::test]
async fn every_server_loads_them_and_forms_grows_and_shrinks_under_them() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = Cluster::new(ATTACHE).await?;
        let password = cluster.workspace().write("password", "AGENT_PASSWORD")?;
        cluster.defaults.flags.set("--redis-username", "attache").set("--redis-password-file", password);
        let redis = &mut cluster.defaults.redis;
        (redis.server, redis.users) = (server, Some(fs::read_to_string(checkout().join("nomad/users.conf"))?));
        redis.access =
            Access { tls: None, login: Some(Login { user: "admin".into(), password: "ADMIN_PASSWORD".into() }) };
        cluster.resize(1, 1).await?;
        let dataset = cluster.load(200).await?;

        cluster.resize(2, 0).await?;
        cluster.resize(1, 1).await?;

        dataset.verify(&mut cluster.client()).await?;
        let history: Value = serde_json::from_str(&cluster.attache(&["history", "--json"]).await?.success()?)?;
        for event in history["events"].as_array().context("the history has no events")? {
            // On a busy machine a move stops for this, whatever the user may do.
            let was_slow = event["error"].as_str().is_some_and(|error| error.contains("take over a second to answer"));
            assert!(event["outcome"] != "failed" || was_slow, "{server}: {event}");
        }
        cluster.finish()
    };
    try_join_all([Server::Redis62, Server::Redis72, Server::Redis8, Server::Valkey9].map(run)).await.map(drop)
}

//! The nodes load their TLS files when those change.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::{Cluster, Identity, Pki, Server, Workload, eventually};

use super::{shown_behind, with_users};
use crate::scenario::conditions::said;

/// Fails unless every node presents this certificate.
async fn all_present(cluster: &Cluster, certificate: &str) -> Result<()> {
    for node in cluster.nodes() {
        node.redis.config.access.ensure_presented(node.redis.addr(), certificate).await?;
    }
    Ok(())
}

async fn expiry_is_warned_of(cluster: &Cluster, is_warned_of: bool) -> Result<()> {
    let doctor = cluster.attache(&["doctor"]).await?.stdout;
    ensure!(doctor.contains("is running out") == is_warned_of, "{doctor}");
    Ok(())
}

#[tokio::test]
async fn every_server_presents_a_renewed_certificate_and_one_of_a_new_authority() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = with_users(server).await?;
        let workspace = cluster.workspace().clone();
        let (first, second) = (Pki::new(&workspace)?, Pki::new(&workspace)?);
        let mut own = first.issue_lasting("redis", Duration::from_secs(3600))?;
        let (old_authority, certificate) = (fs::read_to_string(&own.ca_file)?, own.cert_file.clone());
        own.ca_file = workspace.write("trusted.pem", &old_authority)?;
        cluster.defaults.redis.access.tls = Some(own);
        cluster.resize(1, 1).await?;
        let (dataset, pids) = (cluster.load(200).await?, [0, 1].map(|node| cluster[node].redis.pid()));
        expiry_is_warned_of(&cluster, true).await?;

        first.issue("redis")?;
        let renewed = fs::read_to_string(&certificate)?;
        eventually("the renewed certificate", async || all_present(&cluster, &renewed).await).await?;
        eventually("the warning to end", async || expiry_is_warned_of(&cluster, false).await).await?;

        let new_authority = fs::read_to_string(second.issue("unused")?.ca_file)?;
        workspace.write("trusted.pem", old_authority + &new_authority)?;
        second.issue("redis")?;
        let reissued = fs::read_to_string(&certificate)?;
        eventually("the new authority's certificate", async || all_present(&cluster, &reissued).await).await?;
        workspace.write("trusted.pem", new_authority)?;

        // Each new node shakes hands with the agents, the cluster bus and the primary anew.
        cluster.resize(2, 1).await?;
        dataset.verify(&mut cluster.client()).await?;
        assert!(pids == [0, 1].map(|node| cluster[node].redis.pid()) && cluster.running().len() == 3);
        cluster.finish()
    };
    try_join_all(Server::ALL.map(run)).await.map(drop)
}

#[tokio::test]
async fn files_that_would_cut_a_node_off_are_not_loaded_and_its_own_certificate_is_the_one_that_is_judged() -> Result<()>
{
    let mut cluster = with_users(Server::Redis72).await?;
    let (ours, theirs) = (Pki::new(cluster.workspace())?, Pki::new(cluster.workspace())?);
    let (served, client) = (ours.issue_lasting("redis", Duration::from_secs(3600))?, ours.issue("client")?);
    let Identity { cert_file, key_file, .. } = &served;
    cluster.defaults.redis.extra.push(format!("tls-cert-file {cert_file:?}\ntls-key-file {key_file:?}"));
    cluster.defaults.redis.access.tls = Some(client);
    let replica = cluster.resize(1, 1).await?.shards[0].replicas[0];
    let (ledger, first) = (cluster.traffic(200, Workload::patient()).await?, fs::read_to_string(cert_file)?);

    theirs.issue("redis")?;
    said(&cluster, "warning", "node-behind", &["an earlier certificate is served", "A new authority"]).await?;
    eventually("them to be shown", async || shown_behind(&cluster, "certificate", 2).await).await?;
    all_present(&cluster, &first).await?;
    expiry_is_warned_of(&cluster, true).await?;
    cluster.fail_over_to(replica).await?.success()?;

    ours.issue("redis")?;
    eventually("the warning to end", async || expiry_is_warned_of(&cluster, false).await).await?;
    all_present(&cluster, &fs::read_to_string(cert_file)?).await?;
    eventually("none to be shown", async || shown_behind(&cluster, "certificate", 0).await).await?;
    ledger.verify().await?;
    cluster.finish()
}

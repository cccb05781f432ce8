//! Under `cluster-require-full-coverage no`, a node's `cluster_state` is ok though some slots are not served.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::redis::{SLOTS, tag_of};
use lab::{Cluster, Disk, eventually};

use crate::ATTACHE;

async fn cluster() -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.defaults.redis.extra.push("cluster-require-full-coverage no".into());
    Ok(cluster)
}

#[tokio::test]
async fn a_lost_shard_is_an_outage_of_its_slots_and_the_others_serve_and_stay_ready() -> Result<()> {
    let mut cluster = cluster().await?;
    let shape = cluster.form_led_by(0, 3, 0).await?;
    let dataset = cluster.load(200).await?;

    cluster[2].kill();

    cluster.condition("slots-unavailable").await?;
    eventually("a node's agent to see it by itself", async || {
        let own = cluster[1].agent().status().await?;
        ensure!(own["state_ok"] == true && own["node_sees"].to_string().contains("no working primary"), "{}", own.0);
        Ok(())
    })
    .await?;
    assert!(cluster.attache(&["status"]).await?.success()?.contains("outage"));
    let doctor = cluster.attache(&["doctor"]).await?;
    assert!(doctor.code == Some(1) && doctor.stdout.contains("slots-unavailable"), "{doctor:?}");
    cluster.start_agent(1)?;
    for node in [0, 1] {
        let slot = shape.shard_of(node)?.slots.first().copied().unwrap_or_default();
        cluster[node].redis.run(&["SET", &tag_of(slot), "served"]).await?;
        cluster[node].agent().ready().await?;
    }
    cluster[2].redis.restart(Disk::Kept).await?;
    cluster.start_agent(2)?;
    cluster.converged().await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_primary_is_not_ready_while_some_slot_has_no_owner() -> Result<()> {
    let mut cluster = cluster().await?;
    cluster.resize(1, 0).await?;
    let last = (SLOTS - 1).to_string();
    cluster[0].agent().stop().await?;
    cluster[0].redis.run(&["CLUSTER", "DELSLOTS", &last]).await?;

    cluster.start_agent(0)?;

    eventually("/ready to name the slots", async || {
        let (code, why) = cluster[0].agent().get("/ready").await?;
        ensure!(code == 503 && why.contains("an owner for every slot"), "{code} {why}");
        Ok(())
    })
    .await?;
    assert_eq!(cluster[0].redis.cluster_info("cluster_state").await?, "ok");
    cluster[0].redis.run(&["CLUSTER", "ADDSLOTS", &last]).await?;
    cluster[0].agent().ready().await?;
    cluster.finish()
}

//! A stop at the worst instant: the agent or the heir stalls, Redis is slow, or the heir refuses a part of its orders.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, Ledger, Signal, Tap, Trap, Workload, eventually, throughout};

use crate::ATTACHE;
use crate::scenario::by_hand::{adopt, migrate, open_slot};
use crate::scenario::keys::{ensure_served, fill_slot, replicated};
use crate::scenario::waits::soon;

/// A cluster in which node 0 has the one replica, which is the last node and stands behind a tap.
async fn with_a_tapped_heir(primaries: usize) -> Result<(Cluster, Tap)> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--stop-timeout", "60s");
    cluster.form_by_hand(primaries, 1).await?;
    let tap = cluster.tap(primaries).await?;
    adopt(&mut cluster, primaries, primaries, 1).await?;
    Ok((cluster, tap))
}

async fn traffic_to_node_0(cluster: &Cluster) -> Result<Ledger> {
    cluster.traffic(0, Workload { slot: Some(0), ..Workload::default() }).await
}

async fn ensure_handed_over(cluster: &Cluster, heir: usize) -> Result<()> {
    let status = cluster[0].agent().exited().await?;
    ensure!(status.success(), "told to stop, the agent ended with {status}");
    let shape = cluster.shape().await?;
    ensure!(shape.owner(0)?.primary == heir && !shape.primaries().contains(&0), "it did not hand over:\n{shape}");
    Ok(())
}

#[tokio::test]
async fn an_agent_that_stalls_past_its_hold_just_before_the_takeover_starts_over() -> Result<()> {
    let (cluster, tap) = with_a_tapped_heir(1).await?;
    let ledger = traffic_to_node_0(&cluster).await?;
    cluster.consul.kill();

    // The last question to the heir of a primary with the highest epoch, under the long hold.
    let stalled = tap.set("BUMPEPOCH", Trap::FreezeAtReply(cluster[0].agent().pid()));
    cluster[0].agent().signal(Signal::SIGTERM);
    soon("the agent to stall", stalled).await?;
    // The hold runs out. The heir then applies nothing, so that it lacks what the primary takes from here on.
    ledger.progress().await?;
    assert_eq!(cluster[1].redis.times_called("cluster|failover").await?, 0, "the agent stalled too late");
    cluster[1].redis.run(&["CLIENT", "PAUSE", "3000", "WRITE"]).await?;
    ledger.progress().await?;
    cluster[0].agent().resume();

    ensure_handed_over(&cluster, 1).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn an_heir_that_wakes_with_its_takeover_unread_costs_no_write_that_the_primary_took_meanwhile() -> Result<()> {
    let (cluster, tap) = with_a_tapped_heir(3).await?;
    let (heir, ledger) = (cluster[3].redis.id().await?, traffic_to_node_0(&cluster).await?);
    cluster.consul.kill();

    let frozen = tap.set("TAKEOVER", Trap::FreezeBefore(cluster[3].redis.pid()));
    cluster[0].agent().signal(Signal::SIGTERM);
    soon("the heir to freeze", frozen).await?;
    eventually("the heir to be marked failed", async || {
        ensure!(cluster[0].redis.view().await?.row(&heir).is_none_or(|row| row.is("fail")), "it is not");
        Ok(())
    })
    .await?;
    soon("the primary to take writes again", ledger.progress()).await?;
    cluster[3].redis.resume();

    ensure_handed_over(&cluster, 3).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn an_heir_is_held_as_it_takes_over_and_let_serve_though_its_primary_has_frozen() -> Result<()> {
    let (cluster, tap) = with_a_tapped_heir(1).await?;
    cluster.consul.kill();

    let frozen = tap.set("TAKEOVER", Trap::FreezeBefore(cluster[0].redis.pid()));
    cluster[0].agent().signal(Signal::SIGTERM);
    soon("the primary to freeze", frozen).await?;
    let heir = &cluster[1].redis;
    eventually("the heir to take over", async || {
        ensure!(heir.info("replication").await?["role"] == "master", "it has not");
        Ok(())
    })
    .await?;
    // The agent asks the primary, and lets the heir serve only once that has failed to answer.
    assert_eq!(heir.times_called("client|pause").await?, 1);
    eventually("the heir to take a write", async || heir.run(&["SET", "key", "value"]).await).await?;
    assert_eq!(heir.times_called("client|unpause").await?, 1, "its hold was left to run out");
    cluster[0].redis.resume();

    ensure_handed_over(&cluster, 1).await?;
    assert_eq!(heir.call::<String>(&["GET", "key"]).await?, "value");
    cluster.finish()
}

#[tokio::test]
async fn an_agent_that_is_stopped_before_its_slow_node_has_first_answered_hands_over() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(1, 1, 1).await?;
    cluster.disable_redis_failover().await?;
    let dataset = cluster.load(200).await?;
    cluster[0].agent().kill();
    cluster.end_session(0).await?;

    cluster[0].redis.pause();
    cluster.start_agent(0)?;
    eventually("the agent to listen", async || cluster[0].agent().get("/ready").await).await?;
    cluster[0].agent().signal(Signal::SIGTERM);
    throughout(Duration::from_secs(1), "the agent waits for its node", async || cluster[0].agent().ensure_alive())
        .await?;
    cluster[0].redis.resume();

    ensure_handed_over(&cluster, 1).await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_mark_that_the_heir_refuses_is_set_after_all_or_the_stop_fails() -> Result<()> {
    let (cluster, tap) = with_a_tapped_heir(2).await?;
    let (source, target, heir) = (&cluster[0].redis, &cluster[1].redis, &cluster[2].redis);
    let keys = fill_slot(&cluster, 7, 20).await?;
    // No leader closes the slot.
    cluster.attache(&["pause"]).await?.success()?;
    cluster.consul.kill();
    open_slot(source, target, 7).await?;
    migrate(source, target, &keys[..10]).await?;
    replicated(&cluster, 0, 2).await?;

    // The heir is asked, once, to mark the slot for a node that it does not know.
    let target_id = target.id().await?;
    let refused = tap.set("TAKEOVER", Trap::Replace(target_id.clone(), "0".repeat(target_id.len())));
    cluster[0].agent().signal(Signal::SIGTERM);
    soon("the takeover", refused).await?;

    let status = cluster[0].agent().exited().await?;
    if status.code() != Some(1) {
        ensure!(status.success(), "the agent ended with {status}");
        let marks = heir.view().await?.myself().open_slots.clone();
        ensure!(marks == [format!("[7->-{target_id}]")], "the agent exited with 0, and the heir's marks are {marks:?}");
        ensure_served(&cluster, &keys).await?;
    }
    cluster.finish()
}

#[tokio::test]
async fn a_valkey_heir_that_lacks_the_marks_is_given_them_under_a_hold_of_its_own() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(1, 2, 0).await?;
    let keys = fill_slot(&cluster, 7, 20).await?;
    // No leader closes the slot.
    cluster.attache(&["pause"]).await?.success()?;
    cluster.consul.kill();
    open_slot(&cluster[0].redis, &cluster[1].redis, 7).await?;
    migrate(&cluster[0].redis, &cluster[1].redis, &keys[..10]).await?;
    // As in an upgrade. Redis does not replicate its marks.
    cluster.defaults.redis.server = lab::Server::Valkey9;
    cluster.add_servers(1).await?;
    let heir = &cluster[2].redis;
    for primary in [0, 1] {
        heir.meet(&cluster[primary].redis).await?;
    }
    cluster.replicate_by_hand(2, 0).await?;
    replicated(&cluster, 0, 2).await?;
    assert!(heir.view().await?.myself().open_slots.is_empty());

    cluster[0].agent().signal(Signal::SIGTERM);

    assert!(cluster[0].agent().exited().await?.success());
    assert_eq!(heir.view().await?.myself().open_slots, [format!("[7->-{}]", cluster[1].redis.id().await?)]);
    assert_ne!(heir.times_called("client|pause").await?, 0);
    ensure_served(&cluster, &keys).await?;
    cluster.finish()
}

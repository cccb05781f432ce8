//! The shipped job on real Nomad, through each change that the scheduler can bring.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::nomad::{Allocation, HOST, Job, VOLUME, ZONE, healthy};
use lab::{Access, Dataset, Disk, Ledger, Login, Pki, Shape, Workload, eventually, throughout};
use serde_json::json;

use crate::ATTACHE;

/// A running job, with data in it and clients at work.
struct Scene {
    ledger: Ledger,
    job: Job,
    dataset: Dataset,
    shape: Shape,
    allocations: Vec<Allocation>,
}

impl Scene {
    async fn new(primaries: usize, replicas: usize) -> Result<Self> {
        Self::of(Job::new("cache", ATTACHE).await?, primaries, replicas).await
    }

    /// With a node timeout that no restart lasts, so that a change of primary is attache's doing. The disks are sticky,
    /// since a node that did not come back would be forgotten only after that timeout.
    async fn without_redis_failover(primaries: usize, replicas: usize) -> Result<Self> {
        let mut job = Job::new("cache", ATTACHE).await?;
        job.variables.insert("redis_config", json!(["cluster-node-timeout 60000"]).to_string());
        job.variables.insert("sticky_disk", "true".into());
        Self::of(job, primaries, replicas).await
    }

    async fn of(mut job: Job, primaries: usize, replicas: usize) -> Result<Self> {
        let shape = job.resize(primaries, replicas).await?;
        let dataset = Dataset::new(2_000);
        dataset.load(&mut job.client()).await?;
        let ledger = Ledger::start(job.client(), Workload::default());
        ledger.progress().await?;
        Ok(Self { allocations: job.allocations().await?, ledger, job, dataset, shape })
    }

    /// Fails if a key or an acknowledged write is lost.
    async fn finish(self) -> Result<()> {
        self.ledger.verify().await?;
        self.dataset.verify(&mut self.job.client()).await?;
        self.job.finish()
    }
}

#[tokio::test]
async fn growing_and_shrinking_keep_every_old_allocation_and_its_processes() -> Result<()> {
    let mut scene = Scene::new(3, 3).await?;
    scene.job.resize(4, 4).await?;
    assert_eq!(scene.job.allocations().await?[..6], scene.allocations);

    let operator = &scene.job.operator;
    let members = operator.consul.json(&format!("kv/{}?keys", operator.key("attache/members/"))).await?;
    let members: Vec<String> = serde_json::from_value(members)?;
    assert_eq!(members.len(), 8);
    for key in members {
        let member = operator.consul.json(&format!("kv/{key}?raw")).await?;
        assert_eq!((&member["host"], &member["zone"]), (&json!(HOST), &json!(ZONE)), "{member}");
    }

    scene.job.resize(3, 3).await?;
    assert_eq!(scene.job.allocations().await?, scene.allocations);
    scene.finish().await
}

#[tokio::test]
async fn a_rolling_update_hands_every_primary_over_and_moves_no_slot() -> Result<()> {
    let mut scene = Scene::without_redis_failover(2, 2).await?;
    let after = scene.job.roll(2, 2).await?;

    for (old, new) in scene.allocations.iter().zip(scene.job.allocations().await?) {
        assert_ne!(old.id, new.id, "allocation {} was not replaced", old.index);
        let id = |shape: &Shape| anyhow::Ok(shape.view(old.index)?.myself().id.clone());
        assert_eq!(id(&scene.shape)?, id(&after)?, "node {} did not keep its sticky disk", old.index);
    }
    assert_eq!(after.slot_layout(), scene.shape.slot_layout());
    for (old, new) in scene.shape.shards.iter().zip(&after.shards) {
        let (was, is) = (scene.shape.view(old.primary)?.myself().epoch, after.view(new.primary)?.myself().epoch);
        assert!(is > was, "the shard of node {} never elected another primary", old.primary);
    }
    scene.finish().await
}

#[tokio::test]
async fn alloc_stop_hands_a_primary_over_and_its_replacement_becomes_the_replica() -> Result<()> {
    let scene = Scene::without_redis_failover(2, 2).await?;
    let shard = &scene.shape.shards[0];
    let stopped = &scene.allocations[shard.primary].id;
    scene.job.nomad.cli(&["alloc", "stop", "-detach", stopped]).await?.success()?;
    eventually("the allocation to be replaced", async || {
        ensure!(scene.job.allocations().await?.iter().all(|allocation| allocation.id != *stopped), "it still runs");
        Ok(())
    })
    .await?;

    let after = scene.job.converged_to(2, 2).await?;
    assert_eq!((after.shards[0].primary, &after.shards[0].replicas), (shard.replicas[0], &vec![shard.primary]));
    scene.finish().await
}

#[tokio::test]
async fn on_volumes_every_key_outlives_the_job() -> Result<()> {
    let mut job = Job::new("cache", ATTACHE).await?;
    job.variables.extend([("volume", VOLUME.into()), ("volume_dir", job.nomad.volume_dir().display().to_string())]);
    let (before, dataset) = (job.resize(2, 1).await?, Dataset::new(2_000));
    dataset.load(&mut job.client()).await?;

    job.stop().await?;
    job.run(3).await?;

    assert_eq!(job.converged_to(2, 1).await?.slot_layout(), before.slot_layout());
    dataset.verify(&mut job.client()).await?;
    job.finish()
}

#[tokio::test]
async fn a_consul_outage_restarts_no_allocation() -> Result<()> {
    let scene = Scene::new(2, 1).await?;
    let (job, consul) = (&scene.job, &scene.job.operator.consul);
    let untouched = async || {
        let allocations = job.allocations().await?;
        ensure!(allocations == scene.allocations, "{:?} became {allocations:?}", scene.allocations);
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(())
    };

    consul.kill();
    // Longer than any session can outlive its last renewal.
    throughout(Duration::from_secs(25), "the allocations run on", untouched).await?;
    scene.ledger.progress().await?;
    consul.restart(Disk::Kept).await?;
    job.operator.attache(&["wait", "--stable", "3s", "--timeout", "80s"]).await?.success()?;
    eventually("every agent's checks to pass", async || {
        ensure!(healthy(consul, "cache-agent").await?.len() == 3, "some fail");
        Ok(())
    })
    .await?;
    untouched().await?;
    scene.finish().await
}

#[tokio::test]
async fn secrets_in_a_nomad_variable_turn_on_tls_and_passwords() -> Result<()> {
    let mut job = Job::new("cache", ATTACHE).await?;
    let identity = Pki::new(job.operator.workspace())?.issue("redis")?;
    let users = "user default off\nuser attache on >sesame ~* &* +@all\nmasteruser attache\nmasterauth sesame\n";
    let items = json!({
        "redis_conf": users,
        "redis_password": "sesame",
        "redis_ca": fs::read_to_string(&identity.ca_file)?,
        "redis_cert": fs::read_to_string(&identity.cert_file)?,
        "redis_key": fs::read_to_string(&identity.key_file)?,
    });
    let names: Vec<_> = items.as_object().context("an object")?.keys().collect();
    job.variables.insert("secrets", json!(names).to_string());
    job.variables.remove("insecure");
    job.variables.insert("role_services", "true".into());
    let file = job.operator.workspace().write("variable.json", json!({ "Items": items }).to_string())?;
    job.nomad.cli(&["var", "put", "nomad/jobs/cache", &format!("@{}", file.display())]).await?.success()?;
    let login = Login { user: "attache".into(), password: "sesame".into() };
    job.access = Access { tls: Some(identity.clone()), login: Some(login) };

    let scene = Scene::of(job, 1, 1).await?;
    let shard = &scene.shape.shards[0];
    let (primary, replica) = (&scene.allocations[shard.primary].addr, &scene.allocations[shard.replicas[0]].addr);
    let refusal = Access { tls: Some(identity), login: None }.call::<String>(primary, &["PING"]).await.unwrap_err();
    assert!(format!("{refusal:#}").contains("NOAUTH"), "{refusal:#}");
    assert!(!scene.job.nomad.json("job/cache").await?.to_string().contains("sesame"));

    for (service, addr) in [("cache-primary", primary), ("cache-replica", replica)] {
        eventually(&format!("{service} to list its node alone"), async || {
            let listed = healthy(&scene.job.operator.consul, service).await?;
            ensure!(listed == [addr.clone()], "it lists {listed:?}");
            Ok(())
        })
        .await?;
    }
    scene.finish().await
}

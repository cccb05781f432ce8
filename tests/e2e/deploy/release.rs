//! A cluster of the release before, open and without volumes, under the steps of CHANGELOG.md. `make upgrade-check`
//! names a folder with that release's own binary and job file in `RELEASE`; otherwise the job is a fixture of its
//! shape, and the binary is the one under test.

use std::path::PathBuf;

use anyhow::Result;
use lab::nomad::job_file;
use lab::servers::checkout;
use lab::{Dataset, Ledger, Workload};

use super::{refused, site, state, turns_strangers_away};

#[tokio::test]
async fn it_goes_on_as_it_is_and_gets_volumes_and_passwords_only_when_asked() -> Result<()> {
    let mut job = site(2).await?;
    let release = std::env::var_os("RELEASE").map(PathBuf::from);
    job.variables.retain(|name, _| !["insecure", "ephemeral", "steer"].contains(name));
    job.variables.insert("redis_memory_mb", "100".into());
    job.file = release.as_ref().map_or(checkout().join("tests/e2e/fixtures/release.nomad.hcl"), |folder| {
        folder.join("source/nomad/redis.nomad.hcl")
    });
    if let Some(folder) = &release {
        job.variables.insert(
            "attache_command",
            job.nomad.add_program("released", &folder.join("attache"))?.display().to_string(),
        );
    }
    job.resize(1, 0).await?;
    let dataset = Dataset::new(2_000);
    dataset.load(&mut job.client()).await?;
    let anonymous = Ledger::start(job.client(), Workload::patient()).covering(dataset);

    let before = state(&job).await?;
    job.file = job_file();
    assert!(job.run(1).await.is_err_and(|error| format!("{error:#}").contains("attache up")));
    refused(&job, &["up"], "not every shard has a replica").await?;
    refused(&job, &["down"], "a stop loses every key").await?;
    assert_eq!(state(&job).await?, before);

    job.operator.set_spec(1, 1).await?;
    job.nomad.cli(&["job", "scale", "cache", "node", "2"]).await?.success()?;
    job.converged_to(1, 1).await?;
    let said = job.up(&["--var=attache_command=attache"]).await?;
    assert!(said.contains("replace 2 nodes") && said.contains("It lets anyone in"), "{said}");
    assert_eq!(job.operator.status().await?["nodes"][0]["memory"]["max"], 60 << 20);
    assert_eq!(job.nomad.volumes().await?, []);
    let doctor = job.attache(&["doctor"]).await?.text();
    assert!(doctor.contains("--var insecure=false") && doctor.contains("--var ephemeral=false"), "{doctor}");

    // Onto volumes, and with users for the clients to move to.
    job.up(&["--var=ephemeral=false", r#"--var=secrets=["redis_conf"]"#]).await?;
    job.spread_over(2, 1, 1).await?;
    anonymous.verify().await?;
    job.log_in().await?;
    let named = Ledger::start(job.client(), Workload::patient()).covering(dataset);
    let before = job.allocations().await?;
    let said = job.up(&["--var=insecure=false"]).await?;
    assert!(said.contains("replace no node") && said.contains("turn away every client"), "{said}");
    assert_eq!(job.allocations().await?, before);
    named.verify().await?;
    turns_strangers_away(&job).await?;

    job.attache(&["down"]).await?.success()?;
    job.up(&["--tls"]).await?;
    job.log_in().await?;
    dataset.verify(&mut job.client()).await?;
    job.finish()
}

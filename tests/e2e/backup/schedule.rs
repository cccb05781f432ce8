//! The periodic job, on a real Nomad.

use anyhow::{Result, ensure};
use lab::nomad::Job;
use lab::{Dataset, S3, eventually};
use serde_json::json;

use super::listed;
use crate::ATTACHE;

#[tokio::test]
async fn the_periodic_job_backs_up_to_s3_with_its_secrets() -> Result<()> {
    let mut job = Job::new("cache", ATTACHE).await?;
    let s3 = S3::start(job.operator.workspace()).await?;
    job.resize(1, 0).await?;
    Dataset::new(100).load(&mut job.client()).await?;
    let ([endpoint, (_, id), (_, key)], url) = (s3.variables(), format!("s3://{}/cache", S3::BUCKET));
    let secrets = [format!("aws_access_key_id={id}\n"), format!("aws_secret_access_key={key}")];
    job.nomad
        .cli(&["var", "put", "-out=none", "nomad/jobs/cache-backup", &secrets[0], &secrets[1]])
        .await?
        .success()?;
    let variables = [
        "cluster=cache".to_owned(),
        format!("to={url}"),
        format!("consul_addr={}", job.operator.consul.url()),
        format!("env={}", json!({ endpoint.0: endpoint.1 })),
        r#"secrets=["aws_access_key_id", "aws_secret_access_key"]"#.to_owned(),
    ];
    let arguments = |verb: &str, more: &[&str]| {
        let variables =
            variables.iter().map(String::as_str).chain(more.iter().copied()).map(|one| format!("-var={one}"));
        let file = lab::servers::checkout().join("nomad/backup.nomad.hcl").display().to_string();
        ["job".to_owned(), verb.to_owned()].into_iter().chain(variables).chain([file]).collect::<Vec<_>>()
    };
    job.nomad.cli(&arguments("validate", &["driver=docker", "volume=backups"])).await?.success()?;
    job.nomad.cli(&arguments("run", &[])).await?.success()?;

    job.nomad.cli(&["job", "periodic", "force", "-detach", "cache-backup"]).await?.success()?;

    eventually("the status to name the backup", async || {
        ensure!(job.operator.status().await?["last_backup"]["location"] == url);
        Ok(())
    })
    .await?;
    s3.configure(&mut job.operator.consul_flags);
    assert_eq!(listed(&job.operator, &url, &["--verify"]).await?.1[0]["verified_keys"], 100);
    job.finish()
}

//! S3 as it is found: in another region, under Object Lock, behind a bad link, and with other things in the bucket.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, Dataset, Impairment, Output, Proxy, S3, eventually, process};

use super::{assert_ends, assert_fails, back_up, flush, listed, run, start};
use crate::ATTACHE;

/// Runs a command that reaches the store through a proxy.
async fn through(cluster: &Cluster, s3: &S3, impairment: Impairment, args: &[&str]) -> Result<Output> {
    let (proxy, mut command) = (Proxy::with(s3.addr.clone(), impairment).await?, cluster.command_with_server(args)?);
    command.env("AWS_ENDPOINT_URL", format!("http://{}", proxy.addr())).env("AWS_TIMEOUT", "1s");
    process::run(command).await
}

/// S3 takes no data without a checksum into a bucket with Object Lock, which MinIO does not insist on.
fn demand_checksums(request: &str) -> Option<&'static str> {
    let is_bare = request.starts_with("PUT /") && !request.contains("x-amz-checksum-sha256");
    is_bare.then_some("HTTP/1.1 400 Bad Request\r\ncontent-length: 11\r\nconnection: close\r\n\r\nno checksum")
}

fn fail_two_manifests(request: &str) -> Option<&'static str> {
    match request.split(' ').nth(1)?.strip_suffix("T000000.000Z/manifest.json")? {
        path if path.ends_with("01") => {
            Some("HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        }
        _ => Some("HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"),
    }
}

/// The first two tries to send a part are met with a hang-up and with an error.
fn fail_at_first(request: &str) -> Option<&'static str> {
    static TRIES: AtomicU8 = AtomicU8::new(0);
    let tries = request.starts_with("PUT /").then(|| TRIES.fetch_add(1, Ordering::Relaxed))?;
    ["", "HTTP/1.1 503 Slow Down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"].get(usize::from(tries)).copied()
}

#[tokio::test]
async fn a_bucket_in_another_region_under_object_lock_and_behind_a_bad_link_works() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let s3 = S3::start_in(cluster.workspace(), "eu-north-1").await?;
    cluster.resize(1, 0).await?;
    // No AWS_REGION is given, and a job's template leaves variables empty.
    s3.configure(cluster.consul_flags.env("AWS_SESSION_TOKEN", "").env("AWS_ENDPOINT_URL_S3", ""));
    let small = cluster.load(50).await?;
    cluster[0].redis.run(&["SAVE"]).await?;
    let dump = std::fs::read(cluster[0].redis.folder().join("dump.rdb"))?;

    s3.make_locked_bucket("locked").await?;
    let strict = Impairment { answer: Some(demand_checksums), ..Impairment::default() };
    for _ in 0..2 {
        through(&cluster, &s3, strict, &["backup", "--to", "s3://locked/cache", "--keep", "1"]).await?.success()?;
    }
    let (code, backups) = listed(&cluster, "s3://locked/cache", &["--verify"]).await?;
    assert_eq!((code, backups.len()), (Some(0), 1));
    cluster.consul_flags.env("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required");
    assert_fails(&through(&cluster, &s3, strict, &["backup", "--to", "s3://locked/cache"]).await?, &["no checksum"]);
    cluster.consul_flags.env("AWS_REQUEST_CHECKSUM_CALCULATION", "");

    let url = format!("s3://{}/cache", S3::BUCKET);
    for name in
        ["DUMP.RDB", "cache-20200101T000000.000Z/manifest.json", "cache-20200102T000000.000Z/manifest.json", "a%09b"]
    {
        s3.put(&format!("{}/cache/{name}", S3::BUCKET), dump.clone()).await?;
    }
    for from in [format!("{url}/DUMP.RDB"), url.clone()] {
        flush(&cluster).await?;
        let restored = run(&cluster, &["restore", "--from", &from]).await?;
        match from == url {
            // Backups are meant before a stray dump, and a damaged one is not passed over.
            true => assert_fails(&restored, &["cache-20200102T000000.000Z", "damaged"]),
            false => small.verify(&mut cluster.client()).await?,
        }
    }
    small.load(&mut cluster.client()).await?;
    back_up(&cluster, &url, &[]).await?;
    let failing = Impairment { answer: Some(fail_two_manifests), ..Impairment::default() };
    let pruned = through(&cluster, &s3, failing, &["backup", "--to", &url, "--keep", "1"]).await?.success()?;
    assert_eq!(pruned.matches("Removed").count(), 1, "{pruned}");
    flush(&cluster).await?;
    through(&cluster, &s3, failing, &["restore", "--from", &url]).await?.success()?;
    small.verify(&mut cluster.client()).await?;

    // A part takes longer than AWS_TIMEOUT, and a download breaks off more often than a request is tried.
    let dataset = Dataset { keys: 600, value_size: 10_000 };
    dataset.load(&mut cluster.client()).await?;
    let (delay, url) = (Duration::from_millis(20), format!("s3://{}/large", S3::BUCKET));
    let slow =
        Impairment { delay, bytes_per_second: Some(2_000_000), answer: Some(fail_at_first), ..Impairment::default() };
    through(&cluster, &s3, slow, &["backup", "--to", &url]).await?.success()?;
    flush(&cluster).await?;
    let breaking = Impairment { breaks_after: Some(800_000), ..Impairment::default() };
    through(&cluster, &s3, breaking, &["restore", "--from", &url]).await?.success()?;
    dataset.verify(&mut cluster.client()).await?;

    // The store takes no part at all, until more have come than memory is kept for.
    static IS_STUCK: AtomicBool = AtomicBool::new(true);
    Dataset { keys: 6_800, value_size: 10_000 }.load(&mut cluster.client()).await?;
    let holds = |request: &str| request.starts_with("PUT /") && IS_STUCK.load(Ordering::Relaxed);
    let proxy = Proxy::with(s3.addr.clone(), Impairment { holds: Some(holds), ..Impairment::default() }).await?;
    cluster.consul_flags.env("AWS_ENDPOINT_URL", format!("http://{}", proxy.addr()));
    let (backup, temporary) =
        (start(&cluster, "stuck", &["backup", "--to", &url])?, cluster.workspace().folder("tmp")?);
    eventually("a part to wait on the disk", async || {
        let mut files = std::fs::read_dir(format!("/proc/{}/fd", backup.pid()))?.flatten();
        ensure!(files.any(|file| file.path().read_link().is_ok_and(|path| path.starts_with(&temporary))));
        Ok(())
    })
    .await?;
    IS_STUCK.store(false, Ordering::Relaxed);
    assert_ends(&backup, 0, &["6,800 keys"]).await?;
    let (code, backups) = listed(&cluster, &url, &["--verify"]).await?;
    assert_eq!((code, &backups[0]["verified_keys"]), (Some(0), &6_800.into()));
    cluster.finish()
}

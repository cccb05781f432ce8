//! What `--keep` removes and what it leaves, and which backup is then offered.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use lab::{Cluster, eventually};

use super::{assert_fails, back_up, flush, folder, key_count, listed, run};
use crate::ATTACHE;

fn id(backup: &Path) -> String {
    backup.file_name().unwrap_or_default().display().to_string()
}

/// The backups of a place, the newest first.
async fn left(cluster: &Cluster, folder: &str) -> Result<Vec<PathBuf>> {
    let backups = listed(cluster, folder, &[]).await?.1;
    Ok(backups.iter().map(|backup| Path::new(folder).join(backup["id"].as_str().unwrap_or_default())).collect())
}

/// Waits until `status` and `doctor` both tell of a fall in keys since this backup, or until neither tells of any.
async fn fall_is_told(cluster: &Cluster, since: Option<&Path>) -> Result<()> {
    eventually("status and doctor to tell of the keys", async || {
        for command in ["status", "doctor"] {
            let said = cluster.attache(&[command]).await?.stdout;
            let told = said.split("have fallen").nth(1);
            let is_right = since.map_or(told.is_none(), |since| told.is_some_and(|rest| rest.contains(&id(since))));
            ensure!(is_right, "{said}");
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn the_last_backup_before_a_wipe_or_a_new_forming_stays_and_is_offered() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let (dataset, folder) = (cluster.load(100).await?, folder(&cluster));
    // A backup of the first format has no identity. It is old, and nothing sets it apart from the next.
    let first = cluster.workspace().folder("my backups/cache-20260101T000000.000Z")?;
    for file in fs::read_dir(lab::servers::checkout().join("tests/fixtures/backup/v1"))?.flatten() {
        fs::copy(file.path(), first.join(file.file_name()))?;
    }
    let manifest = fs::read_to_string(first.join("manifest.json"))?;
    fs::write(first.join("manifest.json"), manifest.replace("1798537156372", "1767225600000"))?;
    let (good, _) = back_up(&cluster, &folder, &["--keep", "2"]).await?;
    assert_eq!(left(&cluster, &folder).await?, [good.clone(), first.clone()]);

    flush(&cluster).await?;
    fall_is_told(&cluster, Some(&good)).await?;
    back_up(&cluster, &folder, &["--keep", "1"]).await?;
    let (empty, said) = back_up(&cluster, &folder, &["--keep", "1"]).await?;
    assert!(said.contains("fallen from 100 to 0") && said.contains(&format!("Kept {}", id(&good))), "{said}");
    assert_eq!(left(&cluster, &folder).await?, [empty, good.clone()]);
    assert!(!first.exists());
    fall_is_told(&cluster, Some(&good)).await?;
    assert!(run(&cluster, &["restore", "--from", &folder]).await?.success()?.contains("Restored 100 keys"));
    dataset.verify(&mut cluster.client()).await?;
    fall_is_told(&cluster, None).await?;

    // With a few keys written since the wipe, either could be the one that is meant.
    flush(&cluster).await?;
    cluster.load(3).await?;
    let (thin, _) = back_up(&cluster, &folder, &["--keep", "1"]).await?;
    flush(&cluster).await?;
    let choice = [format!("--id {}", id(&good)), format!("--id {}", id(&thin))];
    assert_fails(&run(&cluster, &["restore", "--from", &folder]).await?, &[&choice[0], &choice[1]]);
    run(&cluster, &["restore", "--from", &folder, "--id", &id(&thin)]).await?.success()?;
    assert_eq!(key_count(&cluster).await?, 3);

    // Neither filling up again nor another cluster of the name, however full, undoes that.
    cluster.load(100).await?;
    let (full, _) = back_up(&cluster, &folder, &["--keep", "1"]).await?;
    let mut anew = Cluster::new(ATTACHE).await?;
    anew.resize(1, 0).await?;
    anew.load(100).await?;
    let (_, said) = back_up(&anew, &folder, &["--keep", "1"]).await?;
    assert!(said.contains("formed anew"), "{said}");
    let (latest, _) = back_up(&anew, &folder, &["--keep", "1"]).await?;
    assert_eq!(left(&cluster, &folder).await?, [latest, full, good]);
    anew.finish()?;
    cluster.finish()
}

#[tokio::test]
async fn a_bad_backup_a_stray_file_and_a_corrupt_record_affect_nothing_else() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let (dataset, folder) = (cluster.load(10).await?, folder(&cluster));
    let (unreadable, _) = back_up(&cluster, &folder, &[]).await?;
    let (old, _) = back_up(&cluster, &folder, &[]).await?;
    let place = Path::new(&folder);
    fs::remove_file(unreadable.join("manifest.json"))?;
    symlink("manifest.json", unreadable.join("manifest.json"))?;
    symlink("loop", place.join("loop"))?;
    fs::write(place.join(OsStr::from_bytes(b"caf\xe9\n")), "")?;
    fs::write(place.join("dump.rdb"), "not this one")?;
    fs::create_dir_all(place.join("a\tweb#1"))?;
    fs::write(place.join("a\tweb#1/manifest.json"), "{}")?;
    cluster.consul.put(&cluster.key("attache/last-backup"), "{ not JSON").await?;

    let (new, _) = back_up(&cluster, &folder, &["--keep", "1"]).await?;

    assert!(!old.exists());
    assert!(
        cluster.consul.get(&cluster.key("attache/last-backup")).await?.is_some_and(|last| last.contains(&id(&new)))
    );
    let (code, backups) = listed(&cluster, &folder, &[]).await?;
    let faults: Vec<_> = backups.iter().map(|backup| (backup["id"].clone(), backup["fault"].is_string())).collect();
    assert_eq!((code, faults), (Some(1), vec![(id(&new).into(), false), (id(&unreadable).into(), true)]));
    for choice in [&[][..], &["--id", &id(&new)]] {
        flush(&cluster).await?;
        run(&cluster, &[&["restore", "--from", &folder], choice].concat()).await?.success()?;
        dataset.verify(&mut cluster.client()).await?;
    }
    cluster.finish()
}

#[tokio::test]
async fn keep_counts_whole_backups_and_removes_nothing_that_it_did_not_write() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    cluster.load(10).await?;
    let folder = folder(&cluster);
    let mut taken = Vec::new();
    for _ in 0..5 {
        taken.push(back_up(&cluster, &folder, &[]).await?.0);
    }
    let [renamed, annotated, whole, damaged, unfinished] = &taken[..] else { unreachable!() };
    fs::rename(renamed, Path::new(&folder).join("before-the-upgrade"))?;
    fs::write(annotated.join("notes.txt"), "mine")?;
    fs::remove_file(damaged.join("shard-A.rdb.zst"))?;
    fs::remove_file(unfinished.join("manifest.json"))?;

    run(&cluster, &["backup", "--to", &folder, "--keep", "2"]).await?.success()?;

    let (code, backups) = listed(&cluster, &folder, &[]).await?;
    let left: Vec<_> = backups
        .iter()
        .skip(1)
        .map(|backup| Path::new(&folder).join(backup["id"].as_str().unwrap_or_default()))
        .collect();
    assert_eq!(
        (code, left),
        (Some(1), vec![damaged.clone(), whole.clone(), Path::new(&folder).join("before-the-upgrade")])
    );
    assert_eq!(
        fs::read_dir(annotated)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?,
        ["notes.txt"]
    );
    assert!(unfinished.join("shard-A.rdb.zst").exists());
    assert_eq!(run(&cluster, &["backup", "--to", &folder, "--keep", "0"]).await?.code, Some(2));
    cluster.finish()
}

#[tokio::test]
async fn runs_that_overlap_after_a_wipe_leave_the_last_good_backup_and_the_newest() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    cluster.load(10).await?;
    let folder = folder(&cluster);
    back_up(&cluster, &folder, &[]).await?;
    let (good, _) = back_up(&cluster, &folder, &[]).await?;
    flush(&cluster).await?;

    let arguments = ["backup", "--to", &folder, "--keep", "1"];
    let outputs = futures::future::try_join_all((0..4).map(|_| run(&cluster, &arguments))).await?;

    let said = outputs.into_iter().map(lab::Output::success).collect::<Result<Vec<_>>>()?;
    let newest = said.iter().filter_map(|said| said.split("Took ").nth(1)?.split(' ').next()).max();
    let left: Vec<_> = left(&cluster, &folder).await?.iter().map(|backup| id(backup)).collect();
    assert_eq!(left, [newest.unwrap_or_default().to_owned(), id(&good)], "{said:?}");
    cluster.finish()
}

#[tokio::test]
async fn a_backup_that_a_wrong_clock_has_dated_in_the_future_is_not_taken_for_the_latest() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    cluster.load(10).await?;
    let folder = folder(&cluster);
    let (early, _) = back_up(&cluster, &folder, &[]).await?;
    let mut manifest: serde_json::Value = serde_json::from_slice(&fs::read(early.join("manifest.json"))?)?;
    manifest["taken_at"] = 32_503_680_000_000_u64.into();
    fs::write(early.join("manifest.json"), manifest.to_string())?;
    fs::rename(&early, early.with_file_name("cache-30000101T000000.000Z"))?;
    let dataset = cluster.load(15).await?;
    back_up(&cluster, &folder, &[]).await?;
    flush(&cluster).await?;

    run(&cluster, &["restore", "--from", &folder]).await?.success()?;

    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

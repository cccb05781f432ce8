//! Whatever a backup or a restore waits for, Ctrl-C and `--timeout` end the wait.

use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use lab::{Cluster, Signal, eventually};

use super::{assert_ends, assert_fails, back_up, flush, folder, run, said, sending, start, stuck_at};
use crate::ATTACHE;

const GAVE_UP: &str = "--timeout";

#[tokio::test]
async fn every_wait_ends_on_ctrl_c_and_on_the_timeout() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let (dataset, folder) = (cluster.load(100).await?, folder(&cluster));
    back_up(&cluster, &folder, &[]).await?;
    let (backup, restore) = (["backup", "--to", &folder], ["restore", "--from", &folder, "--replace"]);
    let briefly = async |args: &[&str]| run(&cluster, &[args, &["--timeout", "2s"]].concat()).await;
    let named = || cluster.workspace().next_name("command");

    // Another session has the hold, with a value that can be read and with one that cannot.
    let (session, hold) = (cluster.consul.create_session().await?, cluster.key("attache/hold"));
    for (value, holder) in [(r#"{"version": 1, "work": "backup", "host": "other"}"#, "\"other\""), ("?", &hold)] {
        assert!(cluster.consul.acquire(&hold, value, &session).await?);
        let (first, second) = tokio::try_join!(briefly(&backup), briefly(&restore))?;
        [first, second].iter().for_each(|output| assert_fails(output, &[GAVE_UP, holder]));
        for args in [&backup[..], &restore] {
            let command = start(&cluster, &named(), args)?;
            said(&command, "Waiting").await?;
            command.signal(Signal::SIGINT);
            assert_ends(&command, 1, &["interrupted"]).await?;
        }
    }
    cluster.consul.delete(&hold).await?;

    // The scratch server never answers.
    let started = cluster.workspace().path().join("started");
    let idler = cluster.workspace().write("idler", format!("#!/bin/sh\ntouch {started:?}\nexec sleep 3600\n"))?;
    std::fs::set_permissions(&idler, PermissionsExt::from_mode(0o755))?;
    let idler = idler.display().to_string();
    let idling = [&restore[..], &["--redis-server", &idler]].concat();
    let command = start(&cluster, &named(), &idling)?;
    eventually("the scratch server to start", async || Ok(std::fs::metadata(&started)?)).await?;
    command.signal(Signal::SIGINT);
    assert_ends(&command, 1, &["interrupted"]).await?;
    assert_fails(&briefly(&idling).await?, &[GAVE_UP, "idler"]);
    eventually("its files to go", async || {
        ensure!(std::fs::read_dir(cluster.workspace().folder("tmp")?)?.count() == 0);
        Ok(())
    })
    .await?;

    // The node sends no more of its snapshot.
    cluster.configure("rdb-key-save-delay", "60000000").await?;
    let command = start(&cluster, &named(), &[&backup[..], &["--timeout", "2s"]].concat())?;
    sending(&cluster, 0).await?;
    assert_ends(&command, 1, &["no backup was taken", GAVE_UP, "snapshot"]).await?;
    flush(&cluster).await?;

    // The node takes no writes.
    cluster[0].redis.run(&["CLIENT", "PAUSE", "3600000", "WRITE"]).await?;
    let command = start(&cluster, &named(), &[&restore[..], &["--timeout", "2s"]].concat())?;
    stuck_at(&cluster, 0).await?;
    assert_ends(&command, 1, &["has not ended", GAVE_UP, "takes no keys"]).await?;
    cluster[0].redis.run(&["CLIENT", "UNPAUSE"]).await?;
    run(&cluster, &restore).await?.success()?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

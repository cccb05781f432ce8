//! A new user's first cluster, from `up` to `down`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lab::client::Seeds;
use lab::nomad::job_file;
use lab::{Access, Client, Dataset, Login, Process, S3, Signal, eventually, ports, process};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::{refused, site, state, turns_strangers_away};
use crate::ATTACHE;

#[tokio::test]
async fn one_command_gives_a_cluster_that_keeps_strangers_out_and_outlives_its_job() -> Result<()> {
    let mut job = site(3).await?;
    let (workspace, consul) = (job.operator.workspace().clone(), job.operator.consul.clone());
    let up = || {
        let mut command = process::command(ATTACHE);
        command.current_dir("/").env("NOMAD_ADDR", job.nomad.url()).env("CONSUL_HTTP_ADDR", consul.url());
        command.args(["up", "--cluster", "cache", "--primaries", "3", "--replicas", "3"]);
        command
    };
    // Two at once, which are killed as soon as there is a volume; and then two more.
    let killed = [Process::spawn(&workspace, "up-a", up())?, Process::spawn(&workspace, "up-b", up())?];
    eventually("a volume", async || job.nomad.volumes().await?.pop().context("there is none")).await?;
    killed.iter().for_each(|up| up.signal(Signal::SIGKILL));
    let secret = job.nomad.json("var/nomad/jobs/cache").await?;
    let (first, second) = futures::try_join!(process::run(up()), process::run(up()))?;
    let said = first.success()? + &second.success()?;
    assert!(said.contains("cache is converged") && said.contains("attache credentials --cluster cache"), "{said}");
    job.log_in().await?;
    job.spread_over(3, 3, 3).await?;
    assert_eq!(job.nomad.json("var/nomad/jobs/cache").await?, secret);
    turns_strangers_away(&job).await?;

    let app: Value = serde_json::from_str(&job.attache(&["credentials", "--json"]).await?.success()?)?;
    let login = Login { user: "app".into(), password: app["password"].as_str().context("no password")?.into() };
    assert_eq!((&app["username"], app["seeds"].as_array().map(Vec::len)), (&json!("app"), Some(6)));
    let (host, port) = app["seeds"][0].as_str().and_then(|seed| seed.split_once(':')).context("no seed")?;
    let (seeds, seed, dataset) =
        (Seeds::default(), lab::Addr { host: host.into(), port: port.parse()? }, Dataset::new(3_000));
    seeds.set([seed.clone()]);
    let access = Access { tls: None, login: Some(login.clone()) };
    dataset.load(&mut Client::new(seeds, access.clone())).await?;
    assert!(
        access
            .call::<()>(&seed, &["FLUSHALL"])
            .await
            .is_err_and(|error| format!("{error:#}").contains("no permissions"))
    );

    assert_eq!(job.attache(&["cli", "--", "SET", "greeting", "hello there"]).await?.success()?.trim(), "OK");
    let whoami = job.attache(&["cli", "--all", "--user", "admin", "--", "ACL", "WHOAMI"]).await?.success()?;
    assert_eq!(whoami.lines().filter(|line| *line == "admin").count(), 6, "{whoami}");
    refused(&job, &["cli", "--user", "app", "--", "FLUSHALL"], "the command failed").await?;
    refused(
        &job,
        &["credentials", "--user", "default"],
        "one of: app, admin, attache, attache-config, replication, backup",
    )
    .await?;
    let doctor = job.attache(&["doctor"]).await?.text();
    assert!(!doctor.contains("no-password") && !doctor.contains("no-volume"), "{doctor}");
    let shown = [
        said,
        job.nomad.json("job/cache").await?.to_string(),
        consul.get("service/cache/job").await?.context("no key")?,
    ];
    assert!(shown.iter().all(|text| !text.contains(&login.password)));

    // The README's line again, and that of the release before.
    let before = state(&job).await?;
    assert!(job.up(&["--primaries=3", "--replicas=3"]).await?.starts_with("Nothing changes"));
    let by_hand =
        job.nomad.cli(&["job", "run", "-var=cluster=cache", "-var=count=6", &job_file().to_string_lossy()]).await?;
    assert!(by_hand.code == Some(1) && by_hand.text().contains("attache up"), "{}", by_hand.text());
    let dry = job.up(&["--var=redis_memory_mb=600", "--dry-run"]).await?;
    assert!(dry.contains("redis_memory_mb: 512 -> 600") && dry.contains("replace 6 nodes"), "{dry}");
    refused(&job, &["up", "--insecure"], "take the cluster's passwords away").await?;
    refused(&job, &["up", "--ephemeral"], "leave the keys behind").await?;
    refused(&job, &["up", "--var=volume=other"], "leave the keys behind").await?;
    refused(&job, &["up", "--var=namespace=other"], "cannot move to other").await?;
    refused(&job, &["up", "--tls"], "Run `attache down` first").await?;
    let mut drill = process::command(ATTACHE);
    drill.env("NOMAD_ADDR", job.nomad.url()).env("CONSUL_HTTP_ADDR", consul.url());
    drill.args(["up", "--cluster=drill", "--primaries=1", "--replicas=0", "--var=volume=cache"]);
    let said = process::run(drill).await?.stderr;
    assert!(said.contains("are those of the job cache"), "{said}");
    assert_eq!(state(&job).await?, before);

    job.nomad.cli(&["job", "stop", "-purge", "-detach", "cache"]).await?.success()?;
    job.nomad.cli(&["system", "gc"]).await?.success()?;
    job.up(&["--var=min_healthy_time=1s"]).await?;
    dataset.verify(&mut job.client()).await?;

    let nodes_conf = job.nomad.volume_path("cache[0]").await?.join("nodes.conf");
    assert!(fs::exists(&nodes_conf)?);
    job.attache(&["down", "--delete-data"]).await?.success()?;
    assert_eq!(state(&job).await?, [json!([]), json!([]), Value::Null, Value::Null]);
    assert!(!fs::exists(&nodes_conf)? && consul.json("kv/service/?keys").await?.is_null());
    job.finish()
}

#[tokio::test]
async fn what_stands_in_the_way_is_named_before_anything_changes() -> Result<()> {
    let job = site(1).await?;
    let before = state(&job).await?;
    refused(&job, &["up"], "give --primaries and --replicas").await?;
    for (flag, words) in [
        ("--var=redis_memory=9", "the nearest is redis_memory_mb"),
        ("--var=port=60000", "at most 55535"),
        ("--var=stop_seconds=86400", "Nomad refuses the job"),
        ("--var=driver=docker", "has the driver docker"),
        ("--var=steer=false", "only with steer=true"),
        (r#"--var=secrets=["consul_ca"]"#, "has no item consul_ca"),
        (r#"--var=redis_config=["requirepass x"]"#, "variables are not secret"),
        ("--var=backup_to=backups", "s3://BUCKET/PREFIX"),
        ("--var-file=/no/such.vars", "/no/such.vars"),
    ] {
        refused(&job, &["up", "--primaries=1", "--replicas=0", flag], words).await?;
    }
    let nowhere = format!("http://127.0.0.1:{}", ports::one()?);
    for (variable, other, words) in
        [("NOMAD_ADDR", "CONSUL_HTTP_ADDR", "Check NOMAD_ADDR"), ("CONSUL_HTTP_ADDR", "NOMAD_ADDR", "Consul at")]
    {
        let mut up = process::command(ATTACHE);
        up.args(["up", "--cluster=cache", "--primaries=1", "--replicas=0"]).env(variable, &nowhere);
        up.env(other, if other == "NOMAD_ADDR" { job.nomad.url().to_owned() } else { job.operator.consul.url() });
        let said = process::run(up).await?;
        assert!(
            said.code == Some(1) && said.stderr.contains(words) && said.stderr.contains(&nowhere),
            "{}",
            said.text()
        );
    }
    refused(&job, &["down", "--delete-data"], "there is no cluster").await?;
    assert_eq!(state(&job).await?, before);
    job.finish()
}

/// Serves a file, and returns the flags that have the job download it: its URL and its checksum.
async fn offer(file: &Path, servers: &mut JoinSet<Result<()>>) -> Result<[String; 2]> {
    let mut sum = process::command("sha256sum");
    sum.arg(file);
    let checksum = format!("--var=attache_checksum=sha256:{}", &process::run(sum).await?.success()?[..64]);
    let listener = TcpListener::bind(("127.0.0.1", ports::one()?)).await?;
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let url = format!("--var=attache_url=http://{}/{name}", listener.local_addr()?);
    servers.spawn(serve(listener, fs::read(file)?));
    Ok([url, checksum])
}

/// Answers every request with these bytes.
async fn serve(listener: TcpListener, body: Vec<u8>) -> Result<()> {
    loop {
        let (mut stream, mut request) = (listener.accept().await?.0, [0; 4096]);
        let is_head = stream.read(&mut request).await? > 0 && request.starts_with(b"HEAD");
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
        let _ = stream.write_all(&[head.as_bytes(), if is_head { &[] } else { &body }].concat()).await;
    }
}

#[tokio::test]
async fn a_cluster_with_tls_downloads_its_agent_and_backs_itself_up() -> Result<()> {
    let mut job = site(1).await?;
    let workspace = job.operator.workspace().clone();
    // What is downloaded only starts the binary under test, which is large.
    let program = job.nomad.add_program("downloaded", ATTACHE.as_ref())?;
    let script = workspace.write("attache", format!("#!/bin/sh\nexec {} \"$@\"\n", program.display()))?;
    let mut servers = JoinSet::new();
    let [url, checksum] = offer(&script, &mut servers).await?;

    let s3 = S3::start(&workspace).await?;
    let [endpoint, (_, id), (_, key)] = s3.variables();
    let keys = [format!("aws_access_key_id={id}\n"), format!("aws_secret_access_key={key}")];
    job.nomad.cli(&["var", "put", "-out=none", "nomad/jobs/cache-backup", &keys[0], &keys[1]]).await?.success()?;
    let to = format!("s3://{}/cache", S3::BUCKET);
    let backup = [format!("--var=backup_to={to}"), format!("--var=backup_env={}", json!({ endpoint.0: endpoint.1 }))];

    let wrong = format!("--var=attache_checksum=sha256:{}", "0".repeat(64));
    let first = ["up", "--primaries=1", "--replicas=1", "--tls", "--var=attache_command=none", &url, &wrong];
    refused(&job, &first, "hecksums did not match").await?;
    job.up_to(1, 1, &[&checksum, &backup[0], &backup[1]]).await?;
    turns_strangers_away(&job).await?;
    assert!(
        Access { tls: None, ..job.access.clone() }
            .call::<()>(&job.allocations().await?[0].addr, &["PING"])
            .await
            .is_err()
    );
    assert_eq!(job.attache(&["cli", "--user=app", "--", "SET", "a", "b"]).await?.success()?.trim(), "OK");

    job.nomad.cli(&["job", "periodic", "force", "-detach", "cache-backup"]).await?.success()?;
    eventually("the status to name the backup", async || {
        let backup = &job.operator.status().await?["last_backup"];
        ensure!(backup["location"] == to && backup["keys"]["A"][1] == 1, "it has {backup}");
        Ok(())
    })
    .await?;
    let items = job.nomad.json("var/nomad/jobs/cache-backup").await?["Items"].take();
    assert!(items["redis_password"].is_string() && items["redis_conf"].is_null());
    // A command that is given no login gets it from Nomad.
    job.attache(&["backup", "--to", &workspace.path().join("by-hand").to_string_lossy()]).await?.success()?;
    assert!(job.up(&[]).await?.starts_with("Nothing changes"));

    // An archive that holds the program does as well.
    let mut tar = process::command("tar");
    tar.current_dir(workspace.path()).args(["--mode=755", "-czf", "attache.tar.gz", "attache"]);
    process::run(tar).await?.success()?;
    let [url, checksum] = offer(&workspace.path().join("attache.tar.gz"), &mut servers).await?;
    job.up(&["--var=backup_to=", &url, &checksum]).await?;
    assert_eq!(job.attache(&["cli", "--", "GET", "a"]).await?.success()?.trim(), "b");
    assert_eq!(job.nomad.json("job/cache-backup").await?["Stop"], true);
    job.finish()
}

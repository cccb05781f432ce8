//! `make demo`: the README's commands on a local Consul and Nomad. The cluster is grown, shrunk and crashed while clients
//! write, stopped and started, and then restored from a backup.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lab::interrupt::Interrupt;
use lab::ledger::Promise;
use lab::nomad::{Acls, Allocation, Job};
use lab::{Consul, ConsulConfig, Dataset, Ledger, Server, Shape, Tool, Workload, Workspace, eventually};

const CLUSTER: &str = "demo";
const KEYS: usize = 100_000;

#[derive(Parser)]
struct Args {
    /// The attache binary
    attache: PathBuf,
    /// Leave the cluster up at the end, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

fn main() -> Result<ExitCode> {
    // The last server ends with the runtime.
    let code = tokio::runtime::Runtime::new()?.block_on(run(Args::parse()))?;
    println!("\nStopped Nomad, Consul and every node, and removed their files.");
    Ok(code)
}

async fn run(args: Args) -> Result<ExitCode> {
    let attache = std::path::absolute(&args.attache)?;
    let mut interrupt = Interrupt::catch()?;
    let workspace = Workspace::new()?;
    let job = tokio::select! {
        job = show(&workspace, &attache) => Some(job?),
        () = interrupt.arrives() => None,
    };
    if let Some(job) = job.as_ref().filter(|_| args.keep) {
        suggest(job, &attache).await?;
        interrupt.arrives().await;
    }
    workspace.finish();
    Ok(if job.is_some() { ExitCode::SUCCESS } else { ExitCode::from(130) })
}

async fn show(workspace: &Workspace, attache: &Path) -> Result<Job> {
    heading("Starting Consul and Nomad");
    let consul = Consul::new(workspace, ConsulConfig::default())?;
    consul.start().await?;
    let mut job = Job::on_clients(consul, CLUSTER, attache, 3, Acls::Off).await?;
    println!("Consul is at {} and Nomad, with three clients, at {}.", job.operator.consul.url(), job.nomad.url());

    heading("Making a cluster of 3 primaries and 3 replicas");
    let start = Instant::now();
    typed(&job, &["up", "--primaries", "3", "--replicas", "3"]).await?;
    println!("That took {:.0?}.\n", start.elapsed());
    typed(&job, &["cli", "--", "SET", "greeting", "hello"]).await?;
    job.log_in().await?;
    let dataset = Dataset::new(KEYS);
    dataset.load(&mut job.client()).await?;
    println!("Loaded {KEYS} keys of {} bytes.", dataset.value_size);
    status(&job).await?;

    let six = job.allocations().await?;
    for (title, count) in [("Growing to 4+4 while clients write", 4), ("Shrinking to 3+3 while clients write", 3)] {
        heading(title);
        let ledger = Ledger::start(job.client(), Workload::default());
        ledger.progress().await?;
        let shape = resize(&job, count).await?;
        kept(&six, &job.allocations().await?)?;
        even(&shape);
        let report = ledger.verify().await?;
        dataset.verify(&mut job.client()).await?;
        println!(
            "  writes        {} acknowledged, none missing; the slowest took {:.0?}",
            report.acknowledged, report.longest_outage
        );
        println!("  keys          all {KEYS} read back with their values");
    }

    heading("Killing a primary's Redis while clients write");
    crash(&job).await?;
    dataset.verify(&mut job.client()).await?;
    println!("  keys          all {KEYS} read back with their values");
    status(&job).await?;

    heading("Stopping the whole job, and running it again");
    typed(&job, &["down"]).await?;
    typed(&job, &["up"]).await?;
    dataset.verify(&mut job.client()).await?;
    println!("  keys          all {KEYS} read back with their values");

    heading("Taking a backup, losing a whole shard, and bringing it back");
    lose_a_shard(&job, &dataset).await?;
    Ok(job)
}

/// Runs a command of attache's, and shows it with what it said.
async fn typed(job: &Job, args: &[&str]) -> Result<()> {
    println!("$ attache {}", args.join(" "));
    println!("{}", job.attache(args).await?.success()?);
    Ok(())
}

async fn lose_a_shard(job: &Job, dataset: &Dataset) -> Result<()> {
    let folder = job.operator.workspace().path().join("backups").display().to_string();
    typed(job, &["backup", "--to", &folder]).await?;

    let (shard, allocations) = (job.shape().await?.shards.swap_remove(0), job.allocations().await?);
    println!("kill -9 the Redis and the agent of the allocations {:?}, and wipe their volumes\n", shard.nodes());
    let victims: Vec<_> = shard.nodes().into_iter().map(|index| &allocations[index]).collect();
    victims.iter().try_for_each(|victim| victim.agent.kill())?;
    victims.iter().try_for_each(|victim| victim.redis.kill())?;
    for victim in victims {
        let volume = job.nomad.volume_path(&format!("{CLUSTER}[{}]", victim.index)).await?;
        for path in std::fs::read_dir(volume)?.flatten().map(|entry| entry.path()) {
            if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) }?;
        }
    }
    println!("{}\n", job.operator.condition("slots-lost").await?);

    typed(job, &["recover", "--accept-data-loss", "--from", &folder]).await?;
    job.converged_to(3, 3).await?;
    dataset.verify(&mut job.client()).await?;
    println!("  keys          all {KEYS} read back with their values");
    Ok(())
}

/// To so many primaries, and as many replicas.
async fn resize(job: &Job, count: usize) -> Result<Shape> {
    let (start, text) = (Instant::now(), count.to_string());
    typed(job, &["scale", "--primaries", &text, "--replicas", &text]).await?;
    let shape = job.converged_to(count, count).await?;
    println!("Converged, with the job's count at {}, after {:.1?}.", 2 * count, start.elapsed());
    Ok(shape)
}

fn kept(before: &[Allocation], after: &[Allocation]) -> Result<()> {
    ensure!(after.starts_with(before), "the allocations {before:#?} became {after:#?}");
    println!("  allocations   the first {} of {} kept their IDs and processes:", before.len(), after.len());
    for Allocation { id, index, redis, agent, .. } in before {
        let (redis, agent) = redis.pid.zip(agent.pid).context("a task is not running")?;
        println!("                [{index}] {id:.8}  Redis {redis}  agent {agent}");
    }
    Ok(())
}

fn even(shape: &Shape) {
    let counts: Vec<_> = shape.shards.iter().map(|shard| shard.slots.len().to_string()).collect();
    println!("  slots         {}", counts.join(" + "));
}

async fn crash(job: &Job) -> Result<()> {
    let shard = job.shape().await?.shards.swap_remove(0);
    let ledger = Ledger::start(job.client(), Workload::confirmed());
    ledger.progress().await?;
    let allocations = job.allocations().await?;
    let (victim, replica) = (&allocations[shard.primary], &allocations[shard.nodes()[1]]);
    println!("kill -9 the Redis of allocation {}, at {}\n", victim.index, victim.addr);
    victim.redis.kill()?;
    eventually("the replica to take over", async || {
        let info: String = job.access.call(&replica.addr, &["INFO", "replication"]).await?;
        ensure!(info.contains("role:master"), "it says {info}");
        Ok(())
    })
    .await?;
    println!("The replica in allocation {} took over.", replica.index);
    eventually("Nomad to restart Redis", async || {
        let restarted = |now: &Allocation| now.id == victim.id && now.redis.restarts > victim.redis.restarts;
        ensure!(job.allocations().await?.iter().any(restarted), "it has not");
        Ok(())
    })
    .await?;
    let primary = job.converged_to(3, 3).await?.shard_of(victim.index)?.primary;
    println!(
        "Nomad restarted Redis. With the primaries spread over the hosts, the shard's is in allocation {primary}."
    );

    let report = ledger.verify_confirmed().await?;
    let lost = report.lost(&mut job.client(), Promise::Acknowledged).await?.len();
    println!("  outage        the slowest write took {:.0?}; Redis alone waits 5 s or more", report.longest_outage);
    println!("  writes        {} acknowledged, {lost} missing", report.acknowledged);
    println!("                Replication is asynchronous: a crash can lose writes that no replica had yet.");
    Ok(())
}

async fn status(job: &Job) -> Result<()> {
    // At rest the leader publishes seldom. This returns on a status that is newer than the last write.
    job.operator.attache(&["wait", "--stable", "2s"]).await?.success()?;
    println!("\n$ attache status\n{}", job.operator.attache(&["status"]).await?.success()?.trim_end());
    Ok(())
}

async fn suggest(job: &Job, attache: &Path) -> Result<()> {
    let programs = [attache.to_owned(), Tool::Nomad.path()?, Server::default().cli()?];
    let path = std::env::join_paths(programs.iter().filter_map(|program| program.parent()))?;
    let node = job.allocations().await?.swap_remove(0);
    let consul = &job.operator.consul;
    let agents = lab::nomad::healthy(consul, &format!("{CLUSTER}-agent")).await?;

    heading("The cluster stays up until you press Ctrl-C here. In another terminal:");
    println!("export PATH=\"{}:$PATH\"", path.display());
    println!("export ATTACHE_CLUSTER={CLUSTER} CONSUL_HTTP_ADDR={} NOMAD_ADDR={}", consul.url(), job.nomad.url());
    println!();
    println!("attache status");
    println!("attache cli -- GET greeting");
    println!("attache credentials");
    println!("attache plan --primaries 5 --replicas 5");
    println!("attache scale --primaries 5 --replicas 5");
    println!("attache wait");
    println!("nomad alloc stop {:.8}", node.id);
    println!("attache history");
    if let Some(agent) = agents.first() {
        println!("\nThe status page is at http://{agent}/");
    }
    Ok(())
}

fn heading(title: &str) {
    println!("\n== {title}\n");
}

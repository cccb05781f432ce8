//! `make demo`: the shipped job on a local Consul and Nomad, grown, shrunk and crashed while clients write, and then
//! restored from a backup.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use lab::interrupt::Interrupt;
use lab::ledger::Promise;
use lab::nomad::{Allocation, Job};
use lab::{Dataset, Ledger, Server, Shape, Tool, Workload, Workspace, eventually, process};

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
    let mut job = Job::within(workspace, CLUSTER, attache).await?;
    println!("Consul is at {} and Nomad at {}.", job.operator.consul.url(), job.nomad.url());

    heading("Forming 3 primaries and 3 replicas");
    resize(&mut job, 3, 3).await?;
    let dataset = Dataset::new(KEYS);
    dataset.load(&mut job.client()).await?;
    println!("Loaded {KEYS} keys of {} bytes.", dataset.value_size);
    status(&job).await?;
    println!("All nodes share this machine, so attache warns that the copies are not spread.");

    let six = job.allocations().await?;
    for (title, count) in [("Growing to 4+4 while clients write", 4), ("Shrinking to 3+3 while clients write", 3)] {
        heading(title);
        let ledger = Ledger::start(job.client(), Workload::default());
        ledger.progress().await?;
        let shape = resize(&mut job, count, count).await?;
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

    heading("Taking a backup, losing a whole shard, and bringing it back");
    lose_a_shard(&job, &dataset).await?;
    Ok(job)
}

async fn lose_a_shard(job: &Job, dataset: &Dataset) -> Result<()> {
    let folder = job.operator.workspace().path().join("backups").display().to_string();
    let run = async |args: &[&str]| {
        let said = process::run(job.operator.command_with_server(args)?).await?.success()?;
        println!("$ attache {}\n{said}", args.join(" "));
        anyhow::Ok(())
    };
    run(&["backup", "--to", &folder]).await?;

    let (shard, allocations) = (job.shape().await?.shards.swap_remove(0), job.allocations().await?);
    println!("kill -9 the Redis and the agent of the allocations {:?}, and have Nomad replace them\n", shard.nodes());
    let victims: Vec<_> = shard.nodes().into_iter().map(|index| &allocations[index]).collect();
    victims.iter().try_for_each(|victim| victim.agent.kill())?;
    victims.iter().try_for_each(|victim| victim.redis.kill())?;
    for victim in victims {
        job.nomad.cli(&["alloc", "stop", "-detach", &victim.id]).await?.success()?;
    }
    println!("{}\n", job.operator.condition("slots-lost").await?);

    run(&["recover", "--accept-data-loss", "--from", &folder]).await?;
    job.converged_to(3, 3).await?;
    dataset.verify(&mut job.client()).await?;
    println!("  keys          all {KEYS} read back with their values");
    Ok(())
}

async fn resize(job: &mut Job, primaries: usize, replicas: usize) -> Result<Shape> {
    println!(
        "1. Write `primary-count: {primaries}` and `replica-count: {replicas}` to {}",
        job.operator.key("scaling")
    );
    println!("2. attache wait --for drained");
    println!("3. nomad job run -var count={} nomad/redis.nomad.hcl\n", primaries + replicas);
    let start = Instant::now();
    let shape = job.resize(primaries, replicas).await?;
    println!("Converged, and Nomad's deployment done, after {:.1?}.", start.elapsed());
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
    let victim = job.allocations().await?.swap_remove(shard.primary);
    println!("kill -9 the Redis of allocation {}, at {}\n", victim.index, victim.addr);
    victim.redis.kill()?;
    eventually("Nomad to restart Redis", async || {
        let restarted = |now: &Allocation| now.id == victim.id && now.redis.restarts > victim.redis.restarts;
        ensure!(job.allocations().await?.iter().any(restarted), "it has not");
        Ok(())
    })
    .await?;
    let successor = job.converged_to(3, 3).await?.shard_of(victim.index)?.primary;
    ensure!(successor != victim.index, "no replica took over");
    println!("The replica in allocation {successor} took over. Nomad restarted Redis, which is now its replica.");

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
    let variables: String = job.variables.iter().map(|(name, value)| format!(" NOMAD_VAR_{name}={value}")).collect();

    heading("The cluster stays up until you press Ctrl-C here. In another terminal:");
    println!("export PATH=\"{}:$PATH\"", path.display());
    println!("export ATTACHE_CLUSTER={CLUSTER} CONSUL_HTTP_ADDR={} NOMAD_ADDR={}", consul.url(), job.nomad.url());
    println!("export NOMAD_VAR_cluster={CLUSTER}{variables}\n");
    println!("attache status");
    println!("redis-cli -c -p {} set greeting hello", node.addr.port);
    println!("attache plan --primaries 5 --replicas 5");
    println!("attache scale --primaries 5 --replicas 5");
    println!("nomad job run -var count=10 \"{}\"", lab::nomad::job_file().display());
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

//! `attache-control` and `attache-check`, in the place of the Go tool.
//!
//! The Go tool does nothing more once its node has joined. So a member that it runs is, to others, a node with no agent
//! that is registered in both services; and the Go tool at work is a session that holds its lock.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::nomad::Job;
use lab::secure::{CLUSTER, Secure, example};
use lab::{
    Addr, Agent, Cluster, Disk, Identity, Ledger, Process, Server, Signal, Workload, Workspace, eventually, ports,
    process, throughout,
};
use serde_json::json;

use crate::ATTACHE;

const CONTROL: &str = env!("CARGO_BIN_EXE_attache-control");
const CHECK: &str = env!("CARGO_BIN_EXE_attache-check");
const AWAIT: &str = "cache-await";
const LOCK: &str = "service/attache/leader";
const ROUTE: &str = "/clusterinfo/state/ok";
const WATCH: Duration = Duration::from_secs(4);

/// What the Go tool's example renames away besides the commands in example/redis/hardening.conf.
const ALSO_RENAMED: [&str; 9] =
    ["BGREWRITEAOF", "BGSAVE", "CONFIG", "DEL", "FLUSHALL", "PEXPIRE", "RENAME", "SPOP", "SREM"];

/// A secure cluster in the Go tool's default datacenter, and the flags for it in all of Go's spellings.
struct Site {
    secure: Secure,
    cluster: Cluster,
    redis_flags: Vec<String>,
    consul_flags: Vec<String>,
}

impl Site {
    async fn new() -> Result<Self> {
        let secure = Secure::start(&Workspace::new()?, "dev-general").await?;
        let mut cluster = secure.cluster(Server::Redis72, ATTACHE)?;
        cluster.defaults.redis.extra = ALSO_RENAMED.map(|command| format!("rename-command {command} \"\"")).into();
        cluster.defaults.redis.extra.push("cluster-require-full-coverage no".into());
        cluster.defaults.redis.extra.push("cluster-allow-replica-migration yes".into());
        let token = secure.create_token(&(example("consul/agent.hcl")? + &example("consul/control.hcl")?)).await?;
        let Identity { ca_file, cert_file, key_file } = &secure.identity;
        let (ca, cert, key) = (ca_file.display(), cert_file.display(), key_file.display());
        let password = secure.write_password(&secure.passwords.agent)?;
        let words = |flags: &[String]| flags.iter().flat_map(|flag| flag.splitn(2, ' ')).map(Into::into).collect();
        let redis_flags = words(&[
            "-redis-auth-username attache".into(),
            format!("--redis-auth-password-file {}", password.display()),
            format!("-redis-tls-ca-cert {ca}"),
            format!("-redis-tls-cert-file {cert}"),
            format!("-redis-tls-key-file {key}"),
        ]);
        let consul_flags = words(&[
            format!("-dest-service-name={CLUSTER}"),
            format!("--await-service-name={AWAIT}"),
            format!("-consul-addr {}", secure.consul.addr()),
            format!("-consul-acl-token {}", token.secret),
            format!("-consul-tls-ca-cert {ca}"),
            format!("-consul-tls-cert {cert}"),
            format!("-consul-tls-key {key}"),
        ]);
        Ok(Self { secure, cluster, redis_flags, consul_flags })
    }

    /// Enters an allocation in both services, as Nomad does.
    async fn register(&self, node: usize) -> Result<()> {
        let node = &self.cluster[node];
        for service in [CLUSTER, AWAIT] {
            self.cluster.consul.register(service, &format!("{service}-{}", node.index), node.redis.addr()).await?;
        }
        Ok(())
    }

    /// Starts a cluster as the Go tool leaves it.
    async fn left_by_the_go_tool(&mut self, primaries: usize, replicas: usize) -> Result<lab::Shape> {
        self.cluster.set_spec(primaries, replicas).await?;
        let shape = self.cluster.form_by_hand(primaries, replicas).await?;
        for node in shape.members() {
            self.register(node).await?;
        }
        Ok(shape)
    }

    async fn start_control(&mut self, node: usize) -> Result<()> {
        self.register(node).await?;
        let (listen, own) = (Addr::loopback(ports::one()?), &self.cluster[node]);
        let mut command = process::command(CONTROL);
        command.args(["-redis-node-addr", &own.redis.addr().to_string()]);
        command.args(&self.redis_flags).args(&self.consul_flags).env("NOMAD_ALLOC_INDEX", own.index.to_string());
        command.env("ATTACHE_LISTEN", listen.to_string()).env("ATTACHE_HOST", &own.host).env("ATTACHE_GRACE", "2s");
        let process = Process::spawn(self.cluster.workspace(), &format!("agent-{node}"), command)?;
        self.cluster[node].agent = Some(Agent::of(process, listen)?);
        self.cluster.publish_seeds();
        Ok(())
    }

    /// Starts empty nodes, each with `attache-control`.
    async fn add(&mut self, count: usize) -> Result<()> {
        for node in self.cluster.add_servers(count).await? {
            self.start_control(node).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn usage_is_answered_as_by_the_go_tool() -> Result<()> {
    for (program, required) in [(CONTROL, "dest-service-name"), (CHECK, "check-serv-addr")] {
        for (args, code, text) in [(&["-help"][..], 0, required), (&[], 2, required), (&["-nosuch=1"], 2, "nosuch")] {
            let mut command = process::command(program);
            command.args(args);
            let output = process::run(command).await?;
            assert!(output.code == Some(code) && output.text().contains(text), "{args:?}: {output:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn an_address_that_no_other_node_can_dial_is_refused() -> Result<()> {
    let agent = "agent --cluster=c --consul-addr=http://127.0.0.1:1 --redis-addr=";
    let control = "-dest-service-name=c -await-service-name=a -consul-addr=127.0.0.1:1 -redis-auth-username=u \
        -redis-auth-password-file=p -redis-tls-ca-cert=a -redis-tls-cert-file=c -redis-tls-key-file=k \
        -consul-tls-ca-cert=a -consul-tls-cert=c -consul-tls-key=k -redis-node-addr=";
    for (program, args) in [(crate::ATTACHE, agent), (CONTROL, control)] {
        for address in ["0.0.0.0:1", "[::]:1"] {
            let mut command = process::command(program);
            command.args(format!("{args}{address}").split(' '));
            let output = process::run(command).await?;
            assert!(output.code == Some(2) && output.text().contains("cannot dial"), "{address}: {output:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn no_program_repeats_a_secret_in_what_it_refuses() -> Result<()> {
    const TOKEN: &str = "hunter2a-0000-4000-8000-000000000000";
    const URL: &str = "redis://me:hunter2@127.0.0.1:1";
    for (program, args, variable, code, text) in [
        (CONTROL, &["-consul-addr", "https://me:hunter2@127.0.0.1:1"][..], None, 2, "expected HOST:PORT"),
        (CONTROL, &["-consul-addr", ":hunter2@127.0.0.1:1"], None, 2, "expected HOST:PORT"),
        (CONTROL, &["-consul-addr", "127.0.0.1:1?token=hunter2"], None, 2, "expected HOST:PORT"),
        // A flag whose value a template left out takes the next flag for it.
        (CONTROL, &["-consul-dc", "-consul-acl-token", TOKEN], None, 2, "unexpected argument"),
        (CONTROL, &["-dest-service-name", "-consul-acl-token=hunter2"], None, 2, "expected up to 128"),
        (CHECK, &["-redis-node-addr", URL], None, 2, "expected HOST:PORT"),
        (ATTACHE, &["status", "--cluster=cache", "--consul-addr", URL], None, 2, "--consul-addr"),
        (ATTACHE, &["agent", "--cluster=cache"], Some("ATTACHE_REDIS_ADDR"), 2, "expected HOST:PORT"),
        (ATTACHE, &["agent", "--help"], Some("ATTACHE_REDIS_ADDR"), 0, "ATTACHE_REDIS_ADDR"),
        (ATTACHE, &[TOKEN], None, 2, "unrecognized subcommand"),
    ] {
        let mut command = process::command(program);
        command.args(args).envs(variable.map(|name| (name, URL)));
        let output = process::run(command).await?;
        let said = output.text();
        assert!(output.code == Some(code) && said.contains(text) && !said.contains("hunter2"), "{args:?}: {output:?}");
    }
    Ok(())
}

#[tokio::test]
async fn check_answers_200_503_or_500_and_ends_on_an_interrupt() -> Result<()> {
    let Site { mut cluster, redis_flags, .. } = Site::new().await?;
    cluster.add_servers(1).await?;
    let listen = Addr::loopback(ports::one()?);
    let mut command = process::command(CHECK);
    command.args(["-redis-node-addr", &cluster[0].redis.addr().to_string(), "-shutdown-grace", "1h"]);
    command.arg(format!("-check-serv-addr={listen}")).args(redis_flags);
    let check = Agent::of(Process::spawn(cluster.workspace(), "check", command)?, listen)?;
    let answers = async |code, text: &str| {
        eventually(&format!("the answer {code} {text}"), async || {
            let answer = check.get(ROUTE).await?;
            ensure!(answer.0 == code && answer.1.ends_with(text), "it is {answer:?}");
            Ok(())
        })
        .await
    };

    answers(503, "fail").await?;
    cluster.join_by_hand(&[vec![0]]).await?;
    answers(200, "ok").await?;
    cluster[0].redis.kill();
    answers(500, "refused").await?;
    cluster[0].redis.restart(Disk::Kept).await?;
    answers(200, "ok").await?;
    assert_eq!(check.get("/other").await?.0, 404);

    check.signal(Signal::SIGINT);
    assert!(check.exited().await?.success());
    cluster.finish()
}

#[tokio::test]
async fn control_forms_grows_and_shrinks() -> Result<()> {
    let mut site = Site::new().await?;
    site.cluster.set_spec(2, 0).await?;
    site.add(2).await?;
    site.cluster.converged().await?;
    assert!(site.cluster[0].agent().log().contains("DEL renamed away"));
    let ledger = site.cluster.traffic(200, Workload::default()).await?;

    site.cluster.set_spec(3, 0).await?;
    site.add(1).await?;
    site.cluster.converged().await?;
    assert_eq!(site.cluster.resize(2, 0).await?.outsiders, [2]);

    ledger.verify().await?;
    site.cluster.finish()
}

#[tokio::test]
async fn a_live_cluster_switches_over_one_allocation_at_a_time_with_no_slot_moved() -> Result<()> {
    let mut site = Site::new().await?;
    site.cluster.defaults.redis.persistent = true;
    let before = site.left_by_the_go_tool(3, 3).await?;
    let ledger = site.cluster.traffic(200, Workload::confirmed()).await?;

    // Each comes back on a new port. Most find their sticky disk; one replica does not.
    for (node, disk) in
        [(3, Disk::Wiped), (0, Disk::Kept), (1, Disk::Kept), (4, Disk::Kept), (2, Disk::Kept), (5, Disk::Kept)]
    {
        site.cluster[node].redis.stop().await?;
        site.cluster[node].redis.restart_elsewhere(disk).await?;
        site.start_control(node).await?;
        site.cluster[node].agent().ready().await?;
        assert_eq!(site.cluster.converged().await?.slot_layout(), before.slot_layout());
        assert_eq!(site.cluster.times_called("cluster|setslot").await?, 0);
    }

    ledger.verify_confirmed().await?;
    site.cluster.finish()
}

#[tokio::test]
async fn new_allocations_neither_form_a_second_cluster_nor_push_out_the_go_tools_members() -> Result<()> {
    let mut site = Site::new().await?;
    let before = site.left_by_the_go_tool(1, 1).await?;

    site.add(2).await?;

    site.cluster.leader().await?;
    throughout(WATCH, "the Go tool's members keep their places", async || {
        // The new nodes are not asked, since one that is named a spare closes its clients.
        let now = site.cluster.shape_of(0..2).await?;
        ensure!(now.shards == before.shards, "the shards have changed:\n{now}");
        Ok(())
    })
    .await?;
    assert_eq!(site.cluster.resize(2, 2).await?.members(), [0, 1, 2, 3]);
    site.cluster.finish()
}

#[tokio::test]
async fn control_and_the_go_tool_never_act_at_the_same_moment() -> Result<()> {
    let mut site = Site::new().await?;
    site.cluster.set_spec(1, 0).await?;
    site.add(1).await?;
    let before = site.cluster.converged().await?;
    let ledger = site.cluster.traffic(200, Workload::default()).await?;
    let consul = site.cluster.consul.clone();
    let session = consul.create_session().await?;
    let take_lock = async || consul.acquire(LOCK, "go", &session).await?.then_some(()).context("it is held");
    eventually("the lock to be free at rest", take_lock).await?;

    site.cluster.set_spec_with(2, 0, "max-keys-per-second: 10").await?;
    site.add(1).await?;
    assert!(site.cluster.condition("lock-held").await?.message.contains(LOCK));
    throughout(WATCH, "the newcomer is left alone", async || {
        ensure!(site.cluster[1].redis.view().await?.rows.len() == 1, "it was met");
        Ok(())
    })
    .await?;

    consul.delete(LOCK).await?;
    site.cluster.mid_move(&before).await?;
    assert!(take_lock().await.is_err(), "slots move without the lock");
    site.cluster.resize(2, 0).await?;
    eventually("the lock to be free again", take_lock).await?;
    ledger.verify().await?;
    site.cluster.finish()
}

async fn go_job(site: &Site) -> Result<Job> {
    let Site { secure, cluster, redis_flags, consul_flags } = site;
    let mut job = Job::on(secure.consul.clone(), CLUSTER, Path::new(ATTACHE)).await?;
    job.nomad.add_program("attache-control", Path::new(CONTROL))?;
    job.nomad.add_program("attache-check", Path::new(CHECK))?;
    let Identity { ca_file, cert_file, key_file } = &secure.identity;
    let redis_conf = format!(
        "bind 127.0.0.1\nport 0\ntls-cluster yes\ntls-replication yes\ncluster-enabled yes\ncluster-node-timeout 5000\n\
         save 60 1\ntls-ca-cert-file {ca_file:?}\ntls-cert-file {cert_file:?}\ntls-key-file {key_file:?}\n{}{}\n",
        secure.redis_conf(Server::default())?,
        cluster.defaults.redis.extra.join("\n"),
    );
    job.file = lab::servers::checkout().join("tests/e2e/fixtures/go-layout.nomad.hcl");
    job.access = cluster.defaults.redis.access.clone();
    job.operator.consul_flags = cluster.consul_flags.clone();
    job.variables = [
        ("redis_conf", cluster.workspace().write("redis.conf", redis_conf)?.display().to_string()),
        ("redis_flags", json!(redis_flags).to_string()),
        ("consul_flags", json!(consul_flags).to_string()),
    ]
    .into();
    Ok(job)
}

#[tokio::test]
async fn a_job_written_for_the_go_tool_forms_and_grows_on_nomad() -> Result<()> {
    let site = Site::new().await?;
    let mut job = go_job(&site).await?;
    job.resize(1, 1).await?;
    let old = job.allocations().await?;
    let ledger = Ledger::start(job.client(), Workload::default());
    ledger.progress().await?;

    job.resize(2, 2).await?;

    assert_eq!(job.allocations().await?[..2], old);
    ledger.verify().await?;
    job.finish()
}

#[tokio::test]
async fn one_added_line_gives_such_a_job_the_planned_handover() -> Result<()> {
    let site = Site::new().await?;
    let mut job = go_job(&site).await?;
    job.variables.insert("control_leads", "true".into());
    let shard = job.resize(1, 1).await?.shards.remove(0);
    let ledger = Ledger::start(job.client(), Workload::default());
    ledger.progress().await?;
    let allocations = job.allocations().await?;

    job.nomad.cli(&["alloc", "stop", "-detach", &allocations[shard.primary].id]).await?.success()?;

    eventually("the allocation to be replaced", async || {
        ensure!(job.allocations().await?.iter().all(|now| now.id != allocations[shard.primary].id), "it still runs");
        Ok(())
    })
    .await?;
    assert_eq!(job.converged_to(1, 1).await?.primaries(), shard.replicas);
    // Only a primary that is still alive can step down.
    let log = job.nomad.cli(&["alloc", "logs", &allocations[shard.primary].id, "redis"]).await?.success()?;
    assert!(log.contains("Reconfiguring myself as a replica"), "{log}");
    ledger.verify().await?;
    job.finish()
}

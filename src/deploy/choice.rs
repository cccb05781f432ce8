//! Chooses the variables that the job is to have.

use std::net::IpAddr;

use anyhow::{Result, ensure};

use super::certificate;
use super::secrets::{self, CONSUL_ITEMS, TLS_ITEMS, USERS_ITEMS};
use super::site::{Site, backup_id, default_secrets_path, name_namespace};
use super::variables::Variables;
use crate::model::Spec;
use crate::nomad::{Fleet, Node};

/// The oldest Consul that attache is tested with. Nomad by itself asks for 1.8.
const OLDEST_CONSUL: &str = "1.7.0";

/// What the operator has asked for.
pub struct UpRequest {
    pub spec: Spec,
    pub given: Variables,
    /// They are all that the job has ever had set.
    pub is_whole: bool,
    pub tls: bool,
    pub renews_certificate: bool,
    pub mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// `up` runs the job, and chooses what the operator has left open.
    Run,
    /// Another runs it, with just the given variables.
    Prepare,
}

/// The variables in force, with the given ones over them and all that follows from those.
pub async fn variables(site: &Site, request: &UpRequest, nodes: &[Node], fleet: &Fleet) -> Result<Variables> {
    let (given, cluster) = (&request.given, site.name.id.as_str());
    let mut next = if request.mode == Mode::Run { site.variables.clone().with(given) } else { given.clone() };
    if request.mode == Mode::Prepare {
        return says_all(site, &next).await.map(|()| next);
    }
    name_namespace(site, &mut next);
    if given.flag("ephemeral") && !given.is_set("volume") {
        next.set("volume", "");
    } else if !next.flag("ephemeral") && next.text("volume").is_empty() && !given.is_set("volume") {
        next.set("volume", cluster);
    }
    if !next.text("volume").is_empty() {
        next.set("ephemeral", false);
        if next.flag("sticky_disk") && site.variables.text("volume").is_empty() && !given.is_set("sticky_disk") {
            next.set("sticky_disk", false);
        }
    }
    if site.is_new() {
        suit_consul(site, nodes, fleet, &mut next).await?;
    }
    if next.text("secrets_from") == "nomad" {
        choose_secrets(site, request, &mut next).await?;
    }
    next.include("secrets", &[]);
    ensure!(
        !request.tls || next.has_secret("redis_ca"),
        "--tls makes no certificate in Vault. Put redis_ca, redis_cert and redis_key there, and list them in `secrets`"
    );
    if !next.text("backup_to").is_empty() && !given.is_set("backup_secrets") {
        let stored = site.api.items(&default_secrets_path(&backup_id(cluster))).await?;
        let keys = ["aws_access_key_id", "aws_secret_access_key"].into_iter().filter(|item| stored.has(item));
        let shared =
            TLS_ITEMS.into_iter().chain(CONSUL_ITEMS).chain(["redis_password"]).filter(|item| next.has_secret(item));
        let token = next.flag("consul_identity").then_some("consul_token");
        next.include("backup_secrets", &keys.chain(shared).chain(token).collect::<Vec<_>>());
    }
    Ok(next)
}

/// Nothing can be chosen for a job that another runs.
async fn says_all(site: &Site, given: &Variables) -> Result<()> {
    let namespace = site.api.namespace();
    ensure!(
        namespace == Some(given.text("namespace")).filter(|named| !named.is_empty()).unwrap_or("default"),
        "set the job's variable namespace to {namespace}: {}",
        if site.is_new() { "Nomad grants the agents' rights for a whole namespace" } else { "the cluster is there" }
    );
    let has_token = given.has_secret("consul_token")
        || given.flag("consul_identity")
        || given.list("agent_env").iter().any(|name| name.contains("_TOKEN"));
    ensure!(
        has_token || !site.is_new() || !site.store.client.uses_acls().await?,
        "Consul's ACLs are on, so add consul_token to the job's variable secrets; the token is then made for you"
    );
    Ok(())
}

async fn choose_secrets(site: &Site, request: &UpRequest, next: &mut Variables) -> Result<()> {
    // A new cluster that is to be open gets its users too, so that it can be closed with no restart.
    let gets_users = next.has_secret("redis_conf") && !site.variables.has_secret("redis_conf");
    let is_closing = !next.flag("insecure") && (site.variables.flag("insecure") || !next.has_secret("redis_conf"));
    if site.is_new() || gets_users || is_closing {
        next.include("secrets", &USERS_ITEMS);
    }
    if !site.is_new() && !request.tls {
        return Ok(());
    }
    let stored = site.api.items(&secrets::path(site, next)).await?;
    if site.is_new() {
        next.include("secrets", &CONSUL_ITEMS.into_iter().filter(|item| stored.has(item)).collect::<Vec<_>>());
        if !next.flag("consul_identity") && site.store.client.uses_acls().await? {
            next.include("secrets", &["consul_token"]);
        }
    }
    // The operator's own certificate is used as it is. Ours cannot know the addresses of hosts that come later.
    if request.tls
        && !next.has_secret("redis_ca")
        && (!stored.has("redis_ca") || certificate::is_ours(&site.name.id, &stored))
    {
        let name = format!("{}.service.consul", site.store.cluster);
        for (variable, value) in [("tls_server_name", name.as_str()), ("tls_auth_clients", "optional")] {
            if !next.is_set(variable) {
                next.set(variable, value);
            }
        }
    }
    next.include("secrets", if request.tls { &TLS_ITEMS } else { &[] });
    Ok(())
}

/// The job's defaults are for a Consul agent of 1.8 or later on port 8500 of every client.
async fn suit_consul(site: &Site, nodes: &[Node], fleet: &Fleet, next: &mut Variables) -> Result<()> {
    let ready: Vec<_> = nodes.iter().filter(|node| node.is_ready()).collect();
    let is_loopback = |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    // All on one machine: its tasks reach Consul as the operator does.
    if !next.is_set("consul_addr") && ready.iter().all(|node| is_loopback(&node.address)) {
        next.set("consul_addr", site.store.client.settings().address.as_str().trim_end_matches('/'));
    }
    let details = fleet.details(&site.api, &ready, next.text("zone_meta")).await?;
    let has_old =
        details.iter().any(|own| own.consul_version.as_ref().is_some_and(|version| version.starts_with("1.7.")));
    if has_old && !next.is_set("min_consul_version") {
        next.set("min_consul_version", OLDEST_CONSUL);
    }
    Ok(())
}

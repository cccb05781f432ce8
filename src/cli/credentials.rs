//! `attache credentials`: what a client needs to connect. No other command prints a password.

use anyhow::Result;
use serde::Serialize;

use super::connect::Target;
use super::login;
use super::output::{self, Text};
use crate::deploy::Variables;
use crate::model::{Address, NodeStatus, Standing, Status};

/// Print the addresses, the user and the password with which to connect.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache credentials --cluster cache
  attache credentials --cluster cache --user admin --json")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The Redis user
    #[arg(long, env = "ATTACHE_USER", value_name = "NAME", default_value = "app")]
    user: String,
    #[command(flatten)]
    format: output::Format,
}

#[derive(Serialize)]
struct Credentials<'a> {
    seeds: Vec<String>,
    username: Option<&'a str>,
    password: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ca: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    server_name: Option<&'a str>,
}

pub async fn run(args: Args) -> Result<()> {
    let (site, login) = login::look_up(args.target.store()?, &args.user).await?;
    let status = site.status().filter(|_| site.is_running());
    let found = Credentials {
        seeds: status.into_iter().flat_map(members).map(|(_, address)| address.to_string()).collect(),
        username: login.password.as_ref().map(|_| args.user.as_str()),
        password: login.password.as_ref().map(|password| password.expose()),
        ca: login.tls.as_ref().map(|tls| tls.ca.as_str()),
        server_name: login.tls.as_ref().and_then(|tls| tls.server_name.as_deref()),
    };
    args.format.print(&found, || {
        let mut text = Text::default();
        text.line(format!(
            "seeds     {}",
            if found.seeds.is_empty() { "none; no node runs".into() } else { found.seeds.join(" ") }
        ));
        text.line(format!("username  {}", found.username.unwrap_or("none; the cluster lets anyone in")));
        found.password.iter().for_each(|password| text.line(format!("password  {password}")));
        found.server_name.iter().for_each(|name| text.line(format!("TLS name  {name}")));
        found.ca.iter().flat_map(|ca| ca.lines()).for_each(|line| text.line(line));
        text
    })
}

/// The nodes that serve clients, with their addresses.
pub fn members(status: &Status) -> impl Iterator<Item = (&NodeStatus, &Address)> {
    let serving = status.nodes.iter().filter(|node| matches!(node.role, Standing::Primary | Standing::Replica));
    serving.filter_map(|node| Some((node, node.address.as_ref()?)))
}

/// Says how to connect, without a password.
pub fn introduce(status: &Status, variables: &Variables) -> Result<()> {
    let cluster = &status.cluster;
    let seeds: Vec<_> = members(status).take(3).map(|(_, address)| address.to_string()).collect();
    let mut text = Text::default();
    text.line(format!("Seeds:        {}, or the Consul service {cluster}", seeds.join(", ")));
    text.line(format!("Credentials:  attache credentials --cluster {cluster}"));
    text.line(format!("A prompt:     attache cli --cluster {cluster}"));
    if variables.flag("insecure") {
        text.line("It lets anyone in. `attache up --var insecure=false` ends that, and turns away clients that do not log in.");
    }
    if variables.flag("ephemeral") {
        text.line("A stop of its job loses every key. `attache up --var ephemeral=false` moves it onto volumes.");
    }
    output::print(&text.finish())
}

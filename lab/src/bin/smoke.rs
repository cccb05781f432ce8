//! Checks a folder of installed binaries: each one runs, and together they form a cluster away from the checkout.

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use lab::{Cluster, Host, process};

#[derive(Parser)]
struct Args {
    /// The folder that holds attache, attache-check and attache-control
    bin: PathBuf,
}

#[tokio::main]
async fn main() -> Result<()> {
    let bin = std::path::absolute(Args::parse().bin)?;
    let mut cluster = Cluster::new(bin.join("attache")).await?;
    std::env::set_current_dir(cluster.workspace().path())?;
    for name in ["attache", "attache-check", "attache-control"] {
        let mut help = process::command(bin.join(name));
        help.arg("--help");
        process::run(help).await?.success()?;
    }

    // Everything goes by name: resolving is where a statically linked binary differs.
    cluster.defaults.redis.host = Host::Name;
    cluster.consul_flags.set("--consul-addr", format!("http://localhost:{}", cluster.consul.addr().port));
    cluster.resize(3, 3).await?;
    cluster.load(1_000).await?.verify(&mut cluster.client()).await?;
    cluster.attache(&["wait"]).await?.success()?;
    println!("{}: formed 3+3 by host name, and served 1000 keys", bin.display());
    cluster.finish()
}

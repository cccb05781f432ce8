//! The operator's view: load, sizes and balance, and one message for one cause.

mod causes;
mod sizes;

use anyhow::Result;
use lab::Cluster;
use serde_json::Value;

async fn json(cluster: &Cluster, args: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(&cluster.attache(&[args, &["--json"]].concat()).await?.stdout)?)
}

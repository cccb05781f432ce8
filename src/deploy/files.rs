//! The shipped job files, and the variables that they declare.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use hcl::eval::{Context, Evaluate};
use serde_json::Value;

pub const CLUSTER_JOB: &str = include_str!("../../nomad/redis.nomad.hcl");
pub const BACKUP_JOB: &str = include_str!("../../nomad/backup.nomad.hcl");

/// Stands before the name of a variable that only the backup job has.
pub const BACKUP_PREFIX: &str = "backup_";
/// What the backup job takes from the cluster's.
pub const SHARED: [&str; 9] = [
    "namespace",
    "datacenters",
    "driver",
    "attache_command",
    "attache_url",
    "attache_checksum",
    "attache_image",
    "consul_addr",
    "tls_server_name",
];

/// Every variable that an operator may set, with its default. The default's type is the variable's.
pub static DEFAULTS: LazyLock<BTreeMap<String, Value>> = LazyLock::new(|| {
    let own = declared(BACKUP_JOB).filter(|(name, _)| !SHARED.contains(&name.as_str()));
    declared(CLUSTER_JOB).chain(own.map(|(name, default)| (format!("{BACKUP_PREFIX}{name}"), default))).collect()
});

/// All but `cluster` and `count`, which follow from the command. One with no default is text.
fn declared(file: &str) -> impl Iterator<Item = (String, Value)> {
    let head = file.split("\nlocals {").next().unwrap_or(file);
    let blocks = hcl::parse(head).expect("the shipped job files are HCL").into_blocks();
    let variable = |block: hcl::Block| {
        let default = block.body.attributes().find(|attribute| attribute.key() == "default");
        let default =
            default.and_then(|default| serde_json::to_value(default.expr.evaluate(&Context::new()).ok()?).ok());
        Some((block.labels.first()?.as_str().to_owned(), default.unwrap_or_else(|| "".into())))
    };
    blocks.filter_map(variable).filter(|(name, _)| !["cluster", "count"].contains(&name.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::read_doc;

    #[test]
    fn the_manual_has_every_variable() {
        let manual = read_doc("docs/deploying.md") + &read_doc("docs/backup.md");
        let rows: Vec<_> = manual.lines().filter_map(|line| line.strip_prefix("| ")?.split(" |").next()).collect();
        let is_listed = |name: &&String| rows.iter().any(|row| row.contains(&format!("`{name}`")));
        assert_eq!(DEFAULTS.keys().filter(|name| !is_listed(name)).collect::<Vec<_>>(), [""; 0]);
        assert_eq!((&DEFAULTS["redis_memory_mb"], &DEFAULTS["backup_to"]), (&512.into(), &"".into()));
    }
}

//! Refuses a change that would lose keys, open the cluster, or lock its clients out.

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;

use super::secrets::USERS_ITEMS;
use super::variables::Variables;
use crate::model::{Flavor, NodeStatus, Spec, Standing, Version, memory_in_bytes};

/// A cluster that has run, and what is to become of it.
pub struct Update<'a> {
    pub before: &'a Variables,
    pub next: &'a Variables,
    /// As its leader last saw them.
    pub nodes: &'a [NodeStatus],
    pub is_running: bool,
}

impl Update<'_> {
    pub fn check(&self) -> Result<()> {
        self.keeps_its_secrets()?;
        self.keeps_its_volumes()?;
        self.fits_in_memory()
    }

    fn keeps_its_secrets(&self) -> Result<()> {
        let Self { before, next, .. } = self;
        let keeps = |item: &&str| next.has_secret(item) || !before.has_secret(item);
        ensure!(
            USERS_ITEMS.iter().all(keeps) && (before.flag("insecure") || !next.flag("insecure")),
            "this would take the cluster's passwords away. Leave out --insecure, and keep redis_conf and redis_password \
             in `secrets`"
        );
        match (before.has_secret("redis_ca"), next.has_secret("redis_ca")) {
            (true, false) => bail!("this would turn TLS off. Keep redis_ca, redis_cert and redis_key in `secrets`"),
            (false, true) if self.is_running => bail!(
                "nodes with TLS and nodes without cannot be one cluster, so it is not turned on while the job runs. Run \
                 `attache down` first, and give the clients TLS before `attache up --tls`"
            ),
            _ => Ok(()),
        }
    }

    fn keeps_its_volumes(&self) -> Result<()> {
        let volume = self.before.text("volume");
        let mut changed = ["volume", "volume_type", "volume_dir"]
            .into_iter()
            .filter(|name| self.before.text(name) != self.next.text(name));
        match changed.next().filter(|_| !volume.is_empty()) {
            Some(name) => bail!(
                "this would leave the keys behind on the volumes {volume}[N]. Keep {name} at {:?}, and leave out --ephemeral",
                self.before.text(name)
            ),
            None => Ok(()),
        }
    }

    fn fits_in_memory(&self) -> Result<()> {
        let Some(limit) = maxmemory(self.next) else { return Ok(()) };
        // A cache at its limit is always a little over it.
        let shrinks = |node: &&NodeStatus| node.memory.max.is_none_or(|max| limit < max);
        let Some(fullest) = self.nodes.iter().filter(shrinks).max_by_key(|node| node.memory.used) else {
            return Ok(());
        };
        ensure!(
            fullest.memory.used <= limit,
            "{} holds {}, and maxmemory would be {}. Set redis_memory_mb to {} or more, or add primaries first",
            fullest.shard.map_or("a node".to_owned(), |shard| format!("shard {shard}")),
            ByteSize(fullest.memory.used),
            ByteSize(limit),
            (fullest.memory.used.div_ceil(1 << 20) * 10).div_ceil(6)
        );
        Ok(())
    }

    /// The server that the nodes are to run can read what the present ones have written.
    pub fn can_read_the_data(&self, server: Version) -> Result<()> {
        match self.nodes.iter().filter_map(|node| node.version).find(|own| !own.can_send_to(server)) {
            Some(own) => bail!(
                "the nodes run {own}, whose data {:?} {}{} cannot read. Keep redis_image and redis_command at that \
                 release or a later one",
                server.flavor,
                server.major,
                if server.minor == u16::MAX { String::new() } else { format!(".{}", server.minor) }
            ),
            None => Ok(()),
        }
    }

    /// Each node can be replaced: it keeps its disk, or has a replica to hand over to.
    pub fn survives_replacement(&self, spec: Spec) -> Result<()> {
        let gets_volumes = !self.next.text("volume").is_empty();
        if !self.before.text("volume").is_empty() || (self.next.flag("sticky_disk") && !gets_volumes) {
            return Ok(());
        }
        let has_replica =
            |primary: &NodeStatus| self.nodes.iter().any(|node| node.in_sync && node.primary == primary.id);
        let mut primaries = self.nodes.iter().filter(|node| node.role == Standing::Primary && !node.slots.is_empty());
        let is_replicated = primaries.clone().next().is_none() || (spec.copies() > 1 && primaries.all(has_replica));
        let sticky = if gets_volumes { "" } else { "; or add --var sticky_disk=true" };
        ensure!(
            is_replicated,
            "this replaces every node with an empty one, and not every shard has a replica in sync to keep its keys. \
             First run `attache scale --primaries {0} --replicas {0}` and `attache wait`{sticky}",
            spec.primaries
        );
        Ok(())
    }
}

/// As the job sets it. `None` for no limit, and for a value that Redis will refuse itself.
fn maxmemory(variables: &Variables) -> Option<u64> {
    let lines = variables.list("redis_config").into_iter().flat_map(str::lines).map(str::to_lowercase);
    let mut values = lines.filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["maxmemory", value] => Some(value.trim_matches(['"', '\'']).to_owned()),
        _ => None,
    });
    let Some(value) = values.next_back() else {
        return (variables.number("redis_memory_mb").checked_mul(6)? / 10).checked_mul(1 << 20);
    };
    memory_in_bytes(&value).filter(|bytes| *bytes > 0)
}

/// The release that an official image's tag names. With no minor number, that is the latest of its major one.
pub fn server_in(image: &str) -> Option<Version> {
    let (name, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    let flavor = [("redis", Flavor::Redis), ("valkey", Flavor::Valkey)].into_iter().find(|(own, _)| *own == name)?.1;
    release(flavor, tag)
}

/// The release that a server's `--version` names.
pub fn server_that_says(words: &str) -> Option<Version> {
    let flavor = if words.starts_with("Redis") { Flavor::Redis } else { Flavor::Valkey };
    release(flavor, words.split_whitespace().find_map(|word| word.strip_prefix("v="))?)
}

fn release(flavor: Flavor, text: &str) -> Option<Version> {
    let mut numbers = text.split('-').next()?.split('.').map(|number| number.parse().ok());
    Some(Version { flavor, major: numbers.next()??, minor: numbers.next().unwrap_or(Some(u16::MAX))?, patch: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(assignments: &[&str]) -> Variables {
        let mut variables = Variables::default();
        assignments.iter().for_each(|assignment| variables.assign(assignment).unwrap());
        variables
    }

    #[test]
    fn maxmemory_is_read_as_redis_reads_it() {
        assert_eq!(maxmemory(&variables(&[])), Some(307 << 20));
        for (lines, bytes) in [
            (r#"["maxmemory 1gb", "MAXMEMORY  5MB", "maxmemory-policy noeviction"]"#, Some(5 << 20)),
            (r#"["maxmemory 2m"]"#, Some(2_000_000)),
            (r#"["maxmemory 0"]"#, None),
        ] {
            assert_eq!(maxmemory(&variables(&[&format!("redis_config={lines}")])), bytes, "{lines}");
        }
    }

    #[test]
    fn an_image_is_older_only_if_its_name_and_tag_say_so() {
        let running = Version { flavor: Flavor::Redis, major: 8, minor: 4, patch: 1 };
        let reads_it = |image| server_in(image).map(|server| running.can_send_to(server));
        for image in ["redis:7.4.2-alpine", "mirror:5000/library/redis:8.2@sha256:0", "valkey/valkey:9", "redis:7"] {
            assert_eq!(reads_it(image), Some(false), "{image}");
        }
        assert_eq!(["redis:8", "redis:8.4-bookworm"].map(reads_it), [Some(true); 2]);
        assert_eq!(["redis", "redis:latest", "mirror:5000/redis", "our-cache:1.0"].map(reads_it), [None; 4]);
    }

    #[test]
    fn no_variable_may_carry_a_secret() {
        for assignment in [
            r#"redis_config=["save 60 1\n RequirePass hunter2"]"#,
            r#"agent_env={ ATTACHE_CONSUL_TOKEN = "hunter2" }"#,
            "attache_url=https://me:hunter2@files/attache",
        ] {
            let said = variables(&[assignment]).ensure_public().unwrap_err().to_string();
            assert!(said.contains("not secret") && !said.contains("hunter2"), "{said}");
        }
        variables(&[r#"agent_env={ ATTACHE_CONSUL_TOKEN_FILE = "/token" }"#]).ensure_public().unwrap();
    }
}

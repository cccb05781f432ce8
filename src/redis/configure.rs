//! The commands that change a node's settings and users while it runs. The server takes all of them while it loads.

use std::collections::BTreeMap;

use super::{Connection, Connector, Error, Fault};
use crate::credentials::Secret;
use crate::credentials::users::{Password, ReplicationLogin, UserRules};
use crate::model::ProcessId;

/// Rules are tried on this user before any other is given them. It exists only for that moment.
pub const TRIAL_USER: &str = "attache-trial";

/// A rule that the server does not take.
pub struct BadRule {
    /// Which of the rules it is, counted from 1, if the server has said so.
    pub position: Option<usize>,
    pub cause: String,
}

impl Connection {
    async fn info_field(&self, section: &str, name: &str) -> Result<String, Error> {
        let info: String = self.call(redis::cmd("INFO").arg(section)).await?;
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.map(str::to_owned).ok_or_else(|| self.error(Fault::Unreadable(format!("INFO has no {name}"))))
    }

    pub async fn process(&self) -> Result<ProcessId, Error> {
        Ok(ProcessId::new(&self.info_field("server", "run_id").await?))
    }

    /// The memory that counts against `maxmemory`. A node that is loading does not know that yet.
    pub async fn memory_used(&self) -> Result<u64, Error> {
        if self.info_field("persistence", "loading").await? != "0" {
            return Err(self.error(Fault::Loading));
        }
        let bytes = async |name| Ok::<_, Error>(self.info_field("memory", name).await?.parse::<u64>().unwrap_or(0));
        Ok(bytes("used_memory").await?.saturating_sub(bytes("mem_not_counted_for_evict").await?))
    }

    /// The values of those settings that the server has, in its normal form. Redis 6.2 takes one name at a time.
    pub async fn config_get(&self, names: &[&str]) -> Result<BTreeMap<String, String>, Error> {
        let mut commands = redis::pipe();
        names.iter().for_each(|name| _ = commands.cmd("CONFIG").arg("GET").arg(name));
        let mut values = BTreeMap::new();
        for reply in self.pipeline(&commands).await? {
            values.extend(self.decode::<Vec<(String, String)>>(reply)?);
        }
        Ok(values)
    }

    /// Gives the server's words if it refuses the value.
    pub async fn config_set(&self, name: &str, value: &str) -> Result<Result<(), String>, Error> {
        match self.call(redis::cmd("CONFIG").arg("SET").arg(name).arg(value)).await {
            Err(Error { fault: Fault::Reply { detail, .. }, .. }) => {
                Ok(Err(format!("{:.300}", detail.split_once(" - ").map_or(detail.as_str(), |(_, cause)| cause))))
            }
            outcome => outcome.map(Ok),
        }
    }

    pub async fn replication_login(&self) -> Result<ReplicationLogin, Error> {
        let mut values = self.config_get(&["masteruser", "masterauth"]).await?;
        let mut take = |name| values.remove(name).unwrap_or_default();
        Ok(ReplicationLogin { user: take("masteruser"), password: Secret::new(&take("masterauth")) })
    }

    /// A link that is up stays up.
    pub async fn set_replication_login(&self, login: &ReplicationLogin) -> Result<(), Error> {
        let mut commands = redis::pipe();
        commands.cmd("CONFIG").arg(("SET", "masteruser", &login.user));
        self.all(commands.cmd("CONFIG").arg(("SET", "masterauth", login.password.expose()))).await
    }

    /// Every user, with its rules as the server writes them.
    pub async fn users(&self) -> Result<BTreeMap<String, UserRules>, Error> {
        let lines: Vec<Vec<u8>> = self.call(redis::cmd("ACL").arg("LIST")).await?;
        let user = |line: &Vec<u8>| {
            let line = String::from_utf8_lossy(line);
            let (name, rules) = line.strip_prefix("user ")?.split_once(' ')?;
            Some((name.to_owned(), UserRules::of(rules)))
        };
        Ok(lines.iter().filter_map(user).collect())
    }

    /// Gives a user just these rules, in one step. That closes no connection, unless `disconnects` asks for it.
    pub async fn set_user(&self, name: &str, rules: &UserRules, disconnects: bool) -> Result<(), Error> {
        let mut commands = redis::pipe();
        commands.cmd("ACL").arg(("SETUSER", name, "reset")).arg(&rules.0);
        if disconnects {
            commands.cmd("CLIENT").arg(("KILL", "USER", name));
        }
        self.all(&commands).await.map_err(|error| match error.fault {
            Fault::Reply { code, detail } => self.error(Fault::Reply { code, detail: bad_rule(rules, &detail).cause }),
            _ => error,
        })
    }

    /// The server closes the user's connections.
    pub async fn delete_user(&self, name: &str) -> Result<(), Error> {
        self.call(redis::cmd("ACL").arg("DELUSER").arg(name)).await
    }

    /// Finds out whether the server takes these rules, and changes nothing.
    pub async fn try_rules(&self, rules: &UserRules) -> Result<Option<BadRule>, Error> {
        let mut commands = redis::pipe();
        commands.cmd("ACL").arg(("SETUSER", TRIAL_USER, "reset")).arg(&rules.0).arg("off");
        match self.all(commands.cmd("ACL").arg(("DELUSER", TRIAL_USER))).await {
            Err(Error { fault: Fault::Reply { detail, .. }, .. }) => Ok(Some(bad_rule(rules, &detail))),
            outcome => outcome.map(|()| None),
        }
    }

    /// Which of these harmless commands a user with these rules could not run. Redis 6.2 has no `ACL DRYRUN`, so this
    /// logs in as such a user.
    pub async fn denied_under(
        &self,
        connector: &Connector,
        rules: &UserRules,
        password: Secret,
        harmless: &[&'static str],
    ) -> Result<Vec<&'static str>, Error> {
        self.set_user(TRIAL_USER, &rules.with_passwords(&[Password::Clear(password.clone())]), false).await?;
        let denied = async { connector.log_in_as(self.address(), TRIAL_USER, &password).await?.denied(harmless).await };
        let denied = denied.await;
        self.delete_user(TRIAL_USER).await.and(denied)
    }
}

/// The server's message quotes the rule, which after a stray space is a piece of a password.
fn bad_rule(rules: &UserRules, detail: &str) -> BadRule {
    let position = rules.0.iter().position(|rule| detail.contains(&format!("'{rule}'"))).map(|position| position + 1);
    let cause = detail.rsplit_once("': ").map_or("Syntax error", |(_, cause)| cause);
    BadRule { position, cause: format!("{:.120}", cause.split(". ").next().unwrap_or(cause)) }
}

//! Reads a node's users, libraries, indexes and settings, as far as the agent's user may; and copies libraries.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use clap::ValueEnum;
use redis::{Cmd, FromRedisValue, Value};

use super::configure::TRIAL_USER;
use super::{Connection, Error, Fault, Vitals};
use crate::credentials::users::shown_name;
use crate::model::{Digest, Right, Setting, Setup, User};

impl Connection {
    /// Asks for nothing that is `denied`, since each refusal goes into the server's ACL log. `libraries` are those of
    /// an earlier reading, if they still hold. The rights to empty a disk are tried only on a node that `is_outside` the
    /// cluster, and `is_open` is left for the caller to find out.
    pub async fn setup(
        &self,
        vitals: &Vitals,
        denied: BTreeSet<Right>,
        libraries: Option<BTreeMap<String, Digest>>,
        is_outside: bool,
    ) -> Result<Setup, Error> {
        let (mut reader, signs) = (SetupReader { connection: self, denied }, &vitals.signs);
        if is_outside {
            let denied = self.denied_disk_rights(vitals.keys > 0, |right| reader.denied.contains(right)).await?;
            reader.denied.extend(denied);
        }
        let mut settings = reader.settings().await?;
        settings.insert(Setting::MaxmemoryPolicy, signs.policy.clone());
        Ok(Setup {
            users: reader.users().await?.map(|users| {
                users
                    .into_iter()
                    .filter(|(name, _)| name != TRIAL_USER)
                    .map(|(name, user)| (shown_name(&name).to_owned(), user))
                    .collect()
            }),
            modules: Some(signs.modules.clone()),
            libraries: match libraries {
                _ if signs.libraries == 0 => Some(BTreeMap::new()),
                None => reader.libraries().await?,
                known => known,
            },
            library_count: signs.libraries,
            indexes: match signs.modules.contains_key("search") {
                true => reader.ask(Right::IndexList, &redis::cmd("FT._LIST")).await?,
                false => None,
            },
            settings,
            needs_replicas: signs.good_replicas.is_some(),
            is_open: false,
            denied: reader.denied,
        })
    }

    /// Loads this node's function libraries into the primary `target`, in place of any of the same names.
    pub async fn copy_libraries(&self, target: &Self) -> Result<(), Error> {
        let payload: Vec<u8> = self.call(&command("FUNCTION DUMP")).await?;
        match target.call(command("FUNCTION RESTORE").arg(&payload).arg("REPLACE")).await {
            // A spare keeps its old libraries, and a function may have moved from one to another since.
            Err(Error { fault: Fault::Reply { detail, .. }, .. }) if detail.contains("already exists") => {
                target.call(command("FUNCTION RESTORE").arg(&payload).arg("FLUSH")).await
            }
            outcome => outcome,
        }
    }
}

struct SetupReader<'a> {
    connection: &'a Connection,
    denied: BTreeSet<Right>,
}

impl SetupReader<'_> {
    /// `None` without the right, and if the server has no answer to give.
    async fn ask<T: FromRedisValue>(&mut self, right: Right, command: &Cmd) -> Result<Option<T>, Error> {
        if self.denied.contains(&right) {
            return Ok(None);
        }
        match self.connection.call(command).await {
            Ok(reply) => return Ok(Some(reply)),
            Err(Error { fault: Fault::Permission(_), .. }) => drop(self.denied.insert(right)),
            Err(Error { fault: Fault::Reply { .. } | Fault::Unreadable(_), .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    async fn users(&mut self) -> Result<Option<BTreeMap<String, Option<User>>>, Error> {
        if let Some(lines) = self.ask::<Vec<Vec<u8>>>(Right::AclList, &command("ACL LIST")).await? {
            return Ok(Some(lines.iter().filter_map(|line| user(&String::from_utf8_lossy(line))).collect()));
        }
        let names = self.ask::<Vec<Vec<u8>>>(Right::AclUsers, &command("ACL USERS")).await?;
        Ok(names.map(|names| names.iter().map(|name| (String::from_utf8_lossy(name).into_owned(), None)).collect()))
    }

    async fn settings(&mut self) -> Result<BTreeMap<Setting, String>, Error> {
        if self.ask::<Value>(Right::ConfigGet, &command("CONFIG GET timeout")).await?.is_none() {
            return Ok(BTreeMap::new());
        }
        let (settings, mut commands) = (Setting::value_variants().iter().copied(), redis::pipe());
        // Redis 6.2 takes one name at a time.
        settings.clone().for_each(|setting| _ = commands.cmd("CONFIG").arg("GET").arg(setting.to_string()));
        let replies = self.connection.pipeline(&commands).await?;
        let value = |(setting, reply)| Some((setting, self.connection.decode::<(String, String)>(reply).ok()?.1));
        Ok(settings.zip(replies).filter_map(value).collect())
    }

    async fn libraries(&mut self) -> Result<Option<BTreeMap<String, Digest>>, Error> {
        // Asked only so that a missing right is known before a move needs it.
        self.ask::<Value>(Right::FunctionDump, &command("FUNCTION DUMP")).await?;
        let listed: Option<Vec<HashMap<String, Value>>> =
            self.ask(Right::FunctionList, &command("FUNCTION LIST WITHCODE")).await?;
        let library = |fields: &HashMap<String, Value>| {
            let bytes = |name| Vec::<u8>::from_redis_value_ref(fields.get(name)?).ok();
            Some((String::from_utf8_lossy(&bytes("library_name")?).into_owned(), digest(bytes("library_code")?)))
        };
        Ok(listed.map(|listed| listed.iter().filter_map(library).collect()))
    }
}

pub(super) fn command(words: &str) -> Cmd {
    Cmd::new().arg(words.split(' ').collect::<Vec<_>>()).take()
}

/// One line of `ACL LIST`.
fn user(line: &str) -> Option<(String, Option<User>)> {
    let mut words = line.strip_prefix("user ")?.split(' ');
    let name = words.next()?.to_owned();
    let (mut passwords, rules): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with('#') || *word == "nopass");
    passwords.sort_unstable();
    // The server adds these by itself, depending on how the user was made.
    let rules: Vec<_> =
        rules.into_iter().filter(|word| !["sanitize-payload", "resetchannels"].contains(word)).collect();
    Some((name, Some(User { rules: digest(rules), passwords: digest(passwords) })))
}

fn digest(value: impl Hash) -> Digest {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    Digest(hasher.finish())
}

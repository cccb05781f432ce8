//! Tries a users file before any user is changed by it. One that Redis could not start with is refused, and so is one
//! that would lock the agents or the replicas out.

use std::collections::BTreeMap;

use super::admin::Admin;
use crate::agent::state::Agent;
use crate::credentials::Secret;
use crate::credentials::users::{DEFAULT_USER, ReplicationLogin, UserRules, UsersFile};
use crate::redis::{self, BadRule, harmless};

/// Lines that Redis reads at its start, and that `CONFIG GET` does not know.
const NO_SETTINGS: [&str; 3] = ["rename-command", "loadmodule", "include"];

#[derive(Debug, thiserror::Error)]
pub enum Objection {
    #[error("line {0} is neither about a user nor a setting that Redis knows")]
    UnknownLine(usize),
    #[error("Redis refuses {} on line {line}, of the user {user:.40?}: {cause}", position.map_or("a rule".to_owned(), |position| format!("rule {position}")))]
    BadRule { line: usize, user: String, position: Option<usize>, cause: String },
    #[error("it has no line for the user default, without which a node that restarts lets anyone in")]
    NoDefault,
    #[error("the agents could no longer log in as the user {0:.40?}")]
    LocksAgentsOut(String),
    #[error("the replicas could no longer log in as the user {0:.40?}; masteruser and masterauth must match its line")]
    LocksReplicasOut(String),
    #[error("the user {user:.40?}, which attache depends on, could no longer run {}", commands.join(", "))]
    TakesRights { user: String, commands: Vec<&'static str> },
    #[error("the system gives no random numbers")]
    NoRandom,
    #[error(transparent)]
    Unanswered(#[from] redis::Error),
}

/// `accepted` is the last file that passed, whose lines are not tried again.
pub async fn check(
    agent: &Agent,
    admin: &Admin,
    file: &UsersFile,
    accepted: Option<&UsersFile>,
    password: Option<&Secret>,
) -> Result<(), Objection> {
    let node = &admin.connection;
    // A misspelt `user` would otherwise pass for a user that was removed.
    for (line, name) in file.other_lines.iter().filter(|(_, name)| !NO_SETTINGS.contains(&name.as_str())) {
        let is_a_name = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        if !is_a_name || node.config_get(&[name]).await?.is_empty() {
            return Err(Objection::UnknownLine(*line));
        }
    }
    let before = |user: &str| accepted.and_then(|accepted| accepted.rules(user));
    for (user, line) in file.users.iter().filter(|(user, line)| before(user) != Some(&line.rules)) {
        if let Some(BadRule { position, cause }) = node.try_rules(&line.rules).await? {
            return Err(Objection::BadRule { line: line.number, user: user.clone(), position, cause });
        }
    }
    let present = node.users().await?;
    let is_off = present.get(DEFAULT_USER).is_some_and(|rules| !rules.is_on());
    if (is_off || before(DEFAULT_USER).is_some_and(|rules| !rules.is_open())) && file.rules(DEFAULT_USER).is_none() {
        return Err(Objection::NoDefault);
    }

    // The user default is left as it is unless the file names it.
    let mut users: BTreeMap<_, _> = file.users.iter().map(|(user, line)| (user.clone(), line.rules.clone())).collect();
    users.entry(DEFAULT_USER.to_owned()).or_insert_with(|| present.get(DEFAULT_USER).cloned().unwrap_or_default());

    let usual = agent.connector.username();
    let usual = [usual, DEFAULT_USER].into_iter().find(|user| {
        let has_password = |rules: &UserRules| {
            password.is_some_and(|password| rules.accepts(password) || !rules.clear_passwords().is_empty())
        };
        users
            .get(*user)
            .is_some_and(|rules| rules.is_open() || (*user == usual && rules.is_on() && has_password(rules)))
    });
    let usual = usual.ok_or_else(|| Objection::LocksAgentsOut(agent.connector.username().to_owned()))?;
    let is_usable = |rules: &UserRules| rules.is_on() && !rules.clear_passwords().is_empty();
    // An agent that gets in without a login is about to need the user that is named for this.
    let own = admin.user.as_ref().or(agent.config.config_user.as_ref().filter(|user| users.contains_key(*user)));
    if let Some(own) = own.filter(|own| !users.get(*own).is_some_and(is_usable)) {
        return Err(Objection::LocksAgentsOut(own.clone()));
    }
    let changing = [&harmless::SETTINGS[..], &harmless::USERS].concat();
    let mut needs = vec![(usual, [&harmless::WATCHING[..], &harmless::STEPS].concat())];
    needs.push((own.map_or(usual, String::as_str), changing));

    let present_login = node.replication_login().await?;
    let login = file.replication.as_ref().unwrap_or(&present_login);
    match lets_replicas_in(&users, login) {
        true => needs.push((login.acting_user(), harmless::REPLICATING.to_vec())),
        false if lets_replicas_in(&present, &present_login) => {
            return Err(Objection::LocksReplicasOut(login.acting_user().to_owned()));
        }
        // A cluster that has never had a replica may have no login for one.
        false => {}
    }

    let is_same_login = accepted.is_some_and(|accepted| accepted.replication == file.replication);
    for (user, commands) in needs {
        let is_changed =
            |rules: &&UserRules| !is_same_login || before(user).map(UserRules::rights) != Some(rules.rights());
        let Some(rules) = file.rules(user).filter(is_changed) else { continue };
        let password = Secret::random().ok_or(Objection::NoRandom)?;
        let commands = node.denied_under(&agent.connector, rules, password, &commands).await?;
        if !commands.is_empty() {
            return Err(Objection::TakesRights { user: user.to_owned(), commands });
        }
    }
    Ok(())
}

fn lets_replicas_in(users: &BTreeMap<String, UserRules>, login: &ReplicationLogin) -> bool {
    users.get(login.acting_user()).is_some_and(|rules| rules.accepts(&login.password))
}

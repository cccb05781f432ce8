//! Gives the node the users of the file, and puts back those that were changed by hand.
//!
//! The nodes get an edit at different times. So the logins that the agents and the replicas have been using go on
//! working, and the replicas keep to theirs, until every node has the new ones.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::admin::Admin;
use super::lockout::{self, Objection};
use crate::agent::state::Agent;
use crate::credentials::Secret;
use crate::credentials::users::{DEFAULT_USER, Password, UserRules, UsersFile, shown_name};
use crate::model::{ProcessId, UsersRefusal, UsersState};
use crate::redis::Error;

/// An editor writes a file in place, and its first half would pass for one without the other users.
const STANDS_STILL: Duration = Duration::from_millis(200);
/// How long an edit is given to reach the other nodes, if the file names no revision by which the leader could tell.
const SPREADS_WITHIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LiveUsers {
    /// The file's text, or why it cannot be read.
    text: Option<Result<String, String>>,
    /// What it says, until the node has been asked about that.
    untried: Option<Edit>,
    /// An edit that was refused is tried again with another password file, or on another process.
    refused: Option<(Edit, Option<Secret>)>,
    accepted: Option<Edit>,
    process: Option<ProcessId>,
    /// Each user's rules as they were sent, and as the server then listed them.
    taken: BTreeMap<String, (UserRules, UserRules)>,
    pub state: UsersState,
}

#[derive(Clone)]
struct Edit {
    file: UsersFile,
    revision: Option<u64>,
    read_at: Instant,
    is_everywhere: bool,
}

impl LiveUsers {
    /// Reads the file, and tells whether it has changed.
    pub async fn read(&mut self, path: &Path) -> bool {
        let read = || std::fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()));
        let text = read();
        if self.text.as_ref() == Some(&text) {
            return false;
        }
        sleep(STANDS_STILL).await;
        if read() != text {
            return false;
        }
        let revision = text.as_deref().ok().and_then(UsersFile::revision_in);
        let file = text.clone().and_then(|text| UsersFile::parse(&text).map_err(|error| error.to_string()));
        self.state.refusal = file.clone().err().map(|why| UsersRefusal { revision, why });
        self.untried = file.ok().map(|file| Edit { file, revision, read_at: Instant::now(), is_everywhere: false });
        (self.text, self.refused) = (Some(text), None);
        true
    }

    /// What a user's password may be on this node or another: the file's first, and then that of the last good one.
    pub fn passwords_of(&self, user: &str) -> Vec<Secret> {
        let edits = self.untried.iter().chain(&self.accepted).chain(self.refused.iter().map(|(edit, _)| edit));
        edits.filter_map(|edit| edit.file.rules(user)).flat_map(UserRules::clear_passwords).collect()
    }

    /// Returns what it has put back, in words. `everywhere` is the revision that every node has.
    pub async fn keep(
        &mut self,
        agent: &Agent,
        admin: &Admin,
        password: Option<&Secret>,
        everywhere: Option<u64>,
    ) -> Result<Vec<String>, Error> {
        let has_restarted = self.process.replace(admin.process.clone()).is_none_or(|last| last != admin.process);
        if has_restarted {
            self.taken.clear();
        }
        if let Some((edit, _)) = self.refused.take_if(|(_, tried)| has_restarted || tried.as_ref() != password) {
            self.untried = Some(edit);
        }
        if let Some(edit) = self.untried.clone() {
            let accepted = self.accepted.as_ref().map(|accepted| &accepted.file);
            match lockout::check(agent, admin, &edit.file, accepted, password).await {
                Ok(()) => (self.accepted, self.state.refusal) = (Some(edit), None),
                Err(Objection::Unanswered(error)) => return Err(error),
                Err(objection) => {
                    self.state.refusal = Some(UsersRefusal { revision: edit.revision, why: objection.to_string() });
                    self.refused = Some((edit, password.cloned()));
                }
            }
            self.untried = None;
        }
        let Some(edit) = &mut self.accepted else { return Ok(Vec::new()) };
        edit.is_everywhere |= match edit.revision {
            Some(revision) => everywhere == Some(revision),
            None => edit.read_at.elapsed() >= SPREADS_WITHIN,
        };
        let edit = edit.clone();
        self.apply(agent, admin, &edit).await
    }

    async fn apply(&mut self, agent: &Agent, admin: &Admin, edit: &Edit) -> Result<Vec<String>, Error> {
        let (node, file, mut put_back) = (&admin.connection, &edit.file, Vec::new());
        let (present, login) = (node.users().await?, node.replication_login().await?);
        let in_use = [agent.connector.username(), login.acting_user()];
        let is_spared = |user: &str| !edit.is_everywhere && in_use.contains(&user);
        let is_settled = self.state.revision == edit.revision && !self.state.keeps_old_logins && !self.taken.is_empty();

        let new_login = file.replication.as_ref().filter(|wanted| **wanted != login);
        let mut keeps_old_logins = new_login.is_some() && !edit.is_everywhere;
        // Before the user that the replicas have been using is shut out.
        if let Some(wanted) = new_login.filter(|_| edit.is_everywhere) {
            node.set_replication_login(wanted).await?;
            put_back.extend(is_settled.then(|| "put masteruser and masterauth back".to_owned()));
        }
        for (user, line) in &file.users {
            let now = present.get(user);
            let rules = match now.filter(|_| is_spared(user)) {
                Some(now) => with_old_logins(&line.rules, now),
                None => Some(line.rules.clone()),
            };
            keeps_old_logins |= rules.as_ref() != Some(&line.rules);
            let Some(rules) = rules else { continue };
            let taken = self.taken.get(user).filter(|(sent, _)| *sent == rules);
            if taken.is_some_and(|(_, listed)| now.is_some_and(|now| is_same(listed, now))) {
                continue;
            }
            put_back.extend(taken.map(|_| format!("put the user {user:.40?} back as the secret has it")));
            // Redis leaves the connections of a user that is turned off, or that has needed no password until now.
            let is_shut_out = !rules.is_on() || (now.is_some_and(UserRules::is_open) && !rules.is_open());
            node.set_user(user, &rules, is_shut_out).await?;
            self.taken.insert(user.clone(), (rules, node.users().await?.remove(user).unwrap_or_default()));
        }
        for user in present.keys().filter(|user| *user != DEFAULT_USER && !file.users.contains_key(*user)) {
            if is_spared(user) {
                keeps_old_logins = true;
                continue;
            }
            node.delete_user(user).await?;
            let is_by_hand = self.taken.remove(user).is_none() && is_settled;
            put_back.extend(
                is_by_hand
                    .then(|| format!("delete the user {:.40?}, which the secret does not have", shown_name(user))),
            );
        }
        self.taken.retain(|user, _| file.users.contains_key(user) || is_spared(user));
        (self.state.revision, self.state.keeps_old_logins) = (edit.revision, keeps_old_logins);
        Ok(put_back)
    }
}

/// The new rules of a user that others log in as, with the passwords that it has now. `None` if no such rules would
/// still let them in, so that the user stays as it is.
fn with_old_logins(new: &UserRules, now: &UserRules) -> Option<UserRules> {
    if !now.is_on() || new.is_open() {
        return Some(new.clone());
    }
    let hashes: Vec<_> = new.passwords().iter().map(Password::hash).collect();
    let old = now.passwords().into_iter().filter(|password| !hashes.contains(&password.hash()));
    (new.is_on() && !now.is_open()).then(|| UserRules(new.0.iter().cloned().chain(old.map(|one| one.rule())).collect()))
}

/// Redis 6.2 lists a user's commands in the order of a hash table.
fn is_same(one: &UserRules, other: &UserRules) -> bool {
    BTreeSet::from_iter(&one.0) == BTreeSet::from_iter(&other.0)
}

//! The file of users that redis.conf includes. No error repeats a word of it but a user's name: after a slip, any other
//! may be a piece of a password.

mod user;
mod words;

use std::collections::BTreeMap;

pub use user::{Password, UserRules};

use super::Secret;

pub const DEFAULT_USER: &str = "default";
const LARGEST: usize = 1 << 20;
/// The job ends the file with this and the secret's index or version.
const REVISION: &str = "# revision ";
/// While a cluster stays open, this stands before each line that would shut out a client or a replica with no login.
const WHEN_CLOSED: &str = "# when closed: ";
const REPLICATION_USER: [&str; 2] = ["masteruser", "primaryuser"];
const REPLICATION_PASSWORD: [&str; 2] = ["masterauth", "primaryauth"];

const PASSWORD_MARKS: [char; 2] = ['>', '#'];

/// A name that a node lists, without what may be a password that was typed onto it.
pub fn shown_name(name: &str) -> &str {
    name.split_inclusive(PASSWORD_MARKS).next().unwrap_or_default()
}

/// Why the file cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UsersError {
    #[error("the file has over {LARGEST} bytes")]
    TooLarge,
    #[error("the file begins with a byte-order mark, which Redis does not read")]
    ByteOrderMark,
    #[error("line {0} has a quote that is not closed, or that is followed by more of the word")]
    Quotes(usize),
    #[error("line {0} has too few or too many words")]
    Words(usize),
    #[error("line {0} has > or # in the user's name, as if a space were missing before a password")]
    Name(usize),
    #[error("line {0} is the second for the user {1:.40?}")]
    Twice(usize, String),
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct UsersFile {
    pub users: BTreeMap<String, UserLine>,
    /// `None` if the file leaves that to redis.conf.
    pub replication: Option<ReplicationLogin>,
    /// The number and the first word of each line that is about something else.
    pub other_lines: Vec<(usize, String)>,
    lines: Vec<String>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct UserLine {
    pub number: usize,
    pub rules: UserRules,
}

/// How a replica logs in to its primary. Either part may be empty.
#[derive(Clone, PartialEq, Eq)]
pub struct ReplicationLogin {
    pub user: String,
    pub password: Secret,
}

impl ReplicationLogin {
    /// Without a password a replica does not log in at all.
    pub fn acting_user(&self) -> &str {
        if self.user.is_empty() || self.password.expose().is_empty() { DEFAULT_USER } else { &self.user }
    }
}

impl UsersFile {
    pub fn parse(text: &str) -> Result<Self, UsersError> {
        if text.len() > LARGEST {
            return Err(UsersError::TooLarge);
        } else if text.starts_with('\u{feff}') {
            return Err(UsersError::ByteOrderMark);
        }
        let mut file = Self { lines: text.lines().map(str::to_owned).collect(), ..Self::default() };
        let (mut replication_user, mut replication_password, mut required) = (String::new(), None, None);
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim_start().starts_with('#')) {
            let words = words::split(line).ok_or(UsersError::Quotes(number))?;
            let Some((first, rest)) = words.split_first() else { continue };
            let first = first.to_lowercase();
            let only = || if let [only] = rest { Ok(only.clone()) } else { Err(UsersError::Words(number)) };
            match first.as_str() {
                "user" => {
                    let (name, rules) = rest.split_first().ok_or(UsersError::Words(number))?;
                    if name.contains(PASSWORD_MARKS) {
                        return Err(UsersError::Name(number));
                    }
                    let line = UserLine { number, rules: UserRules(rules.to_vec()) };
                    if file.users.insert(name.clone(), line).is_some() {
                        return Err(UsersError::Twice(number, name.clone()));
                    }
                }
                "requirepass" => required = Some((number, only()?)),
                name if REPLICATION_USER.contains(&name) => replication_user = only()?,
                name if REPLICATION_PASSWORD.contains(&name) => replication_password = Some(Secret(only()?)),
                _ => file.other_lines.push((number, first)),
            }
        }
        if let Some((number, password)) = required.filter(|(_, password)| !password.is_empty()) {
            let rules = UserRules::of("on ~* &* +@all").with_passwords(&[Password::Clear(Secret(password))]);
            file.users.entry(DEFAULT_USER.to_owned()).or_insert(UserLine { number, rules });
        }
        file.replication = replication_password.map(|password| ReplicationLogin { user: replication_user, password });
        Ok(file)
    }

    /// The index or version of the secret that a file was made from, whether or not the rest can be read.
    pub fn revision_in(text: &str) -> Option<u64> {
        text.lines().rev().find_map(|line| line.strip_prefix(REVISION)?.trim().parse().ok())
    }

    pub fn rules(&self, user: &str) -> Option<&UserRules> {
        self.users.get(user).map(|line| &line.rules)
    }

    /// Redis lets anybody in unless the file says otherwise.
    pub fn is_open(&self) -> bool {
        self.rules(DEFAULT_USER).is_none_or(UserRules::is_open)
    }

    /// Its text with other rules for one user, or without that user. All other lines stay as they are.
    pub fn with_user(&self, name: &str, rules: Option<&UserRules>) -> String {
        let line = rules.map(|rules| words::join(&[&["user".to_owned(), name.to_owned()][..], &rules.0].concat()));
        let place = self.users.get(name).map_or(self.lines.len()..self.lines.len(), |old| old.number - 1..old.number);
        let mut lines = self.lines.clone();
        lines.splice(place, line);
        text(lines)
    }

    /// Its text with another password for the replicas to log in with, also where that waits for the closing.
    pub fn with_replication_password(&self, password: &Secret) -> String {
        let rewrite = |line: &String| {
            let (mark, own) = line.strip_prefix(WHEN_CLOSED).map_or(("", line.as_str()), |own| (WHEN_CLOSED, own));
            match directive(own).filter(|(name, _)| REPLICATION_PASSWORD.contains(&name.as_str())) {
                Some((name, _)) => mark.to_owned() + &words::join(&[name, password.expose().to_owned()]),
                None => line.clone(),
            }
        };
        text(self.lines.iter().map(rewrite))
    }

    /// Its text for a cluster that stays open: every user exists, and nobody has to log in yet.
    pub fn opened(&self) -> String {
        let shuts_out = |(name, first): (String, Option<String>)| match name.as_str() {
            "user" => first.as_deref() == Some(DEFAULT_USER),
            name => name == "requirepass" || REPLICATION_USER.contains(&name) || REPLICATION_PASSWORD.contains(&name),
        };
        let mark = |line: &String| if directive(line).is_some_and(shuts_out) { WHEN_CLOSED } else { "" };
        text(self.lines.iter().map(|line| format!("{}{line}", mark(line))))
    }

    /// Its text as it was before it was [opened](Self::opened).
    pub fn closed(&self) -> String {
        text(self.lines.iter().map(|line| line.strip_prefix(WHEN_CLOSED).unwrap_or(line).to_owned()))
    }

    pub fn awaits_closing(&self) -> bool {
        self.lines.iter().any(|line| line.starts_with(WHEN_CLOSED))
    }
}

/// The rules in what an operator has typed, as redis.conf would have them.
pub fn typed_rules(text: &str) -> Option<UserRules> {
    words::split(text).map(UserRules)
}

/// A line's first word in lower case, and its second.
fn directive(line: &str) -> Option<(String, Option<String>)> {
    let mut words = words::split(line)?.into_iter();
    Some((words.next()?.to_lowercase(), words.next()))
}

fn text(lines: impl IntoIterator<Item = String>) -> String {
    lines.into_iter().map(|line| line + "\n").collect()
}

#[cfg(test)]
mod tests;

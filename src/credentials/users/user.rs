//! One ACL user's rules, and who they let in. It has no `Debug`, so that it cannot be printed by accident.

use ring::digest::{SHA256, digest};

use crate::credentials::Secret;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct UserRules(pub Vec<String>);

/// One of a user's passwords.
#[derive(Clone, PartialEq, Eq)]
pub enum Password {
    Clear(Secret),
    Hash(String),
}

impl Password {
    pub fn hash(&self) -> String {
        match self {
            Self::Clear(password) => hex::encode(digest(&SHA256, password.expose().as_bytes())),
            Self::Hash(hash) => hash.clone(),
        }
    }

    /// The rule that adds it.
    pub fn rule(&self) -> String {
        match self {
            Self::Clear(password) => format!(">{}", password.expose()),
            Self::Hash(hash) => format!("#{hash}"),
        }
    }
}

impl UserRules {
    pub fn of(text: &str) -> Self {
        Self(text.split_whitespace().map(str::to_owned).collect())
    }

    /// Whether the last of these words in the rules is the first of them.
    fn ends_with(&self, words: &[&str]) -> bool {
        let last = self.0.iter().rev().find_map(|rule| words.iter().position(|word| word.eq_ignore_ascii_case(rule)));
        last == Some(0)
    }

    pub fn is_on(&self) -> bool {
        self.ends_with(&["on", "off", "reset"])
    }

    /// Anybody can log in as this user.
    pub fn is_open(&self) -> bool {
        self.is_on() && self.ends_with(&["nopass", "resetpass", "reset"]) && self.passwords().is_empty()
    }

    /// Those that it has in the end, the newest last.
    pub fn passwords(&self) -> Vec<Password> {
        let mut passwords = Vec::<Password>::new();
        for rule in &self.0 {
            let password = match rule.split_at_checked(1) {
                Some((">" | "<", clear)) => Password::Clear(Secret(clear.to_owned())),
                Some(("#" | "!", hash)) => Password::Hash(hash.to_owned()),
                _ if ["nopass", "resetpass", "reset"].contains(&rule.to_lowercase().as_str()) => {
                    passwords.clear();
                    continue;
                }
                _ => continue,
            };
            passwords.retain(|other| other.hash() != password.hash());
            passwords.extend(rule.starts_with(['>', '#']).then_some(password));
        }
        passwords
    }

    /// Those that are given in the clear, the newest first.
    pub fn clear_passwords(&self) -> Vec<Secret> {
        let clear = |password| if let Password::Clear(password) = password { Some(password) } else { None };
        self.passwords().into_iter().rev().filter_map(clear).collect()
    }

    pub fn accepts(&self, password: &Secret) -> bool {
        let hash = Password::Clear(password.clone()).hash();
        self.is_open() || (self.is_on() && self.passwords().iter().any(|own| own.hash() == hash))
    }

    /// Its rules but for those about passwords.
    pub fn rights(&self) -> Self {
        let is_about_passwords = |rule: &&String| {
            rule.starts_with(['>', '<', '#', '!']) || ["nopass", "resetpass"].contains(&rule.to_lowercase().as_str())
        };
        Self(self.0.iter().filter(|rule| !is_about_passwords(rule)).cloned().collect())
    }

    /// Its rights, for people. A word that is no rule may be a piece of a password, and is left out.
    pub fn shown(&self) -> String {
        let words =
            "on off reset allkeys resetkeys allchannels resetchannels allcommands nocommands clearselectors alldbs";
        let is_rule = |rule: &str| {
            rule.starts_with(['+', '-', '~', '%', '&', '('])
                || words.split(' ').any(|word| word.eq_ignore_ascii_case(rule))
        };
        self.rights().0.iter().map(|rule| if is_rule(rule) { rule.as_str() } else { "…" }).collect::<Vec<_>>().join(" ")
    }

    /// The same rights, with just these passwords.
    pub fn with_passwords(&self, passwords: &[Password]) -> Self {
        Self(self.rights().0.into_iter().chain(passwords.iter().map(Password::rule)).collect())
    }
}

//! Edits of the users in a job's secret. Each can be made again with no further effect.

use anyhow::{Context, Result, bail, ensure};

use crate::credentials::Secret;
use crate::credentials::users::{DEFAULT_USER, Password, UserRules, UsersFile};
use crate::nomad::Items;

const SHIPPED: &str = include_str!("../../nomad/users.conf");
const USERS_ITEM: &str = "redis_conf";
const PASSWORD_ITEM: &str = "redis_password";
/// As the job names it to the agents.
pub const CONFIG_USER: &str = "attache-config";
/// Only attache logs in as these, so it can end their rotation by itself.
const OWN_USERS: [&str; 4] = ["attache", CONFIG_USER, "replication", "backup"];

pub fn random() -> Result<Secret> {
    Secret::random().context("the system gives no random numbers")
}

/// The shipped users, each with a new password. The agent keeps one that it has.
pub fn shipped(agent: Option<&str>) -> Result<String> {
    let lines = SHIPPED.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut users: String = lines.flat_map(|line| [line, "\n"]).collect();
    for user in ["APP", "ADMIN", "CONFIG", "REPLICATION", "BACKUP", "AGENT"] {
        let password = agent.filter(|_| user == "AGENT").map_or_else(random, |own| Ok(Secret::new(own)))?;
        let password = password.expose();
        let is_one_word = !password.is_empty() && !password.contains(|c: char| c.is_whitespace() || "\"'".contains(c));
        ensure!(
            is_one_word,
            "redis_password must be one word without quotes, or else come with a redis_conf of your own"
        );
        users = users.replace(&format!("{user}_PASSWORD"), password);
    }
    Ok(users)
}

pub fn file_in(items: &Items) -> Result<UsersFile> {
    let text = items.get(USERS_ITEM).with_context(|| format!("there is no item {USERS_ITEM}"))?;
    UsersFile::parse(text).with_context(|| format!("its item {USERS_ITEM} must be corrected"))
}

pub(super) fn store(items: &mut Items, text: String) {
    // A line end more or less is no reason for a new revision.
    if items.get(USERS_ITEM).is_none_or(|old| !old.lines().eq(text.lines())) {
        items.set(USERS_ITEM, text);
    }
}

/// The newest password that a user's line gives in the clear.
pub fn password_of(file: &UsersFile, user: &str) -> Option<Secret> {
    file.rules(user)?.clear_passwords().into_iter().next()
}

/// The user as which the replicas log in, or will once the cluster is closed.
fn replication_user(file: &UsersFile) -> Option<String> {
    Some(UsersFile::parse(&file.closed()).ok()?.replication?.acting_user().to_owned())
}

pub fn is_own(file: &UsersFile, user: &str) -> bool {
    OWN_USERS.contains(&user) || (user != DEFAULT_USER && replication_user(file).as_deref() == Some(user))
}

fn existing<'f>(file: &'f UsersFile, user: &str) -> Result<&'f UserRules> {
    let names = || file.users.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
    file.rules(user).with_context(|| format!("there is no user {user:.40?}; the users are: {}", names()))
}

/// A new user gets a password, and without `rights` those of the shipped user of its name, or else of `app`. One that
/// exists keeps its passwords.
pub fn add(items: &mut Items, user: &str, rights: Option<&UserRules>) -> Result<()> {
    let (file, shipped) = (file_in(items)?, UsersFile::parse(SHIPPED)?);
    let given = rights.map(|rights| UserRules([&["on".to_owned()], &rights.0[..]].concat()));
    let present = file.rules(user);
    let rights =
        given.as_ref().or(present).or(shipped.rules(user)).or(shipped.rules("app")).cloned().unwrap_or_default();
    let rules = match present.map(UserRules::passwords).filter(|passwords| !passwords.is_empty()) {
        Some(_) if given.is_none() => return Ok(()),
        Some(passwords) => rights.with_passwords(&passwords),
        None => rights.with_passwords(&[Password::Clear(random()?)]),
    };
    store(items, file.with_user(user, Some(&rules)));
    Ok(())
}

pub fn remove(items: &mut Items, user: &str) -> Result<()> {
    let file = file_in(items)?;
    if is_own(&file, user) {
        bail!("attache itself logs in as {user}. To change its password, run `attache users rotate {user}`");
    }
    existing(&file, user)?;
    store(items, file.with_user(user, None));
    Ok(())
}

/// The first part of a rotation: the user gets a second password, unless it has one.
pub fn add_password(items: &mut Items, user: &str) -> Result<()> {
    let file = file_in(items)?;
    let rules = existing(&file, user)?;
    let mut passwords = rules.passwords();
    ensure!(!passwords.is_empty(), "the user {user:.40?} has no password to replace");
    if !matches!(passwords[..], [_, .., Password::Clear(_)]) {
        passwords.push(Password::Clear(random()?));
        store(items, file.with_user(user, Some(&rules.with_passwords(&passwords))));
    }
    Ok(())
}

/// The second: the agents, the replicas or the backups, whichever have an older password of the user in `items`, get
/// the newest. `file` has the cluster's users.
pub fn use_newest(items: &mut Items, file: &UsersFile, user: &str) -> Result<()> {
    let (rules, Some(newest)) = (existing(file, user)?, password_of(file, user)) else { return Ok(()) };
    let is_older = |password: Secret| password != newest && rules.accepts(&password) && !rules.is_open();
    if items.get(PASSWORD_ITEM).map(Secret::new).is_some_and(is_older) {
        items.set(PASSWORD_ITEM, newest.expose().to_owned());
    }
    if items.has(USERS_ITEM) && replication_user(file).as_deref() == Some(user) {
        store(items, file.with_replication_password(&newest));
    }
    Ok(())
}

/// The last: only the newest password works.
pub fn drop_older(items: &mut Items, user: &str) -> Result<()> {
    let file = file_in(items)?;
    let rules = existing(&file, user)?;
    if let [_, .., newest] = &rules.passwords()[..] {
        store(items, file.with_user(user, Some(&rules.with_passwords(std::slice::from_ref(newest)))));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items() -> Items {
        let mut items = Items::default();
        items.set(USERS_ITEM, shipped(Some("first")).unwrap());
        items.set(PASSWORD_ITEM, "first\n".into());
        items
    }

    #[test]
    fn after_each_part_of_a_rotation_all_can_log_in_and_the_part_can_be_repeated() {
        for user in ["attache", "replication", CONFIG_USER, "app"] {
            let mut items = items();
            let old = password_of(&file_in(&items).unwrap(), user).unwrap();
            let switch = |items: &mut Items, user: &str| use_newest(items, &file_in(items)?, user);
            for part in [add_password, switch, drop_older] {
                part(&mut items, user).unwrap();
                let (once, file) = (items.clone(), file_in(&items).unwrap());
                assert!(file.rules("attache").unwrap().accepts(&Secret::new(items.get(PASSWORD_ITEM).unwrap())));
                assert!(file.rules("replication").unwrap().accepts(&file.replication.as_ref().unwrap().password));
                part(&mut items, user).unwrap();
                assert!(items == once, "{user}");
            }
            let rules = file_in(&items).unwrap().rules(user).unwrap().clone();
            assert!(rules.passwords().len() == 1 && !rules.accepts(&old), "{user}");
        }
    }

    #[test]
    fn a_user_that_exists_keeps_its_password_and_attaches_own_stay() {
        let mut items = items();
        add(&mut items, "shop", None).unwrap();
        let file = file_in(&items).unwrap();
        assert!(file.rules("shop").unwrap().rights() == file.rules("app").unwrap().rights());
        add(&mut items, "shop", Some(&UserRules::of("~a* +get"))).unwrap();
        let changed = file_in(&items).unwrap();
        assert_eq!(changed.rules("shop").unwrap().rights().0, ["on", "~a*", "+get"]);
        assert_eq!(password_of(&changed, "shop"), password_of(&file, "shop"));
        assert!(OWN_USERS.iter().all(|user| remove(&mut items, user).is_err()) && remove(&mut items, "shop").is_ok());
    }
}

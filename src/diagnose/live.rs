//! Names the nodes that are behind a change of settings, users or certificate, and the changes that were refused.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Condition, LiveChange, NodeId, Reason, Right, SettingRefusal, SettingsRollout, TrialStage};
use crate::plan::facts::Cluster;
use crate::plan::live::lag;
use crate::plan::safety::LiveTrouble;

/// What to do for an agent whose user may not change its node.
pub const GRANT_RIGHTS: &str = "Run `attache users add attache-config`, and restart the nodes once. The job's \
    redis_config must have no users and no include. Outside the shipped job, name such a user by --redis-config-user";
const UPGRADE: &str = "Finish the upgrade of attache";

pub fn condition(cluster: &Cluster, trouble: &LiveTrouble) -> Condition {
    const MEND: &str = "The last good settings stay in force. Correct the key, or use `attache config set` or `unset`";
    let (key, names) = (&cluster.snapshot.settings.key, |nodes: &[NodeId]| cluster.names(nodes.iter().copied()));
    match trouble {
        LiveTrouble::SettingsInvalid(error) => Reason::SettingsInvalid.blocks(format!("{key}: {error}"), MEND),
        LiveTrouble::ChangeRefused { node, why } => {
            Reason::SettingsInvalid.blocks(format!("{key} was taken back, because Redis at {node} {why}"), MEND)
        }
        LiveTrouble::SettingRefused { node, why } => Reason::NodeBehind.blocks(
            format!("{} lacks the present settings, because it {why}", cluster.name(*node)),
            match why {
                SettingRefusal::Denied => GRANT_RIGHTS,
                _ => "Give it a value that it takes with `attache config set`, or use `unset`. A new node joins only then",
            },
        ),
        LiveTrouble::SettingsAwaited(nodes) => Reason::NodeBehind.blocks(
            format!("these nodes do not have the present settings yet: {}", names(nodes)),
            "This passes in a moment. If it lasts, read their agents' logs",
        ),
        LiveTrouble::PasswordRefused(nodes) => Reason::RedisAuth.blocks(
            format!("the password that their agents now have is refused by {}", names(nodes)),
            "The agents go on with the one before, until they restart. Put that back in redis_password, or give the new \
             one to the agent's user in redis_conf. `attache users rotate attache` changes both",
        ),
    }
}

pub fn warnings(cluster: &Cluster, rollout: &SettingsRollout) -> Vec<Condition> {
    let mut found = BTreeMap::<(Reason, String, &str), Vec<NodeId>>::new();
    let mut note = |reason, what: String, remedy, node| found.entry((reason, what, remedy)).or_default().push(node);
    for (one, change) in lag::behind(cluster, rollout) {
        let users_refusal = one.state.and_then(|state| state.users.as_ref()?.refusal.as_ref());
        let certificate = one.state.and_then(|state| state.certificate.as_ref()?.problem.as_ref());
        let is_denied = |right| one.state.is_some_and(|state| state.lacks(right));
        let (reason, what, remedy) = match (change, users_refusal, certificate) {
            (LiveChange::Settings, ..) if one.state.is_none() => {
                (Reason::NodeBehind, "agents of the release before keep no settings".to_owned(), UPGRADE)
            }
            (LiveChange::Users, Some(refusal), _) => (
                Reason::UsersInvalid,
                format!("the users are left as they were, because {}", refusal.why),
                "Correct the item redis_conf of the secret now: a node that restarts reads it as it is",
            ),
            (LiveChange::Users, ..) => (
                Reason::NodeBehind,
                "the latest users are missing".to_owned(),
                match is_denied(Right::AclSetuser) {
                    true => GRANT_RIGHTS,
                    false => "This passes in seconds. If it lasts, check that their Nomad clients reach the secret",
                },
            ),
            (LiveChange::Certificate, _, Some(problem)) => (
                Reason::NodeBehind,
                format!("an earlier certificate is served, because {problem}"),
                match is_denied(Right::ConfigSet) {
                    true => GRANT_RIGHTS,
                    false => {
                        "Correct the files. A new authority goes into every CA file before any certificate of its own"
                    }
                },
            ),
            _ => continue,
        };
        note(reason, what, remedy, one.node.id);
    }
    let nodes = |((reason, what, remedy), nodes): ((Reason, String, &str), Vec<NodeId>)| {
        reason.warns(format!("{what}; this is so on {}", cluster.names(nodes)), remedy)
    };
    found.into_iter().map(nodes).chain(of_the_document(cluster, rollout)).collect()
}

fn of_the_document(cluster: &Cluster, rollout: &SettingsRollout) -> Option<Condition> {
    let document = &cluster.snapshot.settings;
    if let Some(TrialStage::Refused { node, why: why @ SettingRefusal::Denied }) =
        rollout.trial.as_ref().map(|trial| &trial.stage)
    {
        let remedy = format!("{GRANT_RIGHTS}. Then write the key again");
        return Some(
            Reason::SettingsInvalid.warns(format!("{} is not followed: Redis at {node} {why}", document.key), remedy),
        );
    }
    let is_in_use = rollout.in_force.as_ref().is_some_and(|revision| !revision.settings.is_empty());
    (document.settings.is_none() && is_in_use).then(|| {
        Reason::SettingsInvalid.warns(
            format!("{} does not exist any more, and its last settings stay in force", document.key),
            "`attache config show` lists them, and `set` or `unset` writes the key again. To be rid of all, write {} to it",
        )
    })
}

/// The rights for live changes that some agent lacks. One that has had no reason to try them has only its usual user.
pub fn missing_rights(cluster: &Cluster) -> BTreeSet<Right> {
    let lacked = |one: lag::Reporter| match one.state.and_then(|state| state.denied.clone()) {
        Some(denied) => denied,
        None => one.node.setup.denied.contains(&Right::ConfigGet).then_some(Right::ConfigSet).into_iter().collect(),
    };
    lag::reporters(cluster).into_iter().flat_map(lacked).collect()
}

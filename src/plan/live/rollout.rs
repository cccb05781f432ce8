//! Has a change of the settings tried on one node, and then on all. It is in force once all have it, and is taken back
//! everywhere if one refuses.

use std::collections::{BTreeMap, BTreeSet};

use super::lag::{self, Reporter};
use crate::model::{
    HoldsFor, Originals, ProcessId, RedisSettings, Revision, SettingRefusal, SettingsRollout, Trial, TrialStage,
};
use crate::plan::facts::Cluster;
use crate::plan::proposal::{Proposal, RecordChange};
use crate::plan::safety::{LiveTrouble, Trouble, Waiting};

pub fn propose(cluster: &Cluster) -> Vec<Proposal> {
    let (reporters, unused) = (lag::reporters(cluster), SettingsRollout::default());
    let before = cluster.record.map_or(&unused, |record| &record.settings);
    let next = SettingsRollout { originals: originals(cluster, before), ..advance(cluster, &reporters, before) };
    let troubles = troubles(cluster, &reporters, &next);
    let waits = troubles.into_iter().map(|trouble| Proposal::wait(Waiting::Trouble(Trouble::Live(trouble))));
    // An agent takes the earlier logins of agents and replicas away only when every node has the new ones.
    let revisions: BTreeSet<_> = reporters.iter().map(Reporter::users_revision).collect();
    let users = revisions.first().copied().flatten().filter(|_| revisions.len() == 1);
    let changes = users.map(RecordChange::UsersEverywhere).into_iter().chain([RecordChange::Settings(next.into())]);
    changes.map(Proposal::record).chain(waits).collect()
}

fn advance(cluster: &Cluster, reporters: &[Reporter], before: &SettingsRollout) -> SettingsRollout {
    let (document, in_force) = (&cluster.snapshot.settings, before.in_force.clone());
    let rollout = |in_force, trial| SettingsRollout { in_force, trial, originals: Vec::new() };
    // A document that is missing or invalid leaves the last good one in force.
    let wanted = document.settings.as_ref().and_then(|read| read.as_ref().ok());
    let Some(wanted) = wanted.filter(|wanted| in_force.as_ref().is_none_or(|known| known.settings != **wanted)) else {
        return rollout(in_force.or_else(|| before.trial.as_ref().map(|_| Revision::default())), None);
    };
    let revision = Revision { number: document.index, settings: wanted.clone() };
    let stage = before.trial.as_ref().filter(|trial| trial.revision == revision).map(|trial| &trial.stage);
    let reporters: Vec<_> = reporters.iter().filter(|one| one.state.is_some()).collect();
    let tried = reporters.iter().filter_map(|one| {
        let state = one.state.filter(|state| state.has_tried(revision.number, &ProcessId::of(one.node)))?;
        Some((one.member, &state.settings))
    });
    let tried: Vec<_> = tried.collect();
    let refusal = tried.iter().find_map(|(member, state)| {
        Some(TrialStage::Refused { node: member.address.clone(), why: state.refusal.clone()? })
    });
    let stage = match (stage, refusal, tried.first()) {
        (Some(refused @ TrialStage::Refused { .. }), ..) => refused.clone(),
        (Some(_), Some(refused), _) => refused,
        (Some(_), _, Some((member, _))) if tried.len() == reporters.len() => {
            let is_new = |name: &&String| in_force.as_ref().is_none_or(|known| !known.settings.0.contains_key(*name));
            let is_unknown = |name: &&String| tried.iter().all(|(_, state)| state.unknown.contains(*name));
            let Some(name) = wanted.0.keys().filter(is_new).find(is_unknown).cloned() else {
                return rollout(Some(revision), None);
            };
            TrialStage::Refused { node: member.address.clone(), why: SettingRefusal::Unknown { name } }
        }
        (Some(TrialStage::All), ..) | (Some(_), _, Some(_)) => TrialStage::All,
        (Some(TrialStage::First(Some(agent))), ..) if reporters.iter().any(|one| one.member.agent == *agent) => {
            TrialStage::First(Some(agent.clone()))
        }
        // A replica serves nobody. Of those, the newest server knows the most settings.
        _ => {
            let first = reporters.iter().max_by_key(|one| (!one.node.is_primary(), one.node.version));
            TrialStage::First(first.map(|one| one.member.agent.clone()))
        }
    };
    // The nodes that took it must have something to go back to.
    let none = matches!(stage, TrialStage::Refused { .. }).then(Revision::default);
    rollout(in_force.or(none), Some(Trial { revision, stage }))
}

/// What the agents report, and what they have reported of servers that still run.
fn originals(cluster: &Cluster, before: &SettingsRollout) -> Vec<Originals> {
    let recorded = cluster.missing.keys().filter_map(|id| cluster.recorded(*id)?.process.clone());
    let running = cluster.snapshot.nodes.values().map(ProcessId::of).chain(recorded);
    let mut known: BTreeMap<_, _> =
        running.filter_map(|process| Some((process.clone(), before.originals_of(&process)?))).collect();
    for state in cluster.snapshot.members.iter().filter_map(|member| member.live.as_ref()) {
        // An agent that has read no revision has not taken over its predecessor's values either.
        if let HoldsFor::Process(process) = &state.holds_for
            && (state.settings.revision > 0 || !state.settings.originals.is_empty())
        {
            known.insert(process.clone(), &state.settings.originals);
        }
    }
    let mut groups = BTreeMap::<&RedisSettings, BTreeSet<_>>::new();
    for (process, values) in known.into_iter().filter(|(_, values)| !values.is_empty()) {
        groups.entry(values).or_default().insert(process);
    }
    groups.into_iter().map(|(values, processes)| Originals { processes, values: values.clone() }).collect()
}

fn troubles(cluster: &Cluster, reporters: &[Reporter], rollout: &SettingsRollout) -> Vec<LiveTrouble> {
    let mut troubles = Vec::new();
    if let Some(Err(error)) = &cluster.snapshot.settings.settings {
        troubles.push(LiveTrouble::SettingsInvalid(error.clone()));
    }
    let mut awaited = Vec::new();
    for one in reporters.iter().filter(|one| !rollout.is_unused() && !one.has_settings(rollout)) {
        match one.state.map(|state| &state.settings.refusal) {
            Some(Some(why)) if rollout.trial.is_none() => {
                troubles.push(LiveTrouble::SettingRefused { node: one.node.id, why: why.clone() });
            }
            Some(_) => awaited.push(one.node.id),
            None => {}
        }
    }
    match rollout.trial.as_ref().map(|trial| &trial.stage) {
        // Under a policy of the release before, the cluster runs on without them.
        Some(TrialStage::Refused { why: SettingRefusal::Denied, .. }) | None => {}
        Some(TrialStage::Refused { node, why }) => {
            troubles.push(LiveTrouble::ChangeRefused { node: node.clone(), why: why.clone() });
        }
        Some(TrialStage::First(_)) if awaited.is_empty() => awaited.extend(reporters.iter().map(|one| one.node.id)),
        Some(_) => {}
    }
    troubles.extend((!awaited.is_empty()).then_some(LiveTrouble::SettingsAwaited(awaited)));
    let refused = reporters.iter().filter(|one| one.state.is_some_and(|state| state.is_password_refused));
    let refused: Vec<_> = refused.map(|one| one.node.id).collect();
    troubles.extend((!refused.is_empty()).then_some(LiveTrouble::PasswordRefused(refused)));
    troubles
}

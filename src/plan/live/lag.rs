//! Which nodes are behind a change of the settings, the users or the certificate.

use crate::model::{LiveChange, LiveState, Member, Node, NodeId, ProcessId, SettingsRollout};
use crate::plan::facts::Cluster;

/// An agent whose node answers and is ours, or free to join. One of the release before reports nothing.
#[derive(Clone, Copy)]
pub struct Reporter<'a> {
    pub member: &'a Member,
    pub node: &'a Node,
    pub state: Option<&'a LiveState>,
}

impl Reporter<'_> {
    pub fn has_settings(&self, rollout: &SettingsRollout) -> bool {
        match self.state {
            Some(state) => state.is_current(&self.member.agent, &ProcessId::of(self.node), rollout),
            None => rollout.in_force.as_ref().is_none_or(|revision| revision.settings.is_empty()),
        }
    }

    pub fn users_revision(&self) -> Option<u64> {
        self.state?.users.as_ref()?.revision
    }
}

pub fn reporter<'a>(cluster: &Cluster<'a>, node: NodeId) -> Option<Reporter<'a>> {
    let member = cluster.member(node).filter(|member| !member.leaving && member.problem.is_none())?;
    let node = cluster.nodes.get(&node).or(cluster.newcomers.get(&node))?;
    Some(Reporter { member, node, state: member.live.as_deref() })
}

pub fn reporters<'a>(cluster: &Cluster<'a>) -> Vec<Reporter<'a>> {
    cluster.nodes.keys().chain(cluster.newcomers.keys()).filter_map(|id| reporter(cluster, *id)).collect()
}

/// Each node that is behind, with what it lacks.
pub fn behind<'a>(cluster: &Cluster<'a>, rollout: &SettingsRollout) -> Vec<(Reporter<'a>, LiveChange)> {
    let reporters = reporters(cluster);
    let latest_users = reporters.iter().filter_map(Reporter::users_revision).max();
    let lacks = |reporter: &Reporter, change| match (change, reporter.state) {
        (LiveChange::Settings, _) => !rollout.is_unused() && !reporter.has_settings(rollout),
        (LiveChange::Users, Some(LiveState { users: Some(users), .. })) => {
            users.refusal.is_some() || users.revision < latest_users
        }
        (LiveChange::Certificate, Some(LiveState { certificate: Some(served), .. })) => served.problem.is_some(),
        _ => false,
    };
    let pairs = reporters.into_iter().flat_map(|reporter| LiveChange::ALL.map(|change| (reporter, change)));
    pairs.filter(|(reporter, change)| lacks(reporter, *change)).collect()
}

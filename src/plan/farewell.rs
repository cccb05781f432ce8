//! Whom a stopping agent waits for, and for how long.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{AgentId, Member, NodeId, Record, View};

/// Time for the leader to hear that a node is leaving, for a promotion already under way to show, and for clients to
/// be redirected.
pub const LINGER: Duration = Duration::from_millis(600);
/// The lock may be held by a leader that is dead, so a leaving agent waits no longer than this for it.
const LEADERS_TURN: Duration = Duration::from_secs(3);
/// An agent whose session Consul has lost notices that within the session's TTL.
const RETURN: Duration = Duration::from_secs(10);

/// Whether any other node is staying.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Company {
    /// Consul does not answer.
    Unknown,
    Staying,
    /// Consul may have lost the other agents' sessions, or the record that names this node.
    Unsure,
    /// It has been unsure for as long as it can wait.
    Overdue,
    Nobody,
}

/// What an agent has seen since it was told to stop.
pub struct Farewell {
    agent: AgentId,
    /// After this, there is only time to exit.
    last_moment: Duration,
    /// They drop out of the roster when they exit, though their nodes may run a little longer.
    leavers: BTreeMap<NodeId, Member>,
    unsure_since: Option<Duration>,
}

impl Farewell {
    pub fn new(agent: AgentId, stop_timeout: Duration) -> Self {
        Self { agent, last_moment: stop_timeout.saturating_sub(LINGER), leavers: BTreeMap::new(), unsure_since: None }
    }

    /// How long the handover is left to the leader. Of a short timeout the agent keeps time for one try of its own, or
    /// half if no leader is in sight.
    pub fn leaders_turn(&self, is_led: bool) -> Duration {
        let half = self.last_moment / 2;
        let kept = if is_led { LINGER.min(half) } else { half };
        LEADERS_TURN.min(self.last_moment - kept)
    }

    /// Takes in the roster, if Consul gives it, `waited` after the signal. `view` is that of this agent's node, `me`.
    pub fn company(
        &mut self,
        roster: Option<&[Member]>,
        record: Option<&Record>,
        (me, view): (NodeId, &View),
        waited: Duration,
    ) -> Company {
        for (node, member) in roster.into_iter().flatten().filter_map(|member| Some((member.node?, member))) {
            match member.leaving {
                true => self.leavers.insert(node, member.clone()),
                false => self.leavers.remove(&node),
            };
        }
        let company = roster.map_or(Company::Unknown, |roster| self.judge(roster, record, me, view));
        self.unsure_since = (company == Company::Unsure).then(|| self.unsure_since.unwrap_or(waited));
        match self.unsure_since {
            Some(since) if waited >= self.last_moment.min(since + RETURN) => Company::Overdue,
            _ => company,
        }
    }

    /// The roster, and those who have left it since the signal. No role may go to their nodes.
    pub fn with_leavers(&self, roster: &[Member]) -> Vec<Member> {
        let has_left = |leaver: &&Member| roster.iter().all(|member| member.address != leaver.address);
        roster.iter().chain(self.leavers.values().filter(has_left)).cloned().collect()
    }

    fn judge(&self, roster: &[Member], record: Option<&Record>, me: NodeId, view: &View) -> Company {
        let recorded = |id| record.and_then(|record| record.nodes.get(id));
        let peers = || view.peers.iter().filter(|(id, peer)| **id != me && peer.connected);
        if record.is_some() && recorded(&me).is_none() {
            // A stranger has no claim on this cluster's nodes. One that knows them, or has a replica, may be newer than
            // a restored record.
            let has_heir = peers().any(|(id, peer)| peer.follows == Some(me) && !self.leavers.contains_key(id));
            let is_acquainted = peers().any(|(id, _)| recorded(id).is_some());
            return if has_heir || is_acquainted { Company::Unsure } else { Company::Nobody };
        }
        let is_run_by_others = |id| recorded(id).is_none_or(|recorded| recorded.host.is_none());
        if roster.iter().any(|member| !member.leaving && member.agent != self.agent)
            || peers().any(|(id, peer)| peer.follows == Some(me) && is_run_by_others(id))
        {
            Company::Staying
        } else if peers().any(|(id, _)| !self.leavers.contains_key(id)) {
            Company::Unsure
        } else {
            Company::Nobody
        }
    }
}

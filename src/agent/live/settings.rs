//! Gives the node the settings of the record, puts back those that were changed by hand, and gives those that were
//! taken out their values from redis.conf again.

use std::collections::{BTreeMap, BTreeSet};

use super::admin::Admin;
use crate::model::{
    AgentId, ProcessId, RedisSettings, Revision, Right, SettingRefusal, SettingsRollout, SettingsState, Tunable,
    memory_in_bytes,
};
use crate::redis::{Connection, Error};

#[derive(Default)]
pub struct LiveSettings {
    in_force: Revision,
    trial: Option<Revision>,
    process: Option<ProcessId>,
    /// Each setting as it was sent, and as the server then gave it back: `1gb` comes back in bytes.
    taken: BTreeMap<String, (String, String)>,
    pub state: SettingsState,
}

/// How far a node may be over a `maxmemory` that it is given.
#[derive(Clone, Copy, PartialEq)]
enum Slack {
    None,
    /// A cache that was filled under the limit in force is a little over it when it has restarted.
    AfterRestart,
}

impl LiveSettings {
    /// Takes in what the record asks of this agent, and tells whether that is new.
    pub fn follow(&mut self, rollout: &SettingsRollout, agent: &AgentId) -> bool {
        let before = self.due().number;
        // Whoever may write in Consul can write the record too.
        let checked = |revision: &Revision| Revision { number: revision.number, settings: revision.settings.allowed() };
        self.in_force = rollout.in_force.as_ref().map_or_else(|| self.in_force.clone(), checked);
        self.trial = rollout.trial_for(agent).map(checked);
        self.due().number != before
    }

    fn due(&self) -> &Revision {
        self.trial.as_ref().unwrap_or(&self.in_force)
    }

    /// The node has no settings of ours, and is to have none.
    pub fn is_idle(&self, rollout: &SettingsRollout) -> bool {
        self.due().settings.is_empty() && self.state.originals.is_empty() && rollout.originals.is_empty()
    }

    pub fn rest(&mut self) {
        self.state = SettingsState { revision: self.due().number, ..SettingsState::default() };
    }

    /// Returns what it has put back, in words.
    pub async fn keep(&mut self, admin: &Admin, rollout: &SettingsRollout) -> Result<Vec<String>, Error> {
        if self.process.as_ref() != Some(&admin.process) {
            (self.process, self.taken, self.state) = (Some(admin.process.clone()), BTreeMap::new(), Default::default());
        }
        // What an earlier agent found on this server counts for more than what this one finds.
        if self.state.revision == 0 && self.state.originals.is_empty() {
            self.state.originals = rollout.originals_of(&admin.process).cloned().unwrap_or_default();
        }
        let (due, in_force, mut put_back) = (self.due().clone(), self.in_force.settings.clone(), Vec::new());
        let earlier_refusal = self.state.refusal.clone().filter(|_| self.state.revision == due.number);
        let (node, slack) =
            (&admin.connection, if self.state.revision == 0 { Slack::AfterRestart } else { Slack::None });
        let refusal = match self.trial {
            _ if !admin.may(Right::ConfigSet) => (!due.settings.is_empty()).then_some(SettingRefusal::Denied),
            None => self.apply(node, &in_force, slack, &mut put_back).await?,
            Some(_) => {
                let refusal = match earlier_refusal {
                    None => self.apply(node, &due.settings, Slack::None, &mut put_back).await?,
                    refusal => refusal,
                };
                if refusal.is_some() {
                    self.apply(node, &in_force, slack, &mut put_back).await?;
                }
                refusal
            }
        };
        // The memory in use changes all the time, and the report must not.
        let is_same =
            |pair| matches!(pair, (&Some(SettingRefusal::Memory { .. }), &Some(SettingRefusal::Memory { .. })));
        if self.state.revision != due.number || !is_same((&self.state.refusal, &refusal)) {
            (self.state.revision, self.state.refusal) = (due.number, refusal);
        }
        Ok(put_back)
    }

    /// Gives the first refusal. The settings go in the order of their names, so a node that has just started gets its
    /// `maxmemory` before a policy that evicts.
    async fn apply(
        &mut self,
        node: &Connection,
        wanted: &RedisSettings,
        slack: Slack,
        put_back: &mut Vec<String>,
    ) -> Result<Option<SettingRefusal>, Error> {
        let dropped = self.state.originals.0.keys().filter(|name| !wanted.0.contains_key(*name));
        let names: Vec<_> = dropped.chain(wanted.0.keys()).cloned().collect();
        let tunables: Vec<_> = names.iter().filter_map(|name| Tunable::named(name).ok()).collect();
        let present = node.config_get(&tunables.iter().flat_map(|one| one.names()).collect::<Vec<_>>()).await?;
        let (mut unknown, mut refusal) = (wanted.0.keys().cloned().collect::<BTreeSet<_>>(), None);
        for tunable in tunables {
            let (name, value) = (tunable.name, wanted.0.get(tunable.name));
            let Some((known_as, now)) = tunable.names().find_map(|name| present.get_key_value(name)) else { continue };
            unknown.remove(name);
            let taken = self.taken.get(name).filter(|(sent, _)| Some(sent) == value);
            if taken.is_some_and(|(_, read_back)| read_back == now) {
                continue;
            }
            let was_changed_by_hand = taken.is_some();
            let original = self.state.originals.0.entry(name.to_owned()).or_insert_with(|| now.clone());
            let sent = value.map_or_else(|| original.clone(), |value| tunable.over(original, value));
            match (set(node, known_as, now, &sent, slack).await?, value) {
                (Err(why), _) => refusal = refusal.or(Some(why)),
                (Ok(read_back), Some(value)) => {
                    put_back
                        .extend(was_changed_by_hand.then(|| format!("put {name} back from {now:.60?} to {value:?}")));
                    self.taken.insert(name.to_owned(), (value.clone(), read_back));
                }
                (Ok(_), None) => {
                    self.taken.remove(name);
                    self.state.originals.0.remove(name);
                }
            }
        }
        self.state.unknown = unknown;
        Ok(refusal)
    }
}

/// Gives the value that the server then has.
async fn set(
    node: &Connection,
    name: &str,
    now: &str,
    value: &str,
    slack: Slack,
) -> Result<Result<String, SettingRefusal>, Error> {
    let refusal = |reply| Ok(Err(SettingRefusal::Value { name: name.to_owned(), reply }));
    if name == "maxmemory" {
        let Some(limit) = memory_in_bytes(value) else { return refusal("it is no size".to_owned()) };
        if limit > 0 && memory_in_bytes(now).is_none_or(|present| present == 0 || limit < present) {
            let used = node.memory_used().await?;
            if used > limit + if slack == Slack::AfterRestart { limit / 10 } else { 0 } {
                return Ok(Err(SettingRefusal::Memory { used, limit }));
            }
        }
    }
    if let Err(reply) = node.config_set(name, value).await? {
        return refusal(reply);
    }
    Ok(Ok(node.config_get(&[name]).await?.remove(name).unwrap_or_default()))
}

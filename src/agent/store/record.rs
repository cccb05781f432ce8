//! The record and the request: what the leader reads into a snapshot and writes of a plan, and the little that other
//! agents write.

use std::time::Duration;

use crate::agent::state::{Agent, ConsulTask};
use crate::clock;
use crate::consul::{Contents, Error, Key, Session};
use crate::model::{
    Answer, Backups, Pause, Plan, Purpose, Record, RedisSettings, Request, SettingsDocument, Snapshot, StoredRecord,
    Timestamp,
};

const REQUEST_LIFETIME: Duration = Duration::from_secs(600);

/// One leader's dealings with the record and the request.
pub struct RecordStore<'a> {
    agent: &'a Agent,
    session: &'a Session,
    /// What was last written and its index. The watch on the keys shows that a moment later.
    record: Option<(u64, Record)>,
}

impl<'a> RecordStore<'a> {
    pub fn new(agent: &'a Agent, session: &'a Session) -> Self {
        Self { agent, session, record: None }
    }

    fn own_record(&self, contents: &Contents) -> Option<&(u64, Record)> {
        self.record.as_ref().filter(|(index, _)| *index > contents.index)
    }

    /// A snapshot with what Consul says, and no nodes yet.
    pub fn snapshot(&self, contents: &Contents) -> Snapshot {
        let agent = self.agent;
        let record = match (self.own_record(contents), &contents.record.value) {
            (Some((_, record)), _) => StoredRecord::Present(record.clone()),
            (None, Ok(stored)) => {
                let mut state = agent.record.borrow().clone();
                state.read(stored.as_ref().map(|record| (contents.record.index, record)));
                state.stored()
            }
            (None, Err(_)) => StoredRecord::Unreadable,
        };
        let mut spec = agent.spec.borrow().clone();
        for doubt in
            contents.members.iter().map(|member| member.doubt).chain(record.get().map(|record| record.doubt)).flatten()
        {
            spec.share(&agent.config.store.path(Key::Scaling), doubt);
        }
        spec.problem = agent.troubles.borrow().get(&ConsulTask::Spec).cloned().or(spec.problem);
        // A pause that cannot be read is still somebody's wish that nothing should change.
        let pause = contents
            .paused
            .value
            .clone()
            .unwrap_or_else(|error| Some(Pause { reason: error.to_string(), since: Timestamp(0) }));
        Snapshot {
            problems: contents.unreadable().map(|error| error.condition()).collect(),
            members: contents.members.clone(),
            settings: SettingsDocument {
                key: agent.config.store.path(Key::Settings),
                index: contents.settings.as_ref().map_or(0, |entry| entry.modify_index),
                settings: contents.settings.as_ref().map(|entry| RedisSettings::parse(&entry.value)),
            },
            request: contents.request.get().filter(|request| !has_lapsed(request)).cloned(),
            backups: Backups {
                last: contents.last_backup.get().map(|last| (last.clone(), clock::now().since(last.taken_at))),
                hold: contents.hold.get().cloned(),
                restore: contents.restore.get().cloned(),
            },
            grace: agent.config.grace,
            spec,
            record,
            pause,
            ..Snapshot::default()
        }
    }

    /// Stores the plan's record and answer. Gives `false` for a lost check-and-set, or a withdrawn request.
    pub async fn store(&mut self, contents: &Contents, plan: &Plan) -> Result<bool, Error> {
        let store = &self.agent.config.store;
        // A leader that was held up can still have news of a request that the operator has withdrawn since.
        if plan.steps.iter().any(|planned| planned.purpose == Purpose::Request) {
            let now = store.read::<Request>(Key::Request, 0).await?;
            if now.index != contents.request.index {
                return Ok(false);
            }
        }
        if let Some(record) = &plan.record {
            let index = self.own_record(contents).map_or(contents.record.index, |(index, _)| *index);
            self.record = None;
            let written = store.write_as_leader(self.session, Key::Record, record, index).await?;
            let Some(index) = written else { return Ok(false) };
            self.record = Some((index, record.clone()));
        }
        let lapsed = contents.request.get().filter(|request| has_lapsed(request));
        let refusal = || lapsed.map(|_| Answer::Refused("by the leader's clock it is over ten minutes old".into()));
        if let Some((answer, request)) = plan.answer.clone().or_else(refusal).zip(contents.request.get()) {
            let answered = Request { answer: Some(answer), ..request.clone() };
            store.write_as_leader(self.session, Key::Request, &answered, contents.request.index).await?;
        }
        Ok(true)
    }
}

/// Writes the newest record back whenever Consul has an older one. The leader may have started since the restore, and
/// know no better.
pub async fn undo_restores(agent: &Agent) {
    let mut changes = agent.record.subscribe();
    loop {
        let state = changes.borrow_and_update().clone();
        if let Some((record, index)) = state.rewound() {
            match agent.config.store.write(Key::Record, record, index).await {
                Ok(true) => {
                    tracing::info!("Consul had an older record, as after a restore; the newer one is written back")
                }
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!("Consul has an older record, and the newer one cannot be written: {error}")
                }
            }
        }
        let _ = changes.changed().await;
    }
}

/// Has the record say that this agent's node was told to stop, if no leader has seen to it. The roster is about to
/// forget that.
pub async fn note_leaving(agent: &Agent) -> Option<()> {
    let (store, node) = (&agent.config.store, agent.local.borrow().last.as_ref()?.nodes.id);
    loop {
        let stored = store.read::<Record>(Key::Record, 0).await.ok()?;
        let mut record = stored.get()?.clone();
        let entry = record
            .nodes
            .get_mut(&node)
            .filter(|entry| !entry.leaving && entry.address.as_ref() == Some(agent.config.address()))?;
        (entry.leaving, record.generation) = (true, record.generation.saturating_add(1));
        if store.write(Key::Record, &record, stored.index).await.ok()? {
            return Some(());
        }
    }
}

/// Its command may have been killed, or a restore of Consul may have brought it back. Nobody expects it any more.
fn has_lapsed(request: &Request) -> bool {
    request.answer.is_none() && clock::now().since(request.made_at) > REQUEST_LIFETIME
}

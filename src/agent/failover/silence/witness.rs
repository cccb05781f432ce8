//! Tells the replicas of a silent primary for how long this primary's agent has had no answer from its host.

use std::collections::BTreeMap;

use tokio::sync::watch::Receiver;
use tokio_util::task::AbortOnDropHandle;

use super::watch::Watch;
use crate::environment;
use crate::model::{Address, Silences, Testimony};
use crate::redis::{Caller, Connector};

/// Keeps one connection to each such replica, and closes it as soon as the host answers.
pub async fn run(watch: &Watch<'_>) {
    let (agent, mut silences, mut told) = (watch.agent, watch.silences.subscribe(), BTreeMap::new());
    while silences.changed().await.is_ok() {
        let (me, replicas) = watch.judge(|own, silences| (Some(own.me), own.to_tell(silences)));
        told.retain(|pair, _| replicas.contains(pair));
        for (by, (about, replica)) in me.into_iter().cycle().zip(replicas) {
            told.entry((about, replica.clone())).or_insert_with(|| {
                let connector = agent.connector.for_visit().with_timeout(watch.timeout.whole());
                let cluster = agent.config.store.cluster.clone();
                let name = move |silences: &Silences| {
                    let silent_for = silences.get(&about).copied().unwrap_or_default().at_least;
                    Caller::Witness(cluster.clone(), Testimony { by, about, silent_for })
                };
                AbortOnDropHandle::new(environment::spawn(tell(connector, replica, silences.clone(), name)))
            });
        }
    }
}

/// The testimony is the connection's name, which is given anew whenever the silences change.
async fn tell(connector: Connector, to: Address, mut silences: Receiver<Silences>, name: impl Fn(&Silences) -> Caller) {
    let mut connection = None;
    loop {
        if connection.is_none() {
            connection = connector.connect(&to).await.ok();
        }
        let name = name(&silences.borrow_and_update());
        if let Some(open) = &connection
            && open.go_by(&name).await.is_err()
        {
            connection = None;
        }
        if silences.changed().await.is_err() {
            return;
        }
    }
}

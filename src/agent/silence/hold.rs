//! Holds the writes of a primary that is cut off from most others, since its replica may be taking over.

use futures::future::join_all;
use tokio::time::sleep;
use tracing::info;

use super::watch::Watch;
use crate::agent::alone::Alone;
use crate::agent::state::update;
use crate::model::{NodeId, Reason, Snapshot};
use crate::observe::Observation;
use crate::plan::silence;
use crate::redis::Connection;

/// A hold is renewed with every tick, and lasts this many. It is never ended, since that would end any other too.
const HOLD_TICKS: u32 = 4;
/// A replica's agent may have checked its witnesses just before the cut ended, so one confirmation is too few.
const CONFIRMATIONS: usize = 2;

pub async fn run(watch: &Watch<'_>) {
    let agent = watch.agent;
    loop {
        watch.until(|own, silences| own.is_cut_off(silences).then_some(())).await;
        let condition = Reason::CutOff.blocks(
            format!(
                "the primary at {} lost touch with most primaries' hosts and may be replaced, so its writes are held",
                agent.config.address()
            ),
            "Mend its host's network. The hold ends once it is a replica, or most primaries and its replicas confirm \
             that it owns its slots. Taking host-timeout out of the spec ends it too",
        );
        update(&agent.holding, Some(condition));
        tokio::select! {
            () = renew(watch) => {}
            () = is_over(watch) => {}
        }
        update(&agent.holding, None);
        info!("the writes of {} are no longer held", agent.config.address());
    }
}

async fn renew(watch: &Watch<'_>) {
    let (agent, mut turn) = (watch.agent, None::<Connection>);
    // A failover's connection closes those of moves and backups, whose `CLIENT UNPAUSE` would end the hold.
    let connector = agent.connector.for_failover();
    loop {
        if turn.as_ref().is_none_or(Connection::is_closed) {
            turn = connector.connect(&agent.config.redis_address).await.ok();
        }
        if let Some(connection) = turn.clone().or_else(|| Some(watch.own()?.connection)) {
            // A node that does not answer takes no writes either.
            connection.hold_writes(watch.tick * HOLD_TICKS).await.ok();
        }
        sleep(watch.tick).await;
    }
}

async fn is_over(watch: &Watch<'_>) {
    let (mut alone, mut confirmations) = (Alone::new(watch.agent), 0);
    while confirmations < CONFIRMATIONS {
        sleep(watch.tick).await;
        let Some(own) = watch.own().filter(|_| !watch.judge(|own, silences| own.is_cut_off(silences))) else {
            confirmations = 0;
            continue;
        };
        let observation = alone.observe(Snapshot::default(), &own).await;
        let is_confirmed =
            silence::may_let_go(&observation.snapshot, own.nodes.id) && !is_contested(&observation, own.nodes.id).await;
        confirmations = if is_confirmed { confirmations + 1 } else { 0 };
    }
}

/// One of the primary's replicas is calling an election.
async fn is_contested(observation: &Observation, primary: NodeId) -> bool {
    let replicas = observation.snapshot.nodes.values().filter(|node| node.follows() == Some(primary));
    let lists = replicas.filter_map(|replica| observation.connections.get(&replica.id)).map(Connection::clients);
    join_all(lists.collect::<Vec<_>>()).await.into_iter().any(|list| list.is_ok_and(|clients| clients.has_failover()))
}

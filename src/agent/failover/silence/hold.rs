//! Holds the writes of a primary that is cut off from most others, since its replica may be taking over.

use std::time::Duration;

use futures::future::join_all;
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::watch::Watch;
use crate::agent::failover::local::LocalFailover;
use crate::agent::state::update;
use crate::model::{NodeId, Purpose, Reason, Snapshot};
use crate::observe::Observation;
use crate::plan::promotion::silence::{self, OwnView};
use crate::redis::{Connection, WriteHold};

/// A hold is renewed with every tick. It outlasts a stall of the agent or of Redis, and ends soon if the agent dies.
const HOLD: Duration = Duration::from_secs(3);

/// A failover's connection to the agent's own node. It keeps off moves and backups, whose `CLIENT UNPAUSE` would end the
/// hold; and it stays usable when the waiting clients have taken all others.
type HoldConnection = Sender<Option<Connection>>;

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
        let turn = HoldConnection::default();
        tokio::select! {
            () = renew(watch, &turn) => {}
            () = is_over(watch, &turn) => {}
        }
        // Without the turn a hold may be another's too, and is left to run out.
        if let Some(connection) = turn.send_replace(None) {
            WriteHold::on(&connection).release().await.ok();
        }
        update(&agent.holding, None);
        info!("the writes of {} are no longer held", agent.config.address());
    }
}

fn connection(watch: &Watch<'_>, turn: &HoldConnection) -> Option<Connection> {
    turn.borrow().clone().or_else(|| Some(watch.own()?.connection))
}

async fn renew(watch: &Watch<'_>, turn: &HoldConnection) {
    let connector = watch.agent.connector.for_failover();
    loop {
        if turn.borrow().as_ref().is_none_or(Connection::is_closed) {
            turn.send_replace(connector.connect(&watch.agent.config.redis_address).await.ok());
        }
        if let Some(connection) = connection(watch, turn) {
            // A node that does not answer takes no writes either.
            WriteHold::on(&connection).renew(HOLD).await.ok();
        }
        sleep(watch.tick).await;
    }
}

async fn is_over(watch: &Watch<'_>, turn: &HoldConnection) {
    let (mut failover, mut confirmed_at) = (LocalFailover::new(watch.agent, Purpose::SilentHost), None);
    loop {
        sleep(watch.tick).await;
        let began = Instant::now();
        match patience(watch, turn, &mut failover).await {
            Some(patience) if began - *confirmed_at.get_or_insert(began) >= patience => return,
            Some(_) => {}
            None => confirmed_at = None,
        }
    }
}

/// For how long things must stay as they are now before the hold may end.
async fn patience(watch: &Watch<'_>, turn: &HoldConnection, failover: &mut LocalFailover<'_>) -> Option<Duration> {
    let own = watch.own().filter(|_| !watch.judge(|own, silences| own.is_cut_off(silences)))?;
    let now = connection(watch, turn)?.nodes().await.ok()?;
    let observation = failover.observe(Snapshot::default(), &own).await;
    let patience = silence::may_let_go(&observation.snapshot, OwnView { me: now.id, view: &now.view })?;
    (!is_contested(&observation, now.id).await).then_some(patience)
}

/// One of the primary's replicas is calling an election.
async fn is_contested(observation: &Observation, primary: NodeId) -> bool {
    let replicas = observation.snapshot.nodes.values().filter(|node| node.follows() == Some(primary));
    let lists = replicas.filter_map(|replica| observation.connections.get(&replica.id)).map(Connection::clients);
    join_all(lists.collect::<Vec<_>>()).await.into_iter().any(|list| list.is_ok_and(|clients| clients.has_failover()))
}

//! Follows the primary of this agent's replica, and renews a replication link that stands still.
//!
//! TCP backs off during a cut, so afterwards the link can carry nothing for as long again, though it shows as up. If
//! the primary's host were lost in that time, the replica would lack writes, and could call no election.

use std::time::Duration;

use tokio::sync::watch::Sender;
use tokio::time::sleep;
use tracing::info;

use super::watch::Watch;
use crate::observe::{self, Reading};
use crate::redis::{Error, Replication, Vitals};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Longer than TCP takes to repeat one lost packet.
const STANDSTILL: Duration = Duration::from_millis(400);
/// Since the last byte. Redis counts whole seconds.
const SILENCE: Duration = Duration::from_secs(2);

/// Keeps the primary's last answer, without which a replica that is far behind would pass for in sync.
pub async fn follow_primary(watch: &Watch<'_>, last: &Sender<Option<Reading>>) {
    let connector = watch.agent.connector.for_visit();
    loop {
        let followed = watch.judge(|own, _| Some(own.watched().find(|(id, _)| own.primary() == Some(*id))?.1.clone()));
        let known = last.borrow().clone().filter(|last| Some(last.connection.address()) == followed.as_ref());
        let answer = match &followed {
            Some(address) => observe::read(&connector, address, known.clone(), true).await.ok(),
            None => None,
        };
        last.send_replace(answer.clone().or(known));
        if let Some((own, primary)) = watch.own().zip(answer) {
            // The monitor tells of a node that does not answer.
            renew_if_still(&own, &primary).await.ok();
        }
        watch.agent.timers.sleep(LOOK_EVERY).await;
    }
}

async fn renew_if_still(own: &Reading, primary: &Reading) -> Result<(), Error> {
    let goal = &primary.vitals.replication;
    if !lags(&own.vitals.replication, goal) {
        return Ok(());
    }
    let before = own.connection.vitals().await?.replication;
    if !lags(&before, goal) {
        return Ok(());
    }
    sleep(STANDSTILL).await;
    // The backlog has moved on meanwhile, and only a primary that answers now can take a new link.
    let goal = primary.connection.vitals().await?.replication;
    let Vitals { replication: now, signs, .. } = own.connection.vitals().await?;
    // The offset also stands still while a large command arrives, and under `CLIENT PAUSE`, where a new link needs a full sync.
    let is_still = now.offset == before.offset && now.data_age >= SILENCE && !signs.has_blocked_clients;
    if is_still && lags(&now, &goal) {
        info!("the replication link from {} stands still, so the node connects anew", primary.connection.address());
        own.connection.close_link_to_primary().await?;
    }
    Ok(())
}

/// The replica lacks writes that a new link would bring it without a full sync.
fn lags(replica: &Replication, primary: &Replication) -> bool {
    replica.link_up && replica.id == primary.id && (primary.backlog_from..primary.offset).contains(&replica.offset)
}

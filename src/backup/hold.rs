//! Keeps the leader from starting moves and planned failovers, for as long as this command lives.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::consul::{Key, Session, Store};
use crate::model::{Hold, Work};

const RENEW_EVERY: Duration = Duration::from_secs(3);
const TRY_EVERY: Duration = Duration::from_millis(250);
/// The hold of a command that was killed ends within twice its session's lifetime.
const OTHERS_END_WITHIN: Duration = Duration::from_secs(25);

/// The hold. It only spares retries: nothing is taken on trust because of it.
pub struct Held {
    store: Store,
    session: Session,
    _renewal: JoinSet<()>,
}

impl Held {
    pub async fn take(store: &Store, work: Work) -> Result<Self> {
        let remedy = || format!("a {work} needs a Consul token with the policy in example/consul/backup.hcl");
        let session =
            store.client.create_session(&format!("attache {work} {}", store.cluster)).await.with_context(remedy)?;
        let (client, own, mut renewal) = (store.client.clone(), session.clone(), JoinSet::new());
        renewal.spawn(async move {
            loop {
                sleep(RENEW_EVERY).await;
                client.renew_session(&own).await.ok();
            }
        });
        let held = Self { store: store.clone(), session, _renewal: renewal };
        let hold = Hold { work, host: gethostname::gethostname().to_string_lossy().into_owned() };
        let start = Instant::now();
        while !store.hold(&held.session, &hold).await.with_context(remedy)? {
            if start.elapsed() > OTHERS_END_WITHIN
                && let Some(Hold { work, host }) = store.read::<Hold>(Key::Hold, 0).await?.get()
            {
                bail!("a {work} of {} is running on {host:?}; try again when it has ended", store.cluster);
            }
            sleep(TRY_EVERY).await;
        }
        Ok(held)
    }

    /// Ends the hold at once. If Consul does not hear of that, the session runs out.
    pub async fn release(self) {
        let client = &self.store.client;
        let release = async {
            client.release(&self.store.path(Key::Hold), &self.session).await?;
            client.destroy_session(&self.session).await
        };
        timeout(RENEW_EVERY, release).await.ok();
    }
}

//! What an agent asks Nomad about its own volume: where it lies, and whether its node will start from it again.

use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep};

use crate::agent::config::Config;
use crate::agent::state::{AfterStop, Agent};
use crate::model::Disk;
use crate::nomad::Fate;

/// Nomad's servers may be choosing a leader. After this the agent exits, so that its task shows the cause.
const LINK_WITHIN: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_millis(500);

/// Makes the data folder a link to the volume. The link outlives a restart of either task, which so needs no Nomad.
/// `raw_exec` mounts nothing, and only Nomad's API has the path; this way Redis's task needs no token.
pub async fn link(config: &Config) -> Result<()> {
    let (true, Some(link), Some(nomad)) = (config.links_volume, &config.data_dir, &config.nomad) else { return Ok(()) };
    let began = Instant::now();
    while !link.is_symlink() {
        match nomad.own_volume().await {
            Ok(path) => match std::os::unix::fs::symlink(&path, link) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && link.is_symlink() => {}
                linked => linked.with_context(|| format!("cannot link {} to {}", link.display(), path.display()))?,
            },
            Err(_) if began.elapsed() < LINK_WITHIN => sleep(ASK_EVERY).await,
            Err(error) => bail!(
                "Redis cannot start until its volume is found: {error}. Run `attache up`, which gives the agents their \
                 rights; and keep the Nomad client's data_dir within 39 characters, or it has no Task API"
            ),
        }
    }
    Ok(())
}

/// The node's writes are on its disk, and Nomad can be asked what becomes of that.
pub fn may_return(agent: &Agent) -> bool {
    let is_appending = agent.local.borrow().last.as_ref().is_some_and(|own| own.vitals.signs.is_appending);
    is_appending && agent.config.nomad.is_some()
}

/// Settles what becomes of the data, and never returns. If Nomad does not tell, data on a volume stays where it is safe.
pub async fn decide_after_stop(agent: &Agent) {
    if let Some(nomad) = &agent.config.nomad {
        agent.after_stop.send_replace(match nomad.own_fate().await {
            Ok(Fate::Restarted) => AfterStop::Restarts,
            Ok(Fate::Stopped) | Err(_) if agent.config.disk == Some(Disk::Volume) => AfterStop::Returns,
            Ok(Fate::Stopped | Fate::Moved) | Err(_) => AfterStop::Departs,
        });
    }
    std::future::pending().await
}

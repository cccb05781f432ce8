//! Whether an edit of the secret has reached every node, by what the agents report.

use anyhow::{Result, ensure};

use super::progress::Progress;
use crate::consul::{Contents, Store};
use crate::diagnose::GRANT_RIGHTS;
use crate::model::{Address, LiveState, Member, Right, Standing, list};

/// A node has tried the edit, and left its users as they were.
#[derive(Debug, thiserror::Error)]
#[error("Redis at {node} does not take the edit, because {why}")]
pub struct Refused {
    node: Address,
    why: String,
}

/// A node that is down or stopping reads the secret when it starts.
fn running(contents: &Contents) -> impl Iterator<Item = &Member> {
    contents.members.iter().filter(|member| !member.leaving && member.problem.is_none())
}

/// Fails if some agent cannot change its node's users.
pub fn ensure_users_can_change(contents: &Contents) -> Result<()> {
    for Member { address, live, .. } in running(contents) {
        let state = live.as_ref().filter(|state| state.users.is_some());
        ensure!(
            state.is_some(),
            "the agent of {address} does not follow the secret. Bring attache and the job up to date with `attache up`, and keep users and `include` out of redis_config"
        );
        ensure!(
            !state.is_some_and(|state| state.lacks(Right::AclSetuser) || state.lacks(Right::ConfigSet)),
            "the agent of {address} has no user that may change its node's users. {GRANT_RIGHTS}"
        );
    }
    Ok(())
}

/// Done when every node has just the users of this revision, or of a later one.
pub async fn of_users(store: &Store, revision: u64) -> Result<Progress> {
    let contents = store.contents(0).await?;
    ensure_users_can_change(&contents)?;
    for member in running(&contents) {
        let refusal = member.live.as_ref().and_then(|state| state.users.as_ref()?.refusal.as_ref());
        if let Some(refusal) = refusal.filter(|refusal| refusal.revision >= Some(revision)) {
            return Err(Refused { node: member.address.clone(), why: refusal.why.clone() }.into());
        }
    }
    let has_them = |state: &LiveState| {
        state.users.as_ref().is_some_and(|users| users.revision >= Some(revision) && !users.keeps_old_logins)
    };
    Ok(awaited(&contents, "the users", has_them))
}

/// Done when every node presents the certificate with this fingerprint.
pub async fn of_certificate(store: &Store, fingerprint: &str) -> Result<Progress> {
    let contents = store.contents(0).await?;
    let mut denied =
        running(&contents).filter(|member| member.live.as_ref().is_some_and(|state| state.lacks(Right::ConfigSet)));
    if let Some(Member { address, .. }) = denied.next() {
        anyhow::bail!("the agent of {address} has no user that may have its node load the certificate. {GRANT_RIGHTS}");
    }
    let presents_it = |state: &LiveState| state.certificate.as_ref().is_some_and(|own| own.fingerprint == fingerprint);
    Ok(awaited(&contents, "the certificate", presents_it))
}

fn awaited(contents: &Contents, what: &str, has_it: impl Fn(&LiveState) -> bool) -> Progress {
    let behind = running(contents).filter(|member| !member.live.as_deref().is_some_and(&has_it));
    let rows = contents.status.get().into_iter().flat_map(|status| &status.nodes);
    let unattended = rows.filter(|node| !node.agent && !node.leaving && node.role != Standing::Missing);
    let nodes = behind.map(|member| member.address.to_string());
    let nodes =
        nodes.chain(unattended.filter_map(|node| Some(format!("{}, which has no agent", node.address.as_ref()?))));
    match nodes.collect::<Vec<_>>() {
        _ if running(contents).next().is_none() => Progress::Waiting("no agent reaches its node".to_owned()),
        nodes if nodes.is_empty() => Progress::Done,
        nodes => Progress::Waiting(format!("waiting for {what} to reach {}", list(nodes, |node| node))),
    }
}

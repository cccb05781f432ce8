//! Watches the certificate that the node presents, and has the node load its TLS files again when they change.

use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use super::admin::Admin;
use crate::agent::state::Agent;
use crate::credentials::{Chain, Tls};
use crate::model::{CertificateState, ProcessId, Right};
use crate::redis::Error;

/// Setting the first to the path that it has loads them all again.
const FILES: [&str; 5] =
    ["tls-cert-file", "tls-key-file", "tls-ca-cert-file", "tls-client-cert-file", "tls-client-key-file"];
/// Somebody else may have had the node load its files.
const HANDSHAKE_EVERY: Duration = Duration::from_secs(60);
/// Files that the agent cannot see are loaded this often.
const UNSEEN_EVERY: Duration = Duration::from_secs(10);
/// Its own copies of them may be this much ahead, since Nomad reads Vault for each task every five minutes.
const MOST_AHEAD: Duration = Duration::from_secs(360);

/// What the files hold, the certificate's first.
type Contents = Vec<Vec<u8>>;

#[derive(Default)]
pub struct LiveCertificate {
    presented: Option<(Chain, ProcessId, Instant)>,
    /// The node has presented the agent's own certificate, so the agent's files are copies of its files.
    is_shared: bool,
    loaded: Option<Contents>,
    loaded_at: Option<Instant>,
    /// When the files last changed.
    changed_at: Option<Instant>,
    problem: Option<String>,
}

impl LiveCertificate {
    pub fn chain(&self) -> Option<&Chain> {
        self.presented.as_ref().map(|(chain, ..)| chain)
    }

    pub fn state(&self) -> Option<CertificateState> {
        Some(CertificateState { fingerprint: self.chain()?.fingerprint(), problem: self.problem.clone() })
    }

    pub async fn keep(&mut self, agent: &Agent, admin: &Admin, tls: &Tls) -> Result<(), Error> {
        let is_known = |(_, process, at): &(Chain, ProcessId, Instant)| {
            *process == admin.process && at.elapsed() < HANDSHAKE_EVERY
        };
        if !self.presented.as_ref().is_some_and(is_known) {
            self.shake_hands(agent, admin).await;
        }
        let (node, may_load) = (&admin.connection, admin.may(Right::ConfigSet));
        let mut paths = if may_load { node.config_get(&FILES).await? } else { Default::default() };
        let paths: Vec<_> =
            FILES.iter().filter_map(|name| paths.remove(*name).filter(|path| !path.is_empty())).collect();
        let copies = read(tls.files().cloned());
        let own = copies.as_ref().and_then(chain_in);
        self.is_shared |= own.is_some_and(|own| Some(own.fingerprint()) == self.chain().map(Chain::fingerprint));

        let seen = read(paths.iter().map(PathBuf::from));
        let is_unseen = seen.is_none();
        let contents = seen.or(copies.filter(|_| self.is_shared));
        let wanted = contents.as_ref().and_then(chain_in);
        let is_served = |chain: Option<&Chain>| {
            wanted.as_ref().is_none_or(|wanted| Some(wanted.fingerprint()) == chain.map(Chain::fingerprint))
        };
        let has_changed = contents != self.loaded;
        let is_blind = is_unseen && (contents.is_none() || self.changed_at.is_some_and(|at| at.elapsed() < MOST_AHEAD));
        let is_time = self.loaded_at.is_none_or(|at| at.elapsed() >= UNSEEN_EVERY);
        if !(has_changed || !is_served(self.chain()) || (is_blind && is_time)) {
            self.problem = None;
            return Ok(());
        }
        let Some(path) = paths.first() else {
            self.problem = (!is_served(self.chain())).then(|| "the agent's user may not run CONFIG SET".to_owned());
            return Ok(());
        };
        // A node that loaded it would be cut off from the agents, its replicas and the other nodes.
        if let Some(Err(cause)) =
            wanted.as_ref().map(|wanted| tls.would_trust(wanted, &agent.config.redis_address.host))
        {
            self.problem = Some(format!("with the new files {cause}"));
            return Ok(());
        }
        if node.config_set(FILES[0], path).await?.is_err() {
            self.problem = Some("Redis refuses the new files, and its log says why".to_owned());
            return Ok(());
        }
        self.changed_at = (has_changed && self.loaded.is_some()).then(Instant::now).or(self.changed_at);
        (self.loaded, self.loaded_at) = (contents, Some(Instant::now()));
        self.shake_hands(agent, admin).await;
        self.problem = (!is_served(self.chain())).then(|| "the node's own files have not changed yet".to_owned());
        Ok(())
    }

    /// A handshake that fails leaves the last certificate that was seen, whose expiry may be the cause.
    async fn shake_hands(&mut self, agent: &Agent, admin: &Admin) {
        let chain = agent.connector.presented(&agent.config.redis_address).await.or(self.chain().cloned());
        self.presented = chain.map(|chain| (chain, admin.process.clone(), Instant::now()));
    }
}

/// `None` unless there are files, and all can be read.
fn read(paths: impl Iterator<Item = PathBuf>) -> Option<Contents> {
    let contents: Option<Contents> = paths.map(|path| std::fs::read(path).ok()).collect();
    contents.filter(|contents| !contents.is_empty())
}

fn chain_in(contents: &Contents) -> Option<Chain> {
    Chain::from_pem(contents.first()?)
}

//! Says which clients still connect without a password, before `attache up` turns them away.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::{StreamExt, stream};

use super::login::RedisFlags;
use super::{credentials, output};
use crate::credentials::users::DEFAULT_USER;
use crate::deploy::{ClientLogin, Site};
use crate::redis::{Caller, Connector};

const NODES_AT_ONCE: usize = 32;
const MOST_LISTED: usize = 40;

pub async fn report(site: &Site) -> Result<()> {
    let mut flags = RedisFlags::default();
    let _files = flags.take(DEFAULT_USER, ClientLogin::for_user(site, None).await?)?;
    let connector = Connector::new(flags.settings(), Caller::Visitor(site.store.cluster.clone()));
    let ask = async |(_, address)| connector.connect(address).await?.anonymous_clients().await;
    let nodes = site.status().into_iter().flat_map(credentials::members);
    let answers: Vec<_> = stream::iter(nodes).map(ask).buffer_unordered(NODES_AT_ONCE).collect().await;

    let mut clients = BTreeMap::<_, usize>::new();
    answers.iter().flatten().flatten().for_each(|client| *clients.entry(client).or_default() += 1);
    let failure = answers.iter().find_map(|answer| answer.as_ref().err());
    if let Some(error) = failure {
        output::say(format!("Not every node could be asked which clients connect without a password: {error}."))?;
    }
    if clients.is_empty() {
        let is_certain = failure.is_none() && !answers.is_empty();
        return if is_certain { output::say("No client is connected without a password now.") } else { Ok(()) };
    }
    output::say("These clients are connected without a password now:")?;
    for ((host, name), count) in clients.iter().take(MOST_LISTED) {
        let name = name.as_ref().map(|name| format!(" ({name:.60})")).unwrap_or_default();
        output::say(format!("  - {host}{name}: {count} {}", if *count == 1 { "connection" } else { "connections" }))?;
    }
    match clients.len().saturating_sub(MOST_LISTED) {
        0 => Ok(()),
        more => output::say(format!("  - and {more} more")),
    }
}

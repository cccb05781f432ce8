//! Consul's HTTP API, as an agent reaches it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Consul, SCALING, TTL, path, reply};
use crate::environment::simulated::{Request, Response};
use crate::sim::agent::Process;
use crate::sim::world::with;

const LONGEST_WAIT: Duration = Duration::from_secs(10);
const LATENCY: Duration = Duration::from_millis(1);

/// Answers one request of an agent, or never if the agent is cut off.
pub async fn ask(from: Arc<Process>, request: Request) -> Response {
    let parameter = |name: &str| request.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
    let (mut changes, deadline) = (with(|world| world.consul.changes.subscribe()), Instant::now() + LONGEST_WAIT);
    let key = request.path.strip_prefix("kv/").unwrap_or_default();
    if let Some(after) = parameter("index").and_then(|index| index.parse::<u64>().ok()) {
        let is_old =
            |consul: &Consul| consul.is_up() && consul.store.find(key, parameter("recurse").is_some()).0 == after;
        while with(|world| is_old(&world.consul)) && timeout_at(deadline, changes.changed()).await.is_ok() {}
    }
    sleep(LATENCY).await;
    while !with(|world| world.has_path_to_consul(&from)) {
        sleep(Duration::from_secs(1)).await;
    }
    with(|world| {
        let (lasts, consul) = (TTL + world.net.up_to(TTL.as_millis() as u64), &mut world.consul);
        consul.now = world.net.now;
        let session = |text: &str| text.parse().unwrap_or(0);
        match request.path.split('/').collect::<Vec<_>>()[..] {
            _ if !consul.is_up() => reply(500, "No cluster leader"),
            ["kv", ..] if parameter("keys").is_some() => {
                Response { index: consul.store.find(key, true).0, ..reply(200, "[]") }
            }
            ["kv", ..] if request.is_read => {
                if key == path(SCALING) && world.specs.contains_key(&consul.store.index_of(key)) {
                    let mut state = from.state();
                    state.told = state.told.max(consul.store.index_of(key));
                }
                consul.read(key, parameter("recurse").is_some())
            }
            ["kv", ..] => match (parameter("acquire").map(session), parameter("release").map(session)) {
                (Some(session), _) => consul.acquire(&from, key, &request.body, session),
                (_, Some(session)) => reply(200, consul.release(key, session)),
                _ => {
                    let is_due = parameter("cas").is_none_or(|index| index == consul.store.index_of(key).to_string());
                    reply(200, is_due.then(|| consul.put(key, &request.body, None)).is_some())
                }
            },
            ["txn"] => consul.transact(&serde_json::from_slice::<Vec<Value>>(&request.body).unwrap()),
            ["session", "create"] => {
                consul.last_session += 1;
                consul.sessions.insert(consul.last_session, consul.now + lasts);
                reply(200, json!({ "ID": consul.last_session.to_string() }))
            }
            ["session", "renew", id] => {
                let renewed = consul.sessions.get_mut(&session(id)).map(|expires| *expires = consul.now + lasts);
                reply(if renewed.is_some() { 200 } else { 404 }, "[]")
            }
            ["session", "destroy", id] => {
                consul.end(session(id));
                reply(200, true)
            }
            _ => panic!("the model of Consul lacks {}", request.path),
        }
    })
}

//! Consul is away for long. No agent exits or turns unhealthy, and the cluster keeps its shape.

use std::time::Duration;

use super::stage::{add_node, converged, form, meanwhile, members, play, set_spec, throughout, until};
use crate::model::Reason;
use crate::sim::world::{World, with};

const OUTAGE: Duration = Duration::from_secs(600);

#[test]
fn a_long_outage_disturbs_nothing() {
    play(async || {
        let before = form(2, 1).await;
        let lines = |at| with(|world| world.agent(at).process.state().lines_logged);
        let lines_before = [0, 1, 2].map(lines);

        with(|world| world.consul.stop(world.net.now + OUTAGE + Duration::from_secs(1)));
        let newcomer = add_node();
        throughout(OUTAGE, "the cluster is undisturbed", |world| {
            let is_healthy = |at| world.answers_ready(at) && world.status_of(at).is_some_and(|status| status.state_ok);
            members(&before).into_iter().all(is_healthy) && world.shards() == before && world.serves_every_key()
        })
        .await;

        for at in members(&before) {
            let status = with(|world| world.status_of(at)).unwrap();
            assert_eq!(status.spec.map(|spec| (spec.primaries, spec.replicas)), Some((2, 1)));
            assert!(!status.leader, "{status:?}");
            assert!(status.conditions.iter().any(|one| one.reason == Reason::ConsulUnreachable), "{status:?}");
            assert!(lines(at) - lines_before[at] < 10, "the outage filled the log of node {at}");
        }
        let growth = async {
            until("Consul is back", |world| world.consul.is_up()).await;
            set_spec(2, 2, None);
            converged().await
        };
        let after = meanwhile(growth, "every key is served", World::serves_every_key).await;
        assert_eq!(members(&after), [0, 1, 2, newcomer]);
    });
}

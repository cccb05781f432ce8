//! Absence is not death: a node that is silent or has no agent is waited for, and a pause forgets none.

use std::num::NonZeroU32;
use std::time::Duration;

use super::stage::{
    add_node, converged, form, kill, meanwhile, members, play, remove_agent, set_spec, strike, throughout, until,
};
use crate::model::{NodeId, Reason, Standing};
use crate::sim::faults::event::Event::{EndSession, TogglePause};
use crate::sim::world::{GRACE, World, with};

#[test]
fn a_dead_node_stays_in_the_record_during_a_pause() {
    play(async || {
        form(1, 2).await;
        let id = with(|world| NodeId::from(world.net[2].id));
        strike(TogglePause, 0);
        until("the leader has paused", |world| world.published().is_some_and(|status| status.paused.is_some())).await;

        kill(2);
        strike(EndSession, 2);
        set_spec(1, 1, None);
        let is_recorded = |world: &World| world.consul.store.record().is_some_and(|one| one.nodes.contains_key(&id));
        let missed = until("the node is missed", |world| {
            world.published().unwrap().nodes.iter().any(|node| node.id == Some(id) && node.role == Standing::Missing)
        });
        meanwhile(missed, "the record keeps the node", is_recorded).await;
        throughout(GRACE * 3, "the record keeps the node", is_recorded).await;

        strike(TogglePause, 0);
        assert_eq!(members(&converged().await), [0, 1]);
    });
}

#[test]
fn a_paused_primary_is_left_to_the_failover_of_redis() {
    play(async || {
        let shard = form(3, 3).await.remove(0);
        let usual = with(|world| std::mem::replace(&mut world.net.node_timeout, Duration::from_secs(600)));
        let is_promoted = |world: &World| world.net[shard.replicas[0]].is_primary();

        with(|world| {
            world.disturb();
            world.expect_crashes();
            world.net.pause(shard.primary);
        });
        throughout(GRACE * 3, "the replica waits", |world| !is_promoted(world)).await;
        with(|world| world.net.node_timeout = usual);
        until("Redis has promoted the replica", is_promoted).await;

        assert_eq!(with(|world| world.tally.failovers), 0);
        with(|world| {
            world.disturb();
            world.net.resume(shard.primary);
        });
        converged().await;
    });
}

#[test]
fn a_move_waits_for_a_silent_target_only_until_it_is_succeeded() {
    play(async || {
        form(3, 3).await;
        set_spec(4, 4, NonZeroU32::new(1));
        let new = [add_node(), add_node()];
        let is_target = |world: &World, at| !world.net[at].importing.is_empty() && world.net[at].slots().len() > 100;
        until("a move is under way", |world| new.iter().any(|&at| is_target(world, at))).await;
        let [target, replica] = if with(|world| is_target(world, new[0])) { new } else { [new[1], new[0]] };

        with(|world| {
            world.disturb();
            world.expect_crashes();
            world.net.pause(target);
        });
        until("Redis has promoted the replica", |world| world.net[replica].is_primary()).await;

        let (had, end) = with(|world| (world.net[replica].slots().len(), world.net.now + Duration::from_secs(7)));
        let repair = until("the move goes on", |world| world.net[replica].slots().len() > had);
        meanwhile(repair, "the move goes on soon", |world| world.net.now < end).await;
        with(|world| {
            world.disturb();
            world.net.resume(target);
        });
        set_spec(4, 4, None);
        converged().await;
    });
}

#[test]
fn a_live_node_whose_agent_has_vanished_is_never_removed() {
    play(async || {
        let before = form(2, 2).await;
        add_node();

        remove_agent(before[0].primary);
        remove_agent(before[1].replicas[0]);
        until("the agents are missed", |world| world.reports(Reason::NoAgent)).await;

        throughout(GRACE * 3, "the shards stay as they are", |world| world.shards() == before).await;
    });
}

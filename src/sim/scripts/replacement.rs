//! New nodes: for a new shard, or in the gap that a node and its agent have left.

use std::time::Duration;

use super::stage::{
    Shard, add_node, converged, form, kill, meanwhile, members, play, set_spec, strike, throughout, until,
};
use crate::sim::faults::event::Event::EndSession;
use crate::sim::nomad::{State, Timer};
use crate::sim::redis::{BAN, Disk};
use crate::sim::world::{World, with};

#[test]
fn a_newcomer_takes_the_place_of_a_vanished_replica() {
    play(async || {
        let shard = form(3, 3).await.remove(1);

        // Unlike `kill`, this excuses no lost write.
        with(|world| {
            world.disturb();
            world.lose(shard.replicas[0]);
        });
        let new = add_node();

        let after = meanwhile(converged(), "every key is served", World::serves_every_key).await;
        assert_eq!(after[1], Shard { replicas: vec![new], ..shard });
    });
}

#[test]
fn a_spare_steps_in_for_a_member_that_is_gone_for_good() {
    play(async || {
        let shard = form(3, 3).await.remove(1);
        let spare = add_node();
        until("the spare is ready", |world| world.answers_ready(spare)).await;
        assert_eq!(members(&converged().await), [0, 1, 2, 3, 4, 5]);

        kill(shard.primary);

        assert_eq!(converged().await[1], Shard { primary: shard.replicas[0], replicas: vec![spare], ..shard });
    });
}

#[test]
fn a_vanished_primary_stays_forgotten_and_does_no_harm_when_it_returns_after_the_ban() {
    play(async || {
        let shard = form(3, 3).await.remove(1);
        let old = shard.primary;

        kill(old);
        strike(EndSession, old);
        let new = add_node();
        let healed = converged().await;
        assert_eq!(healed[1], Shard { primary: shard.replicas[0], replicas: vec![new], ..shard });
        throughout(BAN + Duration::from_secs(10), "the dead node stays forgotten", |world| {
            members(&healed).into_iter().all(|at| !world.net[at].rows.contains_key(&world.net[old].id))
        })
        .await;

        with(|world| {
            world.disturb();
            world.allocations[old].state = State::Running;
            world.after(old, 0..1, Timer::StartRedis(Disk::Kept));
            world.after(old, 1..500, Timer::StartAgent);
        });
        until("the old primary is ready", |world| world.answers_ready(old)).await;
        let layout = |shards: Vec<Shard>| shards.into_iter().map(|shard| shard.slots).collect::<Vec<_>>();
        assert_eq!(layout(converged().await), layout(healed));
    });
}

#[test]
fn a_node_that_has_just_started_can_be_a_primary_with_its_state_ok_within_two_seconds() {
    play(async || {
        form(1, 1).await;
        set_spec(2, 2, None);
        let new = [add_node(), add_node()];

        until("a new primary takes keys", |world| {
            let mut servers = new.iter().map(|at| &world.net[*at]);
            servers.any(|one| one.is_primary() && one.rows.len() > 1 && one.state_ok(world.net.settings, world.net.now))
        })
        .await;
        assert!(with(|world| new.iter().all(|at| world.net.now < world.net[*at].started_at + Duration::from_secs(2))));
        assert_eq!(converged().await.len(), 2);
    });
}

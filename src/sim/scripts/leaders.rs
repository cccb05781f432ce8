//! A leader loses the lock in the middle of a move, and must not act beside its successor.

use std::num::NonZeroU32;
use std::time::Duration;

use super::stage::{add_node, converged, form, meanwhile, play, set_spec, throughout, until};
use crate::model::SLOT_COUNT;
use crate::sim::redis::At;
use crate::sim::world::{World, with};

/// The first leader.
const OLD: At = 0;

#[test]
fn a_leader_paused_past_its_session_in_a_move_changes_nothing_when_it_resumes() {
    play(async || {
        let moved = grow_slowly().await;

        with(|world| world.agent(OLD).process.state().is_frozen = true);
        assert!(with(|world| moved(world)) < SLOT_COUNT / 4, "the move was over before the pause");
        set_spec(4, 0, None);
        converged().await;
        until("its session has expired", |world| world.member(OLD).is_none()).await;
        let (successor, changes) = with(|world| (world.leader().unwrap(), world.tally.changes));
        with(|world| world.agent(OLD).process.clone().thaw(&mut world.net.dice));

        let waking = async {
            until("the old leader has noticed", |world| !world.says_it_leads(OLD)).await;
            throughout(Duration::from_secs(30), "the cluster stays whole", |world| world.is_converged().is_ok()).await;
        };
        meanwhile(waking, "no more changes are sent", |world| world.tally.changes == changes).await;
        assert!(with(|world| world.leader() == Some(successor) && world.says_it_leads(successor)));
        assert!(with(|world| world.status_of(OLD)).is_some_and(|status| !status.leader));
    });
}

#[test]
fn a_leader_cut_off_from_consul_in_a_move_steps_down_before_another_leads() {
    play(async || {
        let moved = grow_slowly().await;

        with(|world| world.agent(OLD).process.state().is_unheard = true);
        let succession = until("there is a successor", |world| world.leader() != Some(OLD));
        meanwhile(succession, "the old leader leads only while it has the lock", |world| {
            !world.says_it_leads(OLD) || world.consul.is_led() && world.consul.terms == 1
        })
        .await;
        assert!(with(|world| world.status_of(OLD)).is_some_and(|status| !status.leader));
        with(|world| world.agent(OLD).process.state().is_unheard = false);

        set_spec(4, 0, None);
        converged().await;
        assert_eq!(with(|world| moved(world)), SLOT_COUNT / 4);
    });
}

/// Grows three primaries to four, until some slots have moved and more are open. Gives a count of the moved slots.
async fn grow_slowly() -> impl Fn(&World) -> usize {
    let before = form(3, 0).await;
    let moved = move |world: &World| {
        before.iter().map(|shard| shard.slots.minus(world.net[shard.primary].slots()).len()).sum::<usize>()
    };
    set_spec(4, 0, NonZeroU32::new(1));
    add_node();
    until("a move is under way", |world| moved(world) > 0 && world.net.servers.iter().any(|one| one.has_marks())).await;
    moved
}

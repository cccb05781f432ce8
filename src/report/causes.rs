//! Puts each condition under the one that causes it.

use crate::model::Condition;
use crate::model::Reason::{self, *};

/// A condition that no other explains, and those that follow from it.
pub struct Cause<'a> {
    pub root: &'a Condition,
    pub effects: Vec<&'a Condition>,
}

/// An effect's remedy, where the cause's does not cover it: it has a command, or says whether more nodes are needed.
pub fn own_remedy(effect: &Condition) -> Option<&str> {
    (effect.reason == TooFewNodes || effect.remedy.contains('`')).then_some(&effect.remedy)
}

/// What any node that does not answer brings with it.
const OF_A_SILENCE: [Reason; 5] = [NodeMissing, TooFewNodes, ReplicasMissing, Disagreement, ClusterDown];

/// Whether the one reason is likely there because of the other. No reason explains one that explains it.
fn explains(root: Reason, effect: Reason) -> bool {
    let (of_a_silence, others): (bool, &[Reason]) = match root {
        SlotsLost | SlotsUnavailable => {
            (true, &[RedisUnreachable, Syncing, SlotsOpen, MoveFailed, StepFailed, Stalled])
        }
        VolumeAwaited => (true, &[SlotsUnavailable, AllocationPending]),
        StalePrimary | NoQuorum | PrimaryDown => (true, &[RedisUnreachable, Syncing, SlotsOpen, MoveFailed]),
        NodeLoading | NodeBusy | RedisTls | RedisAuth => (true, &[RedisUnreachable, Syncing]),
        RedisUnreachable | NodeMissing => (true, &[]),
        SyncFailing => (false, &[Syncing]),
        AllocationPending | NodeRefused | ClusterModeOff => (false, &[TooFewNodes, ReplicasMissing]),
        TooFewNodes => (false, &[ReplicasMissing]),
        _ => (false, &[]),
    };
    root != effect && (others.contains(&effect) || (of_a_silence && OF_A_SILENCE.contains(&effect)))
}

/// Every condition once, in their order.
pub fn causes(conditions: &[Condition]) -> Vec<Cause<'_>> {
    let causes = |root: &Condition, effect: &Condition| root.is_blocking() && explains(root.reason, effect.reason);
    let is_root = |one: &&Condition| !conditions.iter().any(|other| causes(other, one));
    let mut found: Vec<_> = conditions.iter().filter(is_root).map(|root| Cause { root, effects: Vec::new() }).collect();
    for effect in conditions.iter().filter(|one| !is_root(one)) {
        let is_above =
            |cause: &&mut Cause| [&cause.root].into_iter().chain(&cause.effects).any(|one| causes(one, effect));
        match found.iter_mut().find(is_above) {
            Some(cause) if cause.root.message == effect.message => {}
            Some(cause) => cause.effects.push(effect),
            None => found.push(Cause { root: effect, effects: Vec::new() }),
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_conditions_are_both_shown_and_neither_hides_its_own_cause() {
        for (first, second) in Reason::all().flat_map(|first| Reason::all().map(move |second| (first, second))) {
            assert!(!(explains(first, second) && explains(second, first)), "{first} and {second}");
            let both = [first.blocks("one", ""), second.blocks("other", "")];
            assert_eq!(causes(&both).iter().map(|cause| 1 + cause.effects.len()).sum::<usize>(), 2);
        }
    }
}

//! What the operator has asked for, by a request or in the spec.

use crate::model::{Action, OnDataLoss, Purpose, Record, Request, SlotSet, Snapshot};

/// The request that has no answer yet, whichever cluster it was made for.
pub fn pending(snapshot: &Snapshot) -> Option<&Request> {
    snapshot.request.as_ref().filter(|request| request.answer.is_none())
}

/// What that request asks, if it was made for this cluster.
pub fn asked<'a>(snapshot: &'a Snapshot, record: Option<&Record>) -> Option<&'a Action> {
    let request = pending(snapshot).filter(|request| record.is_some_and(|record| record.identity == request.identity));
    request.map(|request| &request.action)
}

/// The spec leaves the choice to attache once the grace period has passed.
pub fn is_delegated(snapshot: &Snapshot) -> bool {
    snapshot.wanted().is_some_and(|spec| spec.on_data_loss == OnDataLoss::Recreate)
}

/// On whose word the keys of these slots may be given up, if on anybody's.
pub fn to_losing(snapshot: &Snapshot, record: Option<&Record>, lost: &SlotSet) -> Option<Purpose> {
    match asked(snapshot, record) {
        Some(Action::Recover { slots, .. }) if lost.minus(slots).is_empty() => Some(Purpose::Request),
        _ => is_delegated(snapshot).then_some(Purpose::Recover),
    }
}
